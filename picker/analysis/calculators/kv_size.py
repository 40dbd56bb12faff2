"""The cache that one request takes, from a model's config.json, by the rules of vLLM 0.32.

Sizes are for one copy of the whole model. They leave out block rounding, page padding, draft
layers, the copies that tensor parallelism makes, extra blocks kept for prefill or prefix caching,
and the 656-byte fp8 latent of some GPU backends.

`make e2e-vllm` checks the rules against the layers that vLLM builds. Those for index keys,
DeepSeek V4 and Kimi Linear are the exception, and come from reading vLLM's source alone.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Final

from msgspec import Struct

from picker.analysis.calculators.layer_kinds import Kind, layer_kinds, window_tokens
from picker.analysis.calculators.model_config import (
    ModelConfig,
    as_config,
    read_config,
    unknown_cache,
)
from picker.analysis.calculators.numbers import COUNT, POSITIVE
from picker.analysis.calculators.recurrent_state import DTYPE_BYTES, MODEL_VALUE_BYTES, state_bytes
from picker.errors import InputError

_BYTES_PER_GB: Final = 10**9
_NVFP4_BYTES: Final = Fraction(9, 16)  # Four bits, and a one-byte scale for 16 values.
_INDEXED_LATENT: Final = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
# Other models with `kv_lora_rank`, such as MiniCPM3, cache whole keys and values.
_LATENT: Final = (
    *_INDEXED_LATENT,
    *("deepseek_v2", "kimi_k2", "kimi_linear", "glm4_moe_lite", "axk1", "pangu_ultra_moe"),
)
_STEP_KINDS: Final = {"full_attention": Kind.FULL, "sliding_attention": Kind.WINDOW}
_KV_HEAD_KEYS: Final = (
    *("n_head_kv", "num_kv_heads", "num_key_value_heads"),
    *("multi_query_group_num", "num_attention_groups"),
)


class KvSize(Struct, frozen=True):
    """One request's cache: `tokens` × `bytes_per_token`, and a part that stops growing."""

    tokens: float
    bytes_per_token: float
    window_bytes: float  # Window layers, each at the request's length or its window if less.
    state_bytes: float  # Recurrent layers.

    @property
    def fixed_bytes(self) -> float:
        return self.window_bytes + self.state_bytes

    @property
    def peak_gb(self) -> float:
        return (self.tokens * self.bytes_per_token + self.fixed_bytes) / _BYTES_PER_GB

    @property
    def state_gb(self) -> float:
        return self.state_bytes / _BYTES_PER_GB


class _Cache(Struct, frozen=True):
    """One thing that a layer keeps."""

    per_token: Fraction | int = 0
    window: int | None = None
    state: int = 0


def derive_kv_size(
    config_json: bytes,
    tokens: float,
    value_bytes: float | None = None,
    quantization_json: bytes | None = None,
) -> KvSize:
    """`value_bytes` stands for the engine's `--kv-cache-dtype`, and overrides the config's."""
    length = int(COUNT.check("tokens", tokens))
    config = read_config(config_json, quantization_json)
    _refuse_encoders(config)
    width = None if value_bytes is None else POSITIVE.check("KV bytes", value_bytes)
    if config.model_type == "deepseek_v4":
        caches = list(_compressed_layers(config, width))
    else:
        caches = list(_layers(config, width or _value_bytes(config)))
    config.ignore("compression_config")
    config.refuse_unread()
    if not any(cache.per_token or cache.state for cache in caches):
        raise InputError("no layer of this model keeps a cache")
    return KvSize(
        length,
        _as_number(sum(cache.per_token for cache in caches if not cache.window)),
        _as_number(sum(c.per_token * min(length, c.window) for c in caches if c.window)),
        sum(cache.state for cache in caches),
    )


def _as_number(size: Fraction | int) -> float:
    return int(size) if size.denominator == 1 else float(size)


def _refuse_encoders(config: ModelConfig) -> None:
    classes = str(config.get("architectures"))
    if "Causal" not in classes and ("bert" in config.model_type or "MaskedLM" in classes):
        raise InputError("this model is an encoder alone, which keeps no KV cache")


