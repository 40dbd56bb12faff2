import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.assumptions import DEFAULTS, ModelSize, edited, flattened
from picker.analysis.calculators.saved import dump_assumptions, parse_assumptions
from picker.errors import InputError

# Users keep these files, so this one must always load.
VERSION_1 = """\
version: 1
headroom: 1.2
gpu_hourly_usd:
  h100: 2.10   # our contract
  GB300: 9
model_sizes:
  1.5B: {gpus_per_replica: 1, replica_rps: 60}
slm_call_ms:
  high: 4e2
"""


def test_defaults_are_the_published_ones():
    assert DEFAULTS.gpu_hourly_usd == {
        **{"B200": 6, "H200": 4.5, "H100": 3.5, "MI300X": 4},
        **{"A100": 2.5, "L40S": 1.67, "A10G": 1.25},
    }
    sizes = {name: (s.gpus_per_replica, s.replica_rps) for name, s in DEFAULTS.model_sizes.items()}
    assert sizes == {
        **{"7B": (1, 18), "8B": (1, 16), "13B": (1, 10)},
        **{"34B": (2, 5), "70B": (4, 3), "405B": (8, 1)},
    }
    workloads = {name: (w.factor, w.prefill_speedup) for name, w in DEFAULTS.workloads.items()}
    assert workloads == {
        **{"chat": (0.4, 4), "agentic": (0.5, 5), "rag": (0.3, 3.5)},
        **{"code": (0.35, 3), "batch": (0.15, 2)},
    }


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("our contract", "négocié").encode("cp1252"),
        VERSION_1.replace("\n  ", "\n\t").encode(),
    ],
)
def test_file_changes_what_it_names_and_keeps_the_rest(content):
    loaded = parse_assumptions(content)
    assert dict(flattened(loaded).items() - flattened(DEFAULTS).items()) == {
        "headroom": 1.2,
        "gpu_hourly_usd.H100": 2.1,
        "gpu_hourly_usd.GB300": 9,
        "model_sizes.1.5B.gpus_per_replica": 1,
        "model_sizes.1.5B.replica_rps": 60,
        "slm_call_ms.high": 400,
    }
    assert loaded.model_sizes["1.5B"] == ModelSize(1, 60)


def test_json_is_read_too():
    assert parse_assumptions(b'{"version":1,"headroom":2}').headroom == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2", "this release reads 1"),
        ("hedroom: 1.2", "choose from headroom"),
        ("headroom: 1,2", "use a point"),
        ("headroom: 0.3", "1 or more"),
        ("headroom: .inf", "1 or more"),
        ("headroom: 1:30", "1 or more"),
        ("headroom:", "1 or more"),
        ("headroom: [1]", "line 1"),
        ("headroom: 1\nHeadroom: 2", "twice"),
        ("workloads: {chat: {factor: 40}}", "fraction from 0 to 1"),
        ("workloads: {chat: 0.4}", "factor, prefill_speedup"),
        ("workloads: {voice: {factor: 0.1}}", "also needs prefill_speedup"),
        ("slm_call_ms: {low: 300}", "must not be above"),
        ("workloads: &a {chat: *a}", "must hold a number"),
        ("headroom: 1\n  x: 2", "line 2"),
        ("", "key: value"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_assumptions(text.encode())


def test_every_assumption_can_be_edited_by_its_key():
    for key, value in flattened(DEFAULTS).items():
        changed = value / 2 if value < 1 else value + 1
        assert flattened(edited(DEFAULTS, {key.upper(): str(changed)}))[key] == changed


names = st.text(min_size=1, max_size=30).filter(lambda name: name.strip() and name.isprintable())


@given(st.dictionaries(names, st.floats(1e-9, 1e12), max_size=4))
def test_saved_file_loads_as_it_was_saved(prices):
    assumptions = edited(DEFAULTS, {f"gpu_hourly_usd.{k}": str(v) for k, v in prices.items()})
    loaded = parse_assumptions(dump_assumptions(assumptions).encode())
    assert flattened(loaded) == flattened(assumptions)


@given(st.binary() | st.text().map(lambda text: (VERSION_1 + text).encode()))
def test_any_file_gives_assumptions_or_an_input_error(content):
    with contextlib.suppress(InputError):
        assert parse_assumptions(content).headroom >= 1
