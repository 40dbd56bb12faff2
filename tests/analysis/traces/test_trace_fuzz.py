"""Traces whose fields hold absurd values are simulated or refused, and never crash or hang."""

import json
from functools import cache

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.cli.analysis.simulator import simulate
from picker.errors import InputError
from tests.analysis.traces.test_traces import lines_of

KINDS = ["mooncake", "requests", "batch", "log", "snapshot"]
ODD = [None, True, "", "x", [], {}, [1], 0, -1, 1, 0.5, 1e-320, 1e18, 1e308, -1e308, 2**63, 10**400]
POD = {"endpoint": "0", "in_flight": 0, "indexed_blocks": 0, "hears_events": True, "s_per_token": 1}


@cache
def sound_lines(kind):
    if kind == "snapshot":
        counts = ("output_tokens_total", "prefill_requests_total")
        pod = POD | {"block_size": 16, "cache_tokens": 400_000}
        pods = [pod | dict.fromkeys(counts, 10 * n) for n in range(2)]
        rows = [{"version": 1, "time": n, "replica": "r", "pods": [pods[n]]} for n in range(2)]
        return list(map(json.dumps, rows))
    rows = list(map(json.loads, lines_of(kind)[:12]))
    if kind == "log":
        rule = {"version": 1, "inputs": {"prompt_tokens": 8200}}
        for row in rows:
            row |= {"rule": rule, "prefix": rows[0]["prefix"][:2]}
            row["candidates"] = [
                row["candidates"][0] | {"terms": {}, "inputs": {"cached_tokens": 9}}
            ]
    return list(map(json.dumps, rows))


def places(value, path=()):
    children = enumerate(value) if isinstance(value, list) else ()
    for key, child in value.items() if isinstance(value, dict) else children:
        yield (*path, key)
        yield from places(child, (*path, key))


def run(folder, kind, changes):
    """A change is the lines that it applies to, a place in them, and the value."""
    rows = list(map(json.loads, sound_lines(kind)))
    for lines, place, value in changes:
        for row in rows[lines]:
            if place in places(row):
                for key in place[:-1]:
                    row = row[key]
                row[place[-1]] = json.loads(json.dumps(value))
    text, beside = "\n".join(map(json.dumps, rows)), ""
    if kind == "snapshot":
        text, beside = "\n".join(sound_lines("log")), text
    (folder / "trace").write_text(text)
    (folder / "beside.fleet").write_text(beside)
    result = CliRunner().invoke(simulate, f"--trace {folder / 'trace'} --policy cost --json")
    if isinstance(result.exception, InputError):
        return str(result.exception)
    if result.exception:
        raise result.exception
    return json.loads(result.stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(data=st.data())
def test_absurd_values_are_simulated_or_refused(tmp_path_factory, kind, data):
    lines = st.sampled_from([slice(1), slice(-1, None), slice(None)])
    place = st.sampled_from(list(places(json.loads(sound_lines(kind)[0]))))
    changes = data.draw(st.lists(st.tuples(lines, place, st.sampled_from(ODD)), max_size=3))

    result = run(tmp_path_factory.mktemp("fuzz"), kind, changes)

    assert isinstance(result, str) or result["requests"] > 0


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("cached_tokens",), 10**400),
        (("best_cached_tokens",), 10**400),
        (("rule", "inputs", "prompt_tokens"), 1e-320),
    ],
    ids=["hit", "best hit", "length"],
)
def test_a_record_with_an_impossible_count_is_left_out(tmp_path, place, value):
    result = run(tmp_path, "log", [(slice(-1, None), place, value)])

    assert result["requests"] == len(sound_lines("log")) - 1


def test_impossible_durations_give_no_fit(tmp_path):
    result = run(tmp_path, "log", [(slice(None), ("duration_s",), 1e-320)])

    assert any("a fit needs" in note for note in result["notes"])


@pytest.mark.parametrize("field", ["block_size", "cache_tokens", "output_tokens_total"])
def test_an_impossible_figure_in_a_snapshot_counts_as_unknown(tmp_path, field):
    lines = slice(-1, None) if field.endswith("total") else slice(None)

    result = run(tmp_path, "snapshot", [(lines, ("pods", 0, field), 10**400)])

    assert result == run(tmp_path, "snapshot", [(lines, ("pods", 0, field), None)])
