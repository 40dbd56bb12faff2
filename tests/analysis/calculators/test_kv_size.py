import contextlib
import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators import derive_kv_size
from picker.errors import InputError
from tests.support.model_configs import (
    COMPRESSED,
    DENSE,
    FP8_SCHEME,
    KINDS,
    LATENT,
    LAYER,
    LINEAR,
    WINDOWED,
    without,
)

PUBLISHED = Path(__file__).resolve().parents[4] / "shared/data/models"


def size_of(config, tokens=8000, value_bytes=None):
    return derive_kv_size(json.dumps(config).encode(), tokens, value_bytes)


def quantised(**keys):
    return {"quantization_config": keys}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache(kind):
    config, per_token, fixed = KINDS[kind]
    size = size_of(config)
    assert (size.bytes_per_token, size.fixed_bytes) == (per_token, fixed)
    assert size.peak_gb == (8000 * per_token + fixed) / 1e9


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs ../shared/data/models")
def test_published_configs():
    rows = list(csv.DictReader((PUBLISHED / "expected.tsv").open(), delimiter="\t"))
    assert len(rows) >= 10
    for row in rows:
        size = derive_kv_size((PUBLISHED / row["file"]).read_bytes(), 8000)
        expected = int(row["bytes_per_token"]), int(row["fixed_bytes_per_sequence"])
        assert (size.bytes_per_token, size.fixed_bytes) == expected, row["file"]


@pytest.mark.parametrize(
    ("changes", "times"),
    [
        ({"num_key_value_heads": None}, 2),
        ({"head_dim": None, "hidden_size": 512}, 2),
        ({"head_dim": None, "model_type": "qwen3"}, 2),
        ({"multi_query": True}, 1 / 2),
        ({"multi_query": True, "new_decoder_architecture": True}, 1),
        ({"torch_dtype": None}, 1),
        ({"sliding_window": None}, 1),
        ({"sliding_window": 0}, 1),
        ({"attn_type_list": [1] * 4}, 1),
        (quantised(quant_method="fp8"), 1),
        (quantised(kv_cache_scheme=None), 1),
        (quantised(kv_cache_scheme=FP8_SCHEME), 1 / 2),
        (quantised(kv_cache_scheme="FP8"), 1 / 2),
        (quantised(quantization={"kv_cache_quant_algo": "NVFP4"}), 9 / 32),
    ],
)
def test_ordinary_attention(changes, times):
    assert size_of(DENSE | changes).bytes_per_token == 4 * LAYER * times


def test_a_window_that_the_request_does_not_fill_counts_as_far_as_it_is_used():
    size = size_of(WINDOWED, tokens=100)
    assert size.fixed_bytes == 2 * LAYER * 100
    assert size.peak_gb == size_of(DENSE, tokens=100).peak_gb


def test_a_quantised_cache_shrinks_windows_and_neither_states_nor_index_keys():
    assert size_of(WINDOWED, value_bytes=1).fixed_bytes == size_of(WINDOWED).fixed_bytes / 2
    assert size_of(LINEAR, value_bytes=1).fixed_bytes == size_of(LINEAR).fixed_bytes
    assert size_of(KINDS["latent-indexer"][0], value_bytes=1).bytes_per_token == 4 * (576 + 132)
    assert size_of(KINDS["sparse-indexer"][0], value_bytes=1).bytes_per_token == 2 * LAYER + 3 * 256


def test_kv_bytes_override_the_config():
    odd = DENSE | quantised(kv_cache_scheme={"num_bits": 3})
    assert size_of(odd, value_bytes=2).bytes_per_token == 4 * LAYER


def test_vision_model_is_sized_by_its_text_model_and_the_outer_scheme():
    outer = {"text_config": DENSE, "vision_config": {"window_size": 7}}
    assert size_of(outer | quantised(kv_cache_scheme=FP8_SCHEME)).bytes_per_token == 2 * LAYER


def test_gemma4_saved_with_overrides_for_each_layer_is_the_same_model():
    config = KINDS["gemma4"][0]
    overrides = {layer: {"head_dim": 256, "num_key_value_heads": 1} for layer in ("01", "03")}
    saved = without(config, "global_head_dim") | {"per_layer_config": overrides}
    assert size_of(saved) == size_of(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DENSE | {"layer_types": ["full_attention", "novel"] * 2}, "novel"),
        (DENSE | {"layer_types": ["full_attention"]}, "1 of the 4"),
        (DENSE | {"layer_types": ["full_attention", "linear_attention"] * 2}, "recurrent layers"),
        (DENSE | {"hybrid_override_pattern": "*Q**"}, "'Q'"),
        (DENSE | {"attn_type_list": [0, 1, 0, 1]}, "lightning"),
        (DENSE | {"mamba_d_state": 16}, "mamba_d_state"),
        (DENSE | {"kv_compression_ratio": 4}, "kv_compression_ratio"),
        (DENSE | {"index_head_dim": 128}, "index_head_dim"),
        (DENSE | {"is_encoder_decoder": True}, "is_encoder_decoder"),
        (DENSE | {"cross_attention_layers": [1]}, "cross_attention_layers"),
        (DENSE | {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        (DENSE | {"v_head_dim": 32}, "different sizes"),
        (DENSE | {"model_type": "novel", "sliding_window": 512}, "no layer_types"),
        (DENSE | {"attention_chunk_size": 512}, "no layer_types"),
        (DENSE | {"model_type": "roberta", "architectures": None}, "no KV cache"),
        (DENSE | {"torch_dtype": "int8"}, "--kv-bytes"),
        (DENSE | quantised(kv_cache_scheme={"num_bits": 8, "type": "int"}), "--kv-bytes"),
        (WINDOWED | {"sliding_window": None}, "no sliding_window"),
        (LATENT | {"model_type": "minicpm3"}, "minicpm3"),
        (LATENT | {"index_kpool": 4}, "index_kpool"),
        (LATENT | quantised(kv_cache_scheme="NVFP4"), "--kv-bytes"),
        (COMPRESSED | {"compress_ratios": [2] * 4}, "compress_ratios"),
        (COMPRESSED | {"model_type": "deepseek_v41"}, "deepseek_v41"),
    ],
)
def test_a_kind_that_is_not_known_is_refused(config, cause):
    with pytest.raises(InputError, match=cause):
        size_of(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows_is_read(encoding):
    assert derive_kv_size(json.dumps(DENSE).encode(encoding), 8000) == size_of(DENSE)


CONFIGS = [config for config, _, _ in KINDS.values()]
keys = st.sampled_from(sorted({"text_config", "per_layer_config"}.union(*CONFIGS)))
odd_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=5,
)


@st.composite
def damaged_configs(draw):
    config = draw(st.sampled_from(CONFIGS))
    changes = st.dictionaries(st.sampled_from(sorted(config)) | keys, odd_values, max_size=2)
    return json.dumps(config | draw(changes)).encode()


@given(st.binary() | damaged_configs())
def test_any_file_gives_a_size_or_an_input_error(content):
    with contextlib.suppress(InputError):
        assert derive_kv_size(content, 1000).peak_gb > 0