def _value_bytes(config: ModelConfig) -> Fraction:
    """Quantised weights leave the cache as it is. Only a scheme for the cache changes it."""
    quantization = config.section("quantization_config", "compression_config")
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    scheme = quantization.section("quantization").get(*keys) or quantization.get(*keys)
    match scheme.lower() if isinstance(scheme, str) else scheme:
        case "fp8" | {"num_bits": 8, "type": "float"}:
            return Fraction(1)
        case "nvfp4" | {"num_bits": 4, "type": "float"} if not config.get("kv_lora_rank"):
            return _NVFP4_BYTES
        case None | "none":
            dtype = str(config.get("dtype", "torch_dtype") or "bfloat16")
            if dtype.lower().removeprefix("torch.") in DTYPE_BYTES:
                return Fraction(MODEL_VALUE_BYTES)
            cause = f"dtype {dtype[:40]!r}"
        case _:
            cause = "kv_cache_scheme"
    raise InputError(f"unknown {cause}; give --kv-bytes: 2 for 16-bit KV, 1 for fp8")


def _layers(config: ModelConfig, width: Fraction) -> Iterator[_Cache]:
    kinds, window = layer_kinds(config), window_tokens(config)
    if Kind.WINDOW in kinds and config.get("kv_lora_rank"):
        raise unknown_cache("latent attention in a window")
    if Kind.WINDOW in kinds and not window and config.get("use_sliding_window") is None:
        raise InputError("layer_types has window layers, and there is no sliding_window")
    for layer, kind in enumerate(kinds):
        if kind in (Kind.RECURRENT, Kind.FULL_AND_RECURRENT):
            yield _Cache(state=state_bytes(config))
        if kind not in (Kind.RECURRENT, Kind.NO_CACHE):
            values = _latent_values(config) or _key_and_value_count(config, layer, kind)
            yield _Cache(values * width, window if kind is Kind.WINDOW else None)
    yield _Cache(_latent_index_bytes(config) + _sparse_index_bytes(config))


def _latent_values(config: ModelConfig) -> int | None:
    """Latent attention (MLA) keeps one vector, whatever the heads, for both keys and values."""
    if not (rank := config.optional("kv_lora_rank")):
        return None
    config.require_type(_LATENT, "latent attention (kv_lora_rank)")
    config.ignore("head_dim", "qk_", "v_head_dim", "num_key_value_heads")
    return rank + config.count("qk_rope_head_dim")


def _key_and_value_count(config: ModelConfig, layer: int, kind: Kind) -> int:
    """The values that ordinary attention keeps for a token in one layer."""
    heads, key_size = _kv_heads(config), _head_size(config)
    value_size = None
    match config.model_type:
        case "gemma4":
            config.ignore("global_head_dim", "num_global_key_value_heads")
            if config.get("per_layer_config"):
                own = _own_config(config, layer)
                heads = own.optional("num_key_value_heads") or heads
                key_size = own.optional("head_dim") or key_size
                own.refuse_unread()
            elif kind is Kind.FULL:
                key_size = config.count("global_head_dim")
                # Keys that equal the values are still stored twice.
                if config.get("attention_k_eq_v"):
                    heads = config.optional("num_global_key_value_heads") or heads
        case "mimo_v2" | "mimo_v2_flash":
            config.ignore("swa_", "v_head_dim")
            prefix = "swa_" if kind is Kind.WINDOW else ""
            heads = config.count(f"{prefix}num_key_value_heads")
            key_size = config.count(f"{prefix}head_dim")
            value_size = config.optional(f"{prefix}v_head_dim")
        case "nemotron-nas":
            heads = _searched_kv_heads(config, layer)
        case _:
            if config.optional("v_head_dim") not in (None, key_size):
                raise unknown_cache("keys and values of different sizes (v_head_dim)")
            other = config.section("attention_other_setting")  # Step 3.5's second shape.
            if _STEP_KINDS.get(str(other.get("attention_type"))) is kind:
                heads, key_size = other.count("num_attention_groups"), other.count("head_dim")
    return heads * (key_size + (value_size or key_size))


def _own_config(config: ModelConfig, layer: int) -> ModelConfig:
    """A layer's overrides. Their keys are layer numbers, which may be padded with zeros."""
    overrides = config.section("per_layer_config")
    return overrides.section(*(str(layer).zfill(digits) for digits in (1, 2, 3)))


