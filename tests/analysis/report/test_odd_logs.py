"""Logs with gaps, copies and records that are no traffic."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from loadgen.bench.report import VirtualLog
from picker.analysis.report.build import build_report
from picker.errors import InputError
from picker.records.schema import DecisionRecord, RuleRecord
from tests.analysis.report.logs import causes, changed, counts_of, later, logged, report_on

UNREAD = dict.fromkeys(("token_source", "prefix", "best_cached_tokens", "predicted_cached_tokens"))
TOKENS = st.none() | st.integers(0, 100) | st.integers(0, 5000)
CHAINS = st.builds(
    lambda root, depth: [f"{root}{n:06}" for n in range(depth)],
    st.sampled_from("ab"),
    st.integers(0, 40),
)
FIELDS = st.fixed_dictionaries(
    {
        **dict.fromkeys(("prompt_tokens", "cached_tokens"), TOKENS),
        **dict.fromkeys(("predicted_cached_tokens", "best_cached_tokens"), TOKENS),
        "token_source": st.sampled_from((None, "local", "text")),
        "prompts": st.sampled_from((None, 1, 3)),
        "prefix": st.none() | CHAINS,
        "rule": st.none()
        | st.integers(1, 5000).map(lambda n: RuleRecord(version=1, inputs={"prompt_tokens": n})),
    }
)


def missed_tokens(record):
    read = record.rule.inputs["prompt_tokens"] if record.rule and record.token_source else 0
    tokens = record.prompt_tokens or read
    if record.cached_tokens is not None:
        return max(0, tokens - record.cached_tokens)
    known = (record.predicted_cached_tokens, record.best_cached_tokens, 0)
    scale = tokens / read if read and record.token_source == "text" and record.prompts != 3 else 1
    return max(0, tokens - scale * next(each for each in known if each is not None))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(FIELDS, min_size=15, max_size=40))
def test_misses_are_never_negative_and_add_up_whatever_is_unknown(rows):
    records = [
        DecisionRecord(
            version=1, id=str(n), tenant=str(n), time=n, policy="cost", reason="cache", **fields
        )
        for n, fields in enumerate(rows)
    ]
    with TemporaryDirectory() as folder:
        report = counts_of(VirtualLog(records), Path(folder), by="tenant")
    assert len(report.groups) == len(records)
    for group in report.groups:
        record, misses = records[int(group.name)], group.misses
        assert min(astuple(misses)) >= 0
        assert sum(astuple(misses)) == pytest.approx(missed_tokens(record), abs=0.51)
        assert record.prefix or not misses.evicted


def rewritten(folder, edit):
    """For values that a record's own type would not hold."""
    path = logged().write(folder) / "log.jsonl"
    records = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(f"{json.dumps(r | edit(n, r))}\n" for n, r in enumerate(records)))
    return build_report([folder])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return report_on(logged(), tmp_path_factory.mktemp("log"))


@pytest.mark.parametrize("prefix", [None, []])
def test_prompts_without_hashes_were_never_evicted(tmp_path, prefix):
    log = changed(logged(), lambda _: UNREAD | {"prefix": prefix, "cached_tokens": 0})
    report = counts_of(VirtualLog(log.decisions), tmp_path)
    assert astuple(report.misses) == (report.traffic.prompt_tokens, 0, 0, 0)
    assert causes(report) == {"routed_blind"}
    assert "None" not in report.findings[0].problem


def test_health_checks_are_no_traffic(tmp_path, plain):
    log = logged()
    empty = UNREAD | dict.fromkeys(("prompt_tokens", "output_tokens", "cached_tokens"))
    probes = [
        replace(each, id=f"probe{n}", time=each.time - 500, route="no_body", **empty)
        for n, each in enumerate(log.decisions)
    ]
    assert report_on(VirtualLog(log.decisions + probes, log.snapshots), tmp_path / "all") == plain
    with pytest.raises(InputError, match="health checks: 400"):
        counts_of(VirtualLog(probes), tmp_path / "probes")


