"""When the report advises admission or pacing, and how it replays a log that had them."""

import re
from dataclasses import replace
from functools import cache
from itertools import count
from random import Random

import msgspec
import pytest

from loadgen.bench.report import VirtualLog
from picker.analysis.report.conclusions.summary import summarise
from picker.analysis.report.replay import sizing, what_if
from picker.analysis.sim import Setup, fit_profile
from picker.analysis.traces import (
    ClosedLoop,
    PodPlan,
    Request,
    Segment,
    Workload,
    generate,
    in_closed_loop,
    log_trace,
)
from picker.core import Targets
from tests.analysis.report.logs import PROFILE, causes, check, counts_of, report_on
from tests.support.simulated_log import logged

ADMISSION, PACING = "conversations_outgrow_caches", "prefills_stall_streams"
LOOP_S = 240
TARGETS = Targets(5.0, 0.06)
ROOMY = replace(PROFILE, cache_tokens=400_000)


@cache
def agents(clients, *, wait_s=None, turns=12, system_tokens=0, duration_s=LOOP_S):
    """Conversations of about 10,000 tokens, on one pod that caches 40,000."""
    rng, ids, requests = Random(0), count(1), []
    for conversation in range(10):
        history = (Segment(0, system_tokens),) if system_tokens else ()
        history += (Segment(next(ids), rng.randint(8000, 10_000) - system_tokens),)
        for _ in range(turns):
            history += (Segment(next(ids), 150),)
            output_tokens = rng.randint(10, 30)
            requests.append(Request(0, history, output_tokens, None, True, conversation, 1.0))
    workload = Workload("agents", requests, (PodPlan(),), block_size=256)
    setup = Setup(profile=PROFILE, admission_wait_s=wait_s)
    return VirtualLog(*logged(in_closed_loop(workload, ClosedLoop(clients, duration_s)), setup))


@cache
def mixed_lengths(rate_rps, targets=None):
    workload = generate("mixed-length", pods=1, rate_rps=rate_rps, duration_s=100)
    return VirtualLog(*logged(workload, Setup(profile=ROOMY, targets=targets)))


def finding(report, cause):
    (found,) = (each for each in report.findings if each.cause == cause)
    return found


def figure(pattern, text):
    return float(re.search(pattern, text)[1])


@pytest.fixture
def unsized(monkeypatch):
    """Skips the search for a fleet size, which is slow and which admission does not need."""
    monkeypatch.setattr(what_if._Analysis, "_sizing_obstacle", lambda _: "it is skipped")


def test_conversations_that_outgrow_the_cache_are_advised_admission_before_more_pods(tmp_path):
    report = report_on(agents(8), tmp_path)

    found = finding(report, ADMISSION)
    assert figure(r"need ([\d.]+) times", found.problem) == pytest.approx(2, abs=0.2)
    true_gain = len(agents(8, wait_s=300).decisions) / len(agents(8).decisions)
    assert 1.5 < figure(r"simulated .* ([\d.]+) times", found.fix) < 1.2 * true_gain
    assert report.sizing.advised_pods > 1
    assert "--admission-wait 300" in report.summary.next_step
    assert "wait 300 s" in report.summary.next_step


@pytest.mark.parametrize(
    "shape",
    [
        {"clients": 3, "duration_s": 100},
        {"clients": 8, "turns": 1},
        {"clients": 8, "system_tokens": 7500, "duration_s": 60},
        {"clients": 8, "duration_s": 20},
    ],
    ids=["caches suffice", "one-off prompts", "a shared system prompt", "too short"],
)
def test_admission_is_not_advised_where_it_cannot_help(shape, tmp_path, unsized):
    assert ADMISSION not in causes(report_on(agents(**shape), tmp_path))


def test_admission_is_not_advised_where_it_is_set_but_held_nothing(tmp_path, unsized):
    log = agents(8)
    snapshots = [msgspec.structs.replace(each, admission_wait_s=60) for each in log.snapshots]

    assert ADMISSION not in causes(report_on(VirtualLog(log.decisions, snapshots), tmp_path))


