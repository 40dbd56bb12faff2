"""The KV calculator beside vLLM's own cache specs."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from picker.analysis.calculators import derive_kv_size
from tests.support.model_configs import COMPRESSED, DENSE, KINDS, LINEAR
from tests.support.real_parts.real_scheduler import LAYOUTS, RealPod, scheduler_host

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

HERE = Path(__file__).resolve().parent
# vLLM builds these only on a GPU, or only with the publisher's own code.
NOT_ON_A_CPU = (
    *("latent-indexer", "latent-shared-indexer", "sparse-indexer"),
    *("compressed", "kimi-linear", "searched"),
)
BUILT = [kind for kind in KINDS if kind not in NOT_ON_A_CPU]


def layers(windows, full, window=None, **keys):
    kinds = ["sliding_attention"] * windows + ["full_attention"] * full
    shape = {"num_hidden_layers": len(kinds), "num_key_value_heads": 1}
    return DENSE | shape | {"layer_types": kinds, "sliding_window": window} | keys


# The config of a model with each layout of scheduler_host.py.
CONFIGS = {
    "dense": layers(0, 1),
    "window-full": layers(1, 1, 128),
    "gemma3": layers(5, 1, 1024),
    "gemma4": layers(5, 1, 1024, model_type="gemma4_text", global_head_dim=32),
    "deepseek-v4": COMPRESSED
    | {"num_hidden_layers": 2, "head_dim": 64, "compress_ratios": [4, 128]},
    **dict.fromkeys(("mamba", "mamba2", "mamba-unit"), LINEAR | {"num_key_value_heads": 1}),
    "window-only": layers(1, 0, 1024),
}


@pytest.fixture(scope="module")
def built():
    command = [HERE.parents[1] / ".venv-vllm/bin/python", "-P", HERE / "cache_specs.py"]
    env = {"VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    configs = "".join(json.dumps(KINDS[kind][0]) + "\n" for kind in BUILT)
    lines = subprocess.check_output(
        command, input=configs, text=True, env=os.environ | env | {"PYTHONPATH": ""}
    )
    return dict(zip(BUILT, map(json.loads, lines.splitlines()), strict=True))


@pytest.fixture(scope="module")
def host():
    with scheduler_host() as process:
        yield process


@pytest.mark.parametrize("kind", BUILT)
def test_sizes_are_those_of_the_model_that_vllm_builds(built, kind):
    size = derive_kv_size(json.dumps(KINDS[kind][0]).encode(), 8000)
    assert [size.bytes_per_token, size.fixed_bytes] == built[kind]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "+" not in name])
def test_bytes_a_token_are_those_of_the_real_schedulers_groups(host, layout):
    pod = RealPod(host, "a", layout, cache_tokens=24_576, max_model_len=8192)
    size = derive_kv_size(json.dumps(CONFIGS[layout]).encode(), 8000, value_bytes=2)
    index_keys = 132 / 4 if layout == "deepseek-v4" else 0  # The layout has no indexer.
    assert size.bytes_per_token - index_keys == pod.about["bytes_per_token"]
