"""A tokenizer's data files, in a folder of the operator's or on the Hugging Face hub."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from picker.core import ServedModel
from picker.errors import InputError

_REQUIRED: Final = "tokenizer.json"
_TEMPLATES: Final = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# Data only: nothing here is ever imported or unpickled.
_OPTIONAL: Final = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *_TEMPLATES.values(),
)

_HUB_NAME = re.compile(r"(?!.*(\.\.|--))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_CACHE_PATH = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")


class TokenizerFiles(Struct, frozen=True):
    tokenizer_path: str
    config: dict[str, Any]
    templates: dict[str, str]
    special_tokens: dict[str, str]


def hub_names(model: ServedModel) -> tuple[str, ...]:
    """Where a pod's model may be on the hub. A pod's paths are read as text, and never opened."""
    root = model.root or model.name
    if cached := _HUB_CACHE_PATH.search(root):
        root = f"{cached[1]}/{cached[2]}"
    # A served name without an owner is an alias.
    names = [root, model.name] if "/" in model.name else [root]
    return tuple(dict.fromkeys(filter(_HUB_NAME.fullmatch, names)))


def names_a_folder(tokenizer: str) -> bool:
    """For the operator's own setting only."""
    return not _HUB_NAME.fullmatch(tokenizer) or Path(tokenizer).is_dir()


def read_folder(location: str) -> TokenizerFiles:
    folder = Path(location).expanduser()
    if folder.name == _REQUIRED:
        folder = folder.parent
    try:
        found = {n: folder / n for n in (_REQUIRED, *_OPTIONAL) if (folder / n).is_file()}
    except OSError as error:
        raise InputError(f"tokenizer {location} cannot be read: {error.strerror}") from None
    if _REQUIRED not in found:
        raise InputError(
            f"tokenizer {location} is neither a hub name nor a folder with {_REQUIRED}"
        )
    return _read(location, found)


def read_hub(name: str) -> TokenizerFiles:
    """Blocks on the network. With `HF_HUB_OFFLINE` set, it reads the hub's local cache alone."""
    # Imported here, so that a server that fetches in a child process never pays for it.
    from huggingface_hub import constants, hf_hub_download

    found: dict[str, Path] = {}
    doubt = None
    for filename in (_REQUIRED, *_OPTIONAL):
        try:
            # Once the hub has failed us, do not wait for it again on each file.
            path = hf_hub_download(name, filename, local_files_only=doubt is not None)
            found[filename] = Path(path)
        except Exception as error:
            status = _http_status(error) or _http_status(error.__cause__)
            cause = f"HTTP {status}" if status else "the hub cannot be reached"
            if constants.HF_HUB_OFFLINE:
                cause = "it is not in the local cache, and HF_HUB_OFFLINE is set"
            elif status not in (403, 404):
                doubt = doubt or cause
            if filename == _REQUIRED:
                raise InputError(f"cannot fetch {filename} of {name}: {cause}") from None
    files = _read(name, found)
    if doubt and not files.templates:
        raise InputError(f"cannot fetch the chat template of {name}: {doubt}")
    return files


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _read(location: str, paths: Mapping[str, Path]) -> TokenizerFiles:
    def load(filename: str) -> dict[str, Any]:
        return dict(json.loads(paths[filename].read_bytes())) if filename in paths else {}

    try:
        config = load("tokenizer_config.json")
        listed = config.pop("chat_template", None) or load("chat_template.json").get(
            "chat_template"
        )
        if isinstance(listed, str):
            listed = [{"name": "default", "template": listed}]
        templates = {entry["name"]: str(entry["template"]) for entry in listed or ()}
        for name, filename in _TEMPLATES.items():
            if filename in paths:
                templates[name] = paths[filename].read_text(encoding="utf-8")
        special_tokens = _special_tokens(load("special_tokens_map.json")) | _special_tokens(config)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"tokenizer {location} has a file that cannot be read: {error}") from None
    usable = {name: templates[name] for name in _TEMPLATES if name in templates}
    return TokenizerFiles(
        str(paths[_REQUIRED]), config, usable if "default" in usable else {}, special_tokens
    )


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {n: t.get("content") if isinstance(t, dict) else t for n, t in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