def test_a_log_with_admission_is_replayed_with_it(tmp_path, unsized):
    log = agents(8, wait_s=300)
    unset = [msgspec.structs.replace(s, admission_wait_s=msgspec.UNSET) for s in log.snapshots]

    report = report_on(log, tmp_path / "set")
    unaware = report_on(VirtualLog(log.decisions, unset), tmp_path / "unset")

    assert ADMISSION not in causes(report) | causes(unaware)
    errors = [abs(r.replay.hit_rate - r.replay.logged_hit_rate) for r in (report, unaware)]
    assert errors[0] < errors[1] - 0.03, errors


def test_time_held_in_the_picker_is_not_put_down_to_the_pods():
    log, rng = mixed_lengths(1.0), Random(0)

    def held(record, held_s):
        times_s = {"ttft_s": record.ttft_s + held_s, "duration_s": record.duration_s + held_s}
        return msgspec.structs.replace(
            record, time=record.time - held_s, queued_s=held_s, **times_s
        )

    plain, delayed = (
        fit_profile(log_trace(records, log.snapshots))
        for records in (log.decisions, [held(each, rng.uniform(0, 3)) for each in log.decisions])
    )

    plain_s, delayed_s = (fit.profile.prefill_work_s(8000, 0) for fit in (plain, delayed))
    assert delayed_s == pytest.approx(plain_s, rel=0.01)
    assert delayed.typical_error == pytest.approx(plain.typical_error, abs=0.01)


def test_time_held_in_the_picker_is_no_part_of_the_prefill_speedup(tmp_path):
    log = agents(8, wait_s=300)
    held = [
        msgspec.structs.replace(each, ttft_s=each.ttft_s + 60, queued_s=each.queued_s + 60)
        for each in log.decisions
    ]

    plain, delayed = (
        check(counts_of(VirtualLog(records, log.snapshots), tmp_path), "prefill_speedup").measured
        for records in (log.decisions, held)
    )

    assert delayed == pytest.approx(plain)


def test_stalled_streams_with_slack_to_the_first_token_are_advised_pacing(tmp_path):
    report = report_on(mixed_lengths(2.6), tmp_path, ttft_slo_s=TARGETS.ttft_s)

    fix = finding(report, PACING).fix
    assert "--ttft-slo 5 --tpot-slo 0.06" in fix
    assert figure(r"simulated .* from (\d+) ms", fix) > figure(r"ms to (\d+) ms", fix)

    def next_step(advised_pods):
        sizing = msgspec.structs.replace(report.sizing, pods=10, advised_pods=advised_pods)
        findings = [finding(report, PACING)]
        return summarise(
            msgspec.structs.replace(report, sizing=sizing, findings=findings)
        ).next_step

    assert "--tpot-slo" in next_step(13)
    assert next_step(20).startswith("Grow")


@pytest.mark.parametrize(
    ("rate_rps", "ttft_slo_s"), [(1.0, 5.0), (2.6, 2.0)], ids=["streams keep up", "no slack"]
)
def test_pacing_is_not_advised_where_it_cannot_help(rate_rps, ttft_slo_s, tmp_path):
    report = report_on(mixed_lengths(rate_rps), tmp_path, ttft_slo_s=ttft_slo_s)

    assert report.sizing
    assert PACING not in causes(report)


def test_a_paced_log_is_sized_with_pacing_and_for_its_own_targets(tmp_path, monkeypatch):
    tried, simulate = set(), sizing.simulate

    def noting_targets(workload, setup, **options):
        tried.add(setup.targets)
        return simulate(workload, setup, **options)

    monkeypatch.setattr(sizing, "simulate", noting_targets)
    report = report_on(mixed_lengths(2.6, TARGETS), tmp_path)

    assert PACING not in causes(report)
    assert (report.sizing.ttft_slo_s, report.sizing.tpot_slo_s) == TARGETS
    assert tried == {TARGETS}
