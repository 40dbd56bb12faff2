"""The bytes that one Mamba, linear-attention or convolution layer keeps for a request.

Each keeps its last few inputs for a convolution, and most keep a recurrent state too. The shapes
are those of `MambaStateShapeCalculator` in vLLM. A quantised KV cache changes neither part.
"""

from typing import Final

from picker.analysis.calculators.model_config import ModelConfig, unknown_cache

DTYPE_BYTES: Final = {"float16": 2, "bfloat16": 2, "float32": 4}
# vLLM runs a model in 16 bits unless told otherwise, even one that was saved in 32.
MODEL_VALUE_BYTES: Final = 2


def state_bytes(config: ModelConfig) -> int:
    match config.model_type:
        case "qwen3_next" | "olmo_hybrid":
            return _gated_delta_net(config, MODEL_VALUE_BYTES)
        case "qwen3_5" | "qwen3_5_moe":
            return _gated_delta_net(config, _width(config, "mamba_ssm_dtype", "bfloat16"))
        case "kimi_linear":
            return _kimi_delta_attention(config.section("linear_attn_config"))
        case "mamba" | "falcon_mamba" | "jamba":
            return _mamba1(config)
        case "mamba2":
            return _mamba2(config, config.count("num_heads"), config.count("head_dim"))
        case "nemotron_h":
            width = _width(config, "mamba_ssm_cache_dtype", "float32")
            heads, head_size = config.count("mamba_num_heads"), config.count("mamba_head_dim")
            return _mamba2(config, heads, head_size, width)
        case "granitemoehybrid" | "falcon_h1" | "bamba":
            return _mamba2(config, config.count("mamba_n_heads"), config.count("mamba_d_head"))
        case "lfm2" | "lfm2_moe":
            config.ignore("conv_")
            channels = config.count("conv_dim", "hidden_size")
            return _convolution(channels, config.count("conv_L_cache"))
    raise unknown_cache(f"recurrent layers and the model_type {config.model_type[:40]!r}")


def _convolution(channels: int, kernel: int) -> int:
    return channels * (kernel - 1) * MODEL_VALUE_BYTES


def _gated_delta_net(config: ModelConfig, width: int) -> int:
    config.ignore("linear_", "mamba_")
    key_size = config.count("linear_key_head_dim")
    keys = config.count("linear_num_key_heads") * key_size
    values = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    kernel = config.count("linear_conv_kernel_dim")
    return _convolution(2 * keys + values, kernel) + values * key_size * width


def _kimi_delta_attention(linear: ModelConfig) -> int:
    head_size = linear.count("head_dim")
    values = linear.count("num_heads") * head_size
    kernel = linear.count("short_conv_kernel_size")
    return _convolution(3 * values, kernel) + values * head_size * DTYPE_BYTES["float32"]


def _mamba1(config: ModelConfig) -> int:
    if config.model_type == "jamba":
        channels = config.count("mamba_expand") * config.count("hidden_size")
    else:
        channels = config.count("intermediate_size")
    state_size, kernel = _state_size_and_kernel(config)
    return _convolution(channels, kernel) + channels * state_size * MODEL_VALUE_BYTES


def _mamba2(config: ModelConfig, heads: int, head_size: int, width: int = MODEL_VALUE_BYTES) -> int:
    state_size, kernel = _state_size_and_kernel(config)
    channels = heads * head_size + 2 * config.count("n_groups", "mamba_n_groups") * state_size
    return _convolution(channels, kernel) + heads * head_size * state_size * width


def _state_size_and_kernel(config: ModelConfig) -> tuple[int, int]:
    config.ignore("mamba_", "ssm_", "use_mamba", "use_conv_bias", "chunk_size")
    state_size = config.count("state_size", "ssm_state_size", "mamba_d_state")
    return state_size, config.count("conv_kernel", "mamba_d_conv")


def _width(config: ModelConfig, key: str, default: str) -> int:
    dtype = str(config.get(key) or default)
    if dtype not in DTYPE_BYTES:
        raise unknown_cache(f"a state of the type {dtype[:40]!r} ({key})")
    return DTYPE_BYTES[dtype]
