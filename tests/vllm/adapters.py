"""Writes a tiny random LoRA adapter for the test model, in PEFT's layout."""

import json

import numpy as np

from tests.support.real_vllm import MODEL

_LAYERS, _HIDDEN, _RANK = 30, 576, 8


def write_adapter(folder, seed):
    rng = np.random.default_rng(seed)
    header, data = {}, b""
    for layer in range(_LAYERS):
        for half, shape in (("A", (_RANK, _HIDDEN)), ("B", (_HIDDEN, _RANK))):
            weights = rng.normal(0, 0.05, shape).astype("<f4").tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight"
            offsets = [len(data), len(data) + len(weights)]
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
            data += weights
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": MODEL,
        "r": _RANK,
        "lora_alpha": _RANK,
        "target_modules": ["q_proj"],
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    # Safetensors: the header's length, the header padded to eight bytes, then the data.
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + data
    )
    return folder