def _searched_kv_heads(config: ModelConfig, layer: int) -> int:
    """Architecture search gives each layer its own number of heads, or no attention."""
    blocks = config.by_layer("block_configs")
    attention = as_config("block_configs", blocks[layer] if blocks else None).section("attention")
    if attention.get("no_op"):
        return 0
    attention.refuse_unread()
    return config.count("num_attention_heads") // attention.count("n_heads_in_group")


def _kv_heads(config: ModelConfig) -> int:
    grouped = config.optional(*_KV_HEAD_KEYS)
    # Falcon's newer layout ignores its multi_query flag.
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    if grouped and config.get("multi_query_attention") is not False:
        return grouped
    return config.count("num_attention_heads", "n_head")


def _head_size(config: ModelConfig) -> int:
    if size := config.optional("head_dim", "attention_head_dim", "kv_channels"):
        return size
    heads = config.count("num_attention_heads", "n_head")
    size, remainder = divmod(config.count("hidden_size", "n_embd", "n_embed"), heads)
    if remainder:
        raise InputError("hidden_size is no multiple of the heads, and there is no head_dim")
    return size


def _fp8_index_key_bytes(config: ModelConfig) -> int:
    """One byte a value, and a four-byte scale for 128, whatever the main cache's type."""
    config.ignore("index_topk", "index_n_heads", "indexer_types")
    size = config.count("index_head_dim")
    return size + size // 128 * 4


def _latent_index_bytes(config: ModelConfig) -> int:
    """DeepSeek's sparse attention: an index key in each layer that does not reuse another's."""
    if not (config.get("kv_lora_rank") and config.get("index_topk")):
        return 0
    config.require_type(_INDEXED_LATENT, "an indexer (index_topk)")
    every = config.optional("index_topk_freq") or 1
    given = config.get("index_skip_topk_offset") is not None
    offset = config.optional("index_skip_topk_offset") or (0 if given else 2)
    layers = range(config.layer_count())
    if pattern := config.listed("index_topk_pattern"):
        indexed = len(layers) - pattern[: len(layers)].count("S")
    else:
        indexed = sum(max(layer - offset + 1, 0) % every == 0 for layer in layers)
    return indexed * _fp8_index_key_bytes(config)


def _sparse_index_bytes(config: ModelConfig) -> int:
    """MiniMax's sparse attention: one 16-bit index key in each sparse layer."""
    if not config.get("sparse_attention_config"):
        return 0
    config.require_type(("minimax_m3", "minimax_m3_vl"), "sparse_attention_config")
    sparse = config.section("sparse_attention_config")
    layers = sum(map(bool, sparse.listed("sparse_attention_freq")[: config.layer_count()]))
    return layers * sparse.count("sparse_index_dim") * DTYPE_BYTES["bfloat16"]


def _compressed_layers(config: ModelConfig, width: Fraction | None) -> Iterator[_Cache]:
    """DeepSeek V4: a window in every layer, and in most one entry for each 4 or 128 tokens."""
    config.ignore("num_key_value_heads")
    size, rope = config.count("head_dim"), config.count("qk_rope_head_dim")
    # Its cache is fp8 by default, but for the 16-bit position part and 8 bytes of scales.
    entry = Fraction(size + rope + 8) if width is None or width == 1 else size * width
    index_key = _fp8_index_key_bytes(config)
    if not (ratios := config.by_layer("compress_ratios")):
        raise unknown_cache("the model_type 'deepseek_v4' and no compress_ratios")
    for ratio in ratios:
        yield _Cache(entry, config.count("sliding_window"))
        if ratio == 128:
            yield _Cache(entry / 128, state=_compressor_bytes(128, size))
        elif ratio == 4:
            # Each of these entries overlaps the one before, and has an index key.
            state = _compressor_bytes(2 * 4, 2 * (size + config.count("index_head_dim")))
            yield _Cache((entry + index_key) / 4, state=state)
        elif ratio not in (0, 1):
            raise unknown_cache(f"{str(ratio)[:40]} in compress_ratios")


def _compressor_bytes(tokens: int, size: int) -> int:
    """The tokens that wait to be compressed, each as values and their scores."""
    return tokens * 2 * size * DTYPE_BYTES["float32"]
