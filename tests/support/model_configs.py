"""A small config of each kind of cache, with its bytes a token and its fixed bytes worked out.

tests/vllm/test_kv_sizes.py checks them against vLLM, where it can build the model on a CPU.
"""

BASE = {
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "vocab_size": 1024,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
LAYER = 2 * 2 * 64 * 2  # Keys and values × KV heads × head size × bytes.
FP8_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


def model(model_type, name, **keys):
    return BASE | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | keys


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


_LATENT = {
    **{"kv_lora_rank": 512, "q_lora_rank": 64, "num_key_value_heads": 4},
    **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"first_k_dense_replace": 99},
}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 4}
_DELTA_NET = {
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_conv_kernel_dim": 4},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 64},
}
_DELTA_CONV, _DELTA_STATE = (2 * 2 * 32 + 4 * 64) * 3 * 2, 4 * 64 * 32
_MAMBA2 = {
    **{"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_n_groups": 2},
    **{"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2},
}
_MAMBA2_CONV, _MAMBA2_STATE = (8 * 64 + 2 * 2 * 16) * 3 * 2, 8 * 64 * 16
_MAMBA1 = 512 * 3 * 2 + 512 * 16 * 2
_NO_ATTENTION = ("num_attention_heads", "num_key_value_heads")
_ALTERNATING = ["sliding_attention", "full_attention"] * 2

DENSE = model("llama", "Llama")
WINDOWED = model("gpt_oss", "GptOss", sliding_window=128, layer_types=_ALTERNATING)
LATENT = model("deepseek_v3", "DeepseekV3", **_LATENT)
LINEAR = model("qwen3_5_text", "Qwen3_5", mamba_ssm_dtype="float32", **_DELTA_NET)
COMPRESSED = model(
    *("deepseek_v4", "DeepseekV4"),
    **{"head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128, **_INDEXER},
    compress_ratios=[0, 4, 128, 4, 0],  # The last is for a draft layer.
)

KINDS = {
    "dense": (DENSE, 4 * LAYER, 0),
    "saved-in-32-bits": (DENSE | {"torch_dtype": "float32"}, 4 * LAYER, 0),
    "fp8": (
        DENSE
        | {
            "quantization_config": {
                **{"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}},
                "kv_cache_scheme": FP8_SCHEME | {"strategy": "tensor", "symmetric": True},
            }
        },
        4 * LAYER // 2,
        0,
    ),
    "window-off": (
        model("qwen2", "Qwen2", sliding_window=128, use_sliding_window=False),
        4 * LAYER,
        0,
    ),
    "window-only": (model("mistral", "Mistral", sliding_window=1024), 0, 4 * LAYER * 1024),
    "window-full": (WINDOWED, 2 * LAYER, 2 * LAYER * 128),
    "gemma2": (model("gemma2", "Gemma2", sliding_window=512), 2 * LAYER, 2 * LAYER * 512),
    # Its heads are of 256 by default, and not hidden_size / heads.
    "gemma3": (
        without(
            model("gemma3_text", "Gemma3", num_hidden_layers=6, sliding_window=512), "head_dim"
        ),
        4 * LAYER,
        5 * 4 * LAYER * 512,
    ),
    "gemma4": (
        model(
            *("gemma4_text", "Gemma4"),
            **{"sliding_window": 512, "layer_types": _ALTERNATING, "num_kv_shared_layers": 2},
            **{"global_head_dim": 256, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        ),
        2 * 1 * 256 * 2,
        LAYER * 512,
    ),
    "chunked": (
        model("llama4_text", "Llama4", attention_chunk_size=1024),
        LAYER,
        3 * LAYER * 1024,
    ),
    "unequal-keys-and-values": (
        model(
            *("mimo_v2_flash", "MiMoV2Flash"),
            **{
                "layernorm_epsilon": 1e-5,
                "hidden_act": "silu",
                "attention_bias": False,
                "swa_num_attention_heads": 4,
            },
            **{"v_head_dim": 32, "hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window_size": 128},
            **{"swa_num_key_value_heads": 4, "swa_head_dim": 64, "swa_v_head_dim": 32},
        ),
        2 * (64 + 32) * 2,
        3 * 4 * (64 + 32) * 2 * 128,
    ),
    "searched": (
        model(
            *("nemotron-nas", "DeciLM"),
            block_configs=[
                {"attention": {"no_op": not group, "n_heads_in_group": group}}
                for group in (2, None, 4, None)
            ],
        ),
        LAYER + LAYER // 2,
        0,
    ),
    "latent": (LATENT, 4 * 576 * 2, 0),
    "latent-indexer": (
        model("deepseek_v32", "DeepseekV32", **_LATENT, **_INDEXER),
        4 * (576 * 2 + 132),
        0,
    ),
    "latent-shared-indexer": (
        model("glm_moe_dsa", "GlmMoeDsa", **_LATENT, **_INDEXER, index_topk_freq=4),
        4 * 576 * 2 + 2 * 132,
        0,
    ),
    "sparse-indexer": (
        model(
            *("minimax_m3", "MiniMaxM3Sparse"),
            sparse_attention_config={
                "sparse_attention_freq": [0, 1, 1, 1],
                "sparse_index_dim": 128,
            },
        ),
        4 * LAYER + 3 * 128 * 2,
        0,
    ),
    "compressed": (
        COMPRESSED,
        2 * (584 + 132) / 4 + 584 / 128,
        4 * 584 * 128 + 2 * 8 * 4 * (512 + 128) * 4 + 128 * 2 * 512 * 4,
    ),
    "delta-net": (
        model("qwen3_next", "Qwen3Next", full_attention_interval=2, **_DELTA_NET),
        2 * LAYER,
        2 * (_DELTA_CONV + _DELTA_STATE * 2),
    ),
    "delta-net-in-32-bits": (LINEAR, LAYER, 3 * (_DELTA_CONV + _DELTA_STATE * 4)),
    "kimi-linear": (
        model(
            *("kimi_linear", "KimiLinear"),
            **_LATENT | {"mla_use_nope": True, "q_lora_rank": None},
            linear_attn_config={
                **{"kda_layers": [1, 2, 3], "full_attn_layers": [4]},
                **{"num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4},
            },
        ),
        576 * 2,
        3 * (3 * 2 * 128 * 3 * 2 + 2 * 128 * 128 * 4),
    ),
    "nemotron-h": (
        model(
            *("nemotron_h", "NemotronH"),
            **{"hybrid_override_pattern": "M-M*", "mamba_num_heads": 8, "mamba_head_dim": 64},
            **{"n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4},
        ),
        LAYER,
        2 * (_MAMBA2_CONV + _MAMBA2_STATE * 4),
    ),
    "granite": (
        model(
            *("granitemoehybrid", "GraniteMoeHybrid"),
            layer_types=["mamba", "mamba", "attention", "mamba"],
            **_MAMBA2,
        ),
        LAYER,
        3 * (_MAMBA2_CONV + _MAMBA2_STATE * 2),
    ),
    "falcon-h1": (
        model("falcon_h1", "FalconH1", mamba_d_ssm=512, **_MAMBA2),
        4 * LAYER,
        4 * (_MAMBA2_CONV + _MAMBA2_STATE * 2),
    ),
    "jamba": (
        model(
            *("jamba", "Jamba"),
            **{"attn_layer_period": 4, "attn_layer_offset": 2},
            **{"mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4},
        ),
        LAYER,
        3 * _MAMBA1,
    ),
    "mamba": (
        without(model("mamba", "Mamba", state_size=16, conv_kernel=4), "head_dim", *_NO_ATTENTION),
        0,
        4 * _MAMBA1,
    ),
    "mamba2": (
        without(
            model("mamba2", "Mamba2", num_heads=8, n_groups=2, state_size=16, conv_kernel=4),
            *_NO_ATTENTION,
        ),
        0,
        4 * (_MAMBA2_CONV + _MAMBA2_STATE * 2),
    ),
    "short-convolution": (
        model("lfm2", "Lfm2", full_attn_idxs=[2], conv_dim=256, conv_L_cache=3, block_dim=256),
        LAYER,
        3 * 256 * 2 * 2,
    ),
}