@pytest.mark.parametrize("source", ["local", "text"])
def test_batch_is_no_wrong_index_and_no_wrong_template(tmp_path, plain, source):
    def batch(each):
        usage = {"prompt_tokens": 4 * each.prompt_tokens, "cached_tokens": each.cached_tokens // 2}
        return {"prompts": 4, "token_source": source, **usage}

    report = report_on(VirtualLog(changed(logged(), batch).decisions), tmp_path)
    assert report.misses.wrong_index == 0
    assert causes(report) <= {"routed_by_text"}
    # Only the first of the four prompts is known to share anything.
    assert report.replay.hit_rate < plain.replay.hit_rate / 3


def test_log_that_was_copied_twice_counts_once(tmp_path, plain):
    log = logged()
    twice = VirtualLog(log.decisions * 2, log.snapshots * 2).write(tmp_path / "twice")
    report = build_report([log.write(tmp_path / "once"), twice])
    assert replace(report, notes=plain.notes) == plain
    assert "counted once: 800" in " ".join(report.notes)


def test_copied_snapshots_count_once(tmp_path):
    log = changed(logged(), pod=lambda _, number: {"waiting": int(number == 1)})
    copies = VirtualLog(log.decisions, log.snapshots + log.snapshots[1:2] * 20)
    assert causes(counts_of(copies, tmp_path)) == set()


@pytest.mark.parametrize(
    "edit",
    [
        lambda n, record: {"candidates": None},
        lambda n, record: {"candidates": [{"cost": 1}]},
        lambda n, record: {
            "id": n,
            "prefix": [int.from_bytes(h.encode()) for h in record["prefix"]],
        },
    ],
    ids=["null candidates", "other candidates", "numbers"],
)
def test_fields_that_the_replay_can_do_without_do_not_stop_it(tmp_path, plain, edit):
    report = rewritten(tmp_path, edit)
    assert report.misses == plain.misses
    assert report.savings.factor == pytest.approx(plain.savings.factor, abs=0.03)


@pytest.mark.parametrize(("every", "is_replayed"), [(1, False), (100, True)])
def test_records_that_cannot_be_replayed_name_the_first_error(tmp_path, every, is_replayed):
    report = rewritten(tmp_path, lambda n, _: {} if n % every else {"streamed": "yes"})
    assert (report.replay is not None) is is_replayed
    note = next(each for each in report.notes if "cannot be read" in each)
    assert f"{400 // every} of 400" in note
    assert "line 1 of log.jsonl" in note
    assert "$.streamed" in note


def test_times_in_milliseconds_name_the_field(tmp_path):
    with pytest.raises(InputError, match="`time` in Unix seconds"):
        rewritten(tmp_path, lambda _, record: {"time": 1000 * record["time"]})


def test_only_the_last_stretch_of_a_policy_that_came_back_is_replayed(tmp_path, plain):
    parts = later(logged(seed=1), -2000), later(logged("round-robin"), -1000), logged()
    decisions = [each for part in parts for each in part.decisions]
    report = report_on(VirtualLog(decisions, logged().snapshots), tmp_path)
    assert (report.policy, report.replay.requests) == ("cost", 400)
    assert report.savings.prefill_tokens_avoided == plain.savings.prefill_tokens_avoided


def test_short_spell_of_another_policy_at_the_end_is_not_replayed(tmp_path):
    spell = later(logged("round-robin"), 1000).decisions[:30]
    report = report_on(VirtualLog(logged().decisions + spell, logged().snapshots), tmp_path)
    assert (report.policy, report.replay.requests) == ("cost", 400)


def test_policies_that_ran_side_by_side_get_no_savings(tmp_path):
    report = rewritten(tmp_path, lambda n, _: {"policy": "cost" if n % 2 else "random"})
    assert report.savings.factor is None
    assert "mixes policies" in " ".join(report.notes)


def test_a_few_requests_are_too_few_for_a_finding(tmp_path):
    report = counts_of(VirtualLog(logged().decisions[:1]), tmp_path)
    assert report.findings == []
    assert "need 30 served requests" in " ".join(report.notes)
