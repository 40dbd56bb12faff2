"""Which layers of a model attend to every token, to a window, or keep a state instead."""

from enum import Enum, auto
from typing import Any, Final

from picker.analysis.calculators.model_config import ModelConfig, unknown_cache


class Kind(Enum):
    FULL = auto()
    WINDOW = auto()  # A sliding window, or chunks that are attended to one at a time.
    RECURRENT = auto()  # Mamba, linear attention or a short convolution.
    FULL_AND_RECURRENT = auto()
    NO_CACHE = auto()


_NAMES: Final = {
    **dict.fromkeys(("full_attention", "attention", "*"), Kind.FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), Kind.FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), Kind.WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), Kind.RECURRENT),
    **dict.fromkeys(("mlp", "moe", "-", "E"), Kind.NO_CACHE),
}
# Where a config lists no layers: every nth is full, and the rest are windows.
_FULL_EVERY: Final = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "olmo3": 4, "gemma3": 6, "gemma4": 6}
_ALL_WINDOWS: Final = (
    *("llama", "mistral", "ministral", "mixtral"),
    *("phi3", "phi3_v", "phimoe", "starcoder2"),
)
_ALL_ALIKE: Final = {
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), Kind.RECURRENT),
    "falcon_h1": Kind.FULL_AND_RECURRENT,
}


def window_tokens(config: ModelConfig) -> int | None:
    window = config.optional("sliding_window", "sliding_window_size", "attention_chunk_size")
    # Qwen's configs name a window that is off unless this key turns it on.
    used = config.get("use_sliding_window")
    return None if used is False or (not used and config.model_type.startswith("qwen")) else window


def layer_kinds(config: ModelConfig) -> list[Kind]:
    if config.model_type in _ALL_ALIKE:
        config.ignore("layer_types", "attn_layer_indices")
        return [_ALL_ALIKE[config.model_type]] * config.layer_count()
    kinds = _listed(config) or _hybrid(config) or _attention_only(config)
    # These say again what the list says.
    config.ignore("full_attention_interval", "full_attn_idxs", "global_attn_every_n_layers")
    config.ignore("sliding_window_pattern", "_sliding_window_pattern", "hybrid_layer_pattern")
    if shared := config.optional("num_kv_shared_layers"):
        config.require_type(("gemma3n", "gemma4"), "num_kv_shared_layers")
        return kinds[:-shared]  # The last layers read the caches of earlier ones.
    return kinds


def _listed(config: ModelConfig) -> list[Kind]:
    if any(flag != 1 for flag in config.listed("attn_type_list")):
        raise unknown_cache("lightning attention (attn_type_list)")
    # Nemotron-H's list stands in for the count of layers.
    blocks = config.listed("hybrid_override_pattern", "layers_block_type")
    return [_named(name) for name in blocks or config.by_layer("layer_types")]


def _named(name: Any) -> Kind:
    if str(name) not in _NAMES:
        raise unknown_cache(f"layers of the type {str(name)[:40]!r}")
    return _NAMES[name]


def _hybrid(config: ModelConfig) -> list[Kind]:
    """Attention among recurrent layers, as each family writes it. Empty for other models."""
    layers = range(config.layer_count())
    if config.get("linear_attn_config"):
        linear = config.section("linear_attn_config").listed("kda_layers")  # Counted from 1.
        full = [layer + 1 not in linear for layer in layers]
    elif config.get("linear_num_value_heads"):
        interval = config.optional("full_attention_interval") or 4
        full = [(layer + 1) % interval == 0 for layer in layers]
    elif period := config.optional("attn_layer_period"):
        offset = config.optional("attn_layer_offset") or 0
        full = [layer % period == offset for layer in layers]
    elif attending := config.listed("full_attn_idxs", "attn_layer_indices"):
        full = [layer in attending for layer in layers]
    else:
        return []
    return [Kind.FULL if each else Kind.RECURRENT for each in full]


def _attention_only(config: ModelConfig) -> list[Kind]:
    layers = range(config.layer_count())
    if not window_tokens(config):
        full = [True for _ in layers]
    elif pattern := config.by_layer("hybrid_layer_pattern"):
        full = [flag != 1 for flag in pattern]
    elif config.model_type == "llama4":
        # The layers without position encoding see every token.
        interval = config.optional("no_rope_layer_interval") or 4
        uses_rope = config.by_layer("no_rope_layers") or [(n + 1) % interval for n in layers]
        full = [not flag for flag in uses_rope]
    elif config.model_type in _FULL_EVERY:
        every = config.optional("sliding_window_pattern") or _FULL_EVERY[config.model_type]
        full = [(layer + 1) % every == 0 for layer in layers]
    elif config.optional("sliding_window") and not config.get("sliding_window_pattern"):
        config.require_type(_ALL_WINDOWS, "a sliding_window, no layer_types")
        full = [False for _ in layers]
    else:
        raise unknown_cache("a window, and no layer_types to say which layers have it")
    return [Kind.FULL if each else Kind.WINDOW for each in full]
