"""KV size from a model's config.json, for the architectures whose every layer keeps every token."""

import json
from typing import Any

from picker.analysis.calculators.numbers import COUNT, POSITIVE, exact
from picker.errors import InputError

_Config = dict[str, Any]

_BYTES_PER_GB = 10**9
_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
# Any key that starts so, with a value, marks a cache that the formula gets wrong.
_OTHER_CACHES = {
    "latent attention (MLA)": ("kv_lora_rank",),
    "state-space or linear-attention layers": (
        *("mamba_", "ssm_", "state_size", "linear_", "hybrid_", "attn_layer_", "conv_L_cache"),
        *("full_attention_interval", "layers_block_type", "attn_type_list", "block_types"),
    ),
    "cross-attention": ("is_encoder_decoder", "cross_attention_layers", "add_cross_attention"),
    "layers that share their KV": ("num_kv_shared_layers", "use_cla"),
    "layers of differing shapes": ("block_configs", "num_key_value_heads_per_layer", "global_head"),
}
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_chunk_size", "window_size")
_WINDOWED_LAYERS = ("sliding_attention", "chunked_attention")


def peak_kv_gb(config_json: bytes, tokens: float, value_bytes: float | None = None) -> float:
    """2 × layers × KV heads × head size × bytes × tokens, in GB of 10⁹ bytes."""
    COUNT.check("tokens", tokens)
    config = _language_model(config_json)
    _refuse_other_caches(config, tokens)
    layers = _count(config, "num_hidden_layers", "n_layer", "num_layers")
    heads = _count(config, "num_attention_heads", "n_head")
    values = 2 * layers * _kv_heads(config, heads) * _head_size(config, heads)
    width = POSITIVE.check("KV bytes", _dtype_bytes(config) if value_bytes is None else value_bytes)
    return float(values * width * exact(tokens) / _BYTES_PER_GB)


def _language_model(config_json: bytes) -> _Config:
    try:
        config = json.loads(config_json)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise InputError("not JSON") from None
    if not isinstance(config, dict):
        raise InputError("not a model's config.json: expected one JSON object")
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(key), dict):
            return {key: config.get(key) for key in ("dtype", "torch_dtype")} | inner
    return config


def _refuse_other_caches(config: _Config, tokens: float) -> None:
    for kind, markers in _OTHER_CACHES.items():
        for key, value in config.items():
            if value and key.startswith(markers):
                raise _wrong_formula(f"{kind} ({key[:40]})")
    architectures = config.get("architectures")
    if "bert" in str(config.get("model_type")) and "Causal" not in str(architectures):
        raise _wrong_formula("an encoder alone, which keeps no KV cache")
    window_off = config.get("use_sliding_window") is False
    windowed = next((key for key in _WINDOW_KEYS if config.get(key)), None)
    if windowed and not window_off and tokens > (window := _count(config, windowed)):
        raise _wrong_formula(f"a window of {window:,} tokens ({windowed})")
    known = ("full_attention", *(_WINDOWED_LAYERS if windowed else ()))
    layer_types = config.get("layer_types")
    for layer in layer_types if isinstance(layer_types, list) else ():
        if layer not in known:
            raise _wrong_formula(f"layers of the type {str(layer)[:40]!r}")


def _wrong_formula(feature: str) -> InputError:
    return InputError(
        f"the KV formula is wrong for this model, which has {feature}; "
        "measure its peak KV and give --peak-kv"
    )


def _kv_heads(config: _Config, heads: int) -> int:
    # Falcon's newer layout ignores its multi_query flag.
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    keys = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
    return _count(config, *keys) if _has(config, *keys) else heads


def _head_size(config: _Config, heads: int) -> int:
    if _has(config, "head_dim", "kv_channels"):
        size = _count(config, "head_dim", "kv_channels")
    else:
        size, remainder = divmod(_count(config, "hidden_size", "n_embd"), heads)
        if remainder:
            raise InputError("hidden_size is no multiple of the heads, and there is no head_dim")
    if _has(config, "v_head_dim") and _count(config, "v_head_dim") != size:
        raise _wrong_formula("keys and values of different sizes (v_head_dim)")
    return size


def _dtype_bytes(config: _Config) -> int:
    dtype = str(config.get("dtype") or config.get("torch_dtype")).lower().removeprefix("torch.")
    if dtype not in _DTYPE_BYTES:
        raise InputError("no known dtype; give --kv-bytes: 2 for 16-bit KV, 1 for fp8")
    return _DTYPE_BYTES[dtype]


def _has(config: _Config, *keys: str) -> bool:
    return any(config.get(key) is not None for key in keys)


def _count(config: _Config, *keys: str) -> int:
    for key in keys:
        if config.get(key) is not None:
            return int(COUNT.parse(key, str(config[key])))
    raise InputError(f"no {keys[0]}; is this a language model's config.json?")
