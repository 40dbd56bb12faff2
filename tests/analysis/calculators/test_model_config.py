import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.model_config import peak_kv_gb
from picker.errors import InputError

# The shape of Llama 3.1 8B.
GROUPED = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}


def bytes_per_token(config, tokens=1000, value_bytes=None):
    return round(peak_kv_gb(json.dumps(config).encode(), tokens, value_bytes) * 1e9 / tokens)


@pytest.mark.parametrize(
    ("changes", "kib"),
    [
        ({}, 128),
        ({"num_key_value_heads": None}, 512),
        ({"head_dim": 256}, 256),
        ({"dtype": "float32"}, 256),
        ({"multi_query": True}, 16),
        ({"multi_query": True, "new_decoder_architecture": True}, 128),
        ({"sliding_window": None}, 128),
        ({"sliding_window": 512, "use_sliding_window": False}, 128),
        ({"sliding_window": 1000, "layer_types": ["sliding_attention", "full_attention"]}, 128),
    ],
)
def test_kv_per_token(changes, kib):
    assert bytes_per_token(GROUPED | changes) == kib * 1024


def test_vision_model_is_sized_by_its_text_model():
    text = {key: value for key, value in GROUPED.items() if key != "torch_dtype"}
    assert bytes_per_token({"torch_dtype": "float16", "text_config": text}) == 128 * 1024


def test_kv_bytes_are_asked_for_when_the_config_has_no_dtype():
    config = GROUPED | {"torch_dtype": None}
    assert bytes_per_token(config, value_bytes=1) == 64 * 1024
    with pytest.raises(InputError, match="--kv-bytes"):
        bytes_per_token(config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_lora_rank": 512}, "latent attention"),
        ({"sliding_window": 512}, "window of 512"),
        ({"attention_chunk_size": 512}, "window of 512"),
        ({"mamba_d_state": 16}, "state-space"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"is_encoder_decoder": True}, "cross-attention"),
        ({"num_kv_shared_layers": 10}, "share their KV"),
        ({"v_head_dim": 64}, "different sizes"),
        ({"model_type": "roberta"}, "no KV cache"),
    ],
)
def test_architectures_where_the_formula_is_wrong_are_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        bytes_per_token(GROUPED | changes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows_is_read(encoding):
    assert peak_kv_gb(json.dumps(GROUPED).encode(encoding), 8192) == 1.073741824


odd_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists
)
keys = st.sampled_from([*GROUPED, "head_dim", "sliding_window", "layer_types", "text_config"])


@given(
    st.binary() | st.dictionaries(keys, odd_values).map(lambda d: json.dumps(GROUPED | d).encode())
)
def test_any_file_gives_a_size_or_an_input_error(content):
    with contextlib.suppress(InputError):
        assert peak_kv_gb(content, 1000) > 0
