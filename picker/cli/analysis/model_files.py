"""What `--config` names: a model's config.json, its folder, or a model on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Final

from picker.analysis.calculators import KvSize, derive_kv_size
from picker.errors import InputError
from picker.files import read_small_file

_CONFIG: Final = "config.json"
_QUANTIZATION: Final = "hf_quant_config.json"
# A mistyped file name is not sent to the hub.
_HUB_NAME: Final = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)


def size_model(model: str, tokens: float, value_bytes: float | None) -> KvSize:
    config, quantization = _locate(model)
    content = read_small_file(config)
    scheme = read_small_file(quantization) if quantization else None
    try:
        return derive_kv_size(content, tokens, value_bytes, scheme)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None


def _locate(model: str) -> tuple[Path, Path | None]:
    """The config, and the quantisation file beside it if there is one."""
    if not os.path.exists(model) and _HUB_NAME.fullmatch(model):
        return _download(model)
    config = Path(model, _CONFIG) if os.path.isdir(model) else Path(model)
    beside = config.parent / _QUANTIZATION
    return config, beside if config.name == _CONFIG and os.path.isfile(beside) else None


def _download(name: str) -> tuple[Path, Path | None]:
    # Imported on use, so that a plain sum does not wait for it.
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity(logging.ERROR)
    try:
        config = Path(hf_hub_download(name, _CONFIG))
    except Exception as error:
        if constants.HF_HUB_OFFLINE:
            cause = "it is not in the local cache, and HF_HUB_OFFLINE is set"
        elif status := _http_status(error):
            cause = f"HTTP {status}; check the name, and set HF_TOKEN for a gated model"
        else:
            cause = "the name is not valid, or the hub cannot be reached"
        raise InputError(f"{name} is no file, and its config is not on the hub: {cause}") from None
    try:
        return config, Path(hf_hub_download(name, _QUANTIZATION))
    except Exception as error:
        # Few models have this file. Without an answer, its absence is not known.
        if constants.HF_HUB_OFFLINE or _http_status(error) in (403, 404):
            return config, None
        raise InputError(
            f"the hub did not say whether {name} has {_QUANTIZATION}; "
            "set HF_HUB_OFFLINE=1 to use the local cache"
        ) from None


def _http_status(error: Exception) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)
