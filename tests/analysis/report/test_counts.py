"""What is counted over the whole log, with no replay."""

from array import array

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from loadgen.bench.report import VirtualLog
from picker.analysis.report.build import build_report
from picker.analysis.report.options import Options
from picker.analysis.report.shared_prefixes import _DEPTH_SHIFT, forks_from_earlier, neighbour_forks
from tests.analysis.report.logs import (
    causes,
    changed,
    counts_of,
    hit_rate,
    later,
    logged,
    report_on,
)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=30), st.integers(1, 9)
)
def test_each_prompt_shares_as_much_as_any_earlier_one_had(prompts, chunk):
    chains = [[f"{''.join(map(str, p[: n + 1])):x<7}" for n in range(len(p))] for p in prompts]
    seen, expected = set(), []
    for chain in chains:
        expected.append(len(seen.intersection(chain)))
        seen.update(chain)

    texts, times = [msgspec.json.encode(chain) for chain in chains], range(len(chains))
    order = sorted(times, key=texts.__getitem__)
    chunks = [tuple(texts[n] for n in order[at : at + chunk]) for at in times[::chunk]]
    forks = forks_from_earlier(neighbour_forks(chunks), array("d", order))
    assert (forks >> _DEPTH_SHIFT).tolist() == [expected[n] for n in order]
    names = [chains[n][expected[n] - 1] if expected[n] else None for n in order]
    assert len(set(zip(names, forks, strict=True))) == len(set(names)) == len(set(forks))


@pytest.mark.parametrize("policy", ["cost", "round-robin"])
def test_every_missed_token_has_one_cause(tmp_path, policy):
    log = logged(policy, prefixes=60)
    report = counts_of(log, tmp_path)
    missed = sum(each.prompt_tokens - each.cached_tokens for each in log.decisions)
    assert sum(astuple(report.misses)) == missed
    assert min(astuple(report.misses)) >= 0
    # The prefix's end lies between two hashes, and is still found to the block.
    repeats = len(log.decisions) - len({each.prefix[0] for each in log.decisions})
    ceiling = repeats * (3000 // 64 * 64) / report.traffic.prompt_tokens
    assert report.hit_rate.ceiling == pytest.approx(ceiling, abs=0.005)


def test_healthy_fleet_has_no_finding(tmp_path):
    assert counts_of(logged(), tmp_path).findings == []


def test_tiny_cache_is_named(tmp_path):
    report = counts_of(logged(cache_tokens=12_000, rps=1), tmp_path)
    assert causes(report) == {"small_cache"}
    assert report.misses.evicted == max(astuple(report.misses))


def test_timestamp_near_the_top_is_named_with_its_position(tmp_path):
    report = counts_of(logged(prefixes=1, header=150), tmp_path)
    assert causes(report) == {"early_divergence"}
    assert (report.sharing.stop.from_token, report.sharing.stop.to_token) == (128, 192)
    assert "timestamp" in report.findings[0].fix


@pytest.mark.parametrize(("threshold", "rps"), [(3, 10), (256, 100)])
def test_overload_is_named(tmp_path, threshold, rps):
    log = logged(rps=rps, threshold=threshold, prefixes=40, tail=600)
    assert "overload" in causes(counts_of(log, tmp_path))


def test_pods_without_prefix_caching_are_named_and_promised_nothing(tmp_path):
    log = changed(logged("round-robin"), pod=lambda *_: {"prefix_caching": False})
    report = report_on(log, tmp_path)
    assert "prefix_caching_off" in causes(report)
    assert report.forecast is None


def test_hit_rate_comes_from_snapshots_where_responses_carry_no_usage(tmp_path):
    silent = {"cached_tokens": None, "output_tokens": None, "predicted_cached_tokens": 3000}
    report = counts_of(changed(logged(), lambda _: silent), tmp_path)
    rates = report.hit_rate
    assert (rates.source, rates.coverage, rates.snapshot_coverage) == ("snapshots", 0, 1)
    assert rates.measured == pytest.approx(hit_rate(logged()))
    tokens = report.traffic.prompt_tokens
    assert sum(astuple(report.misses)) == pytest.approx(tokens * (1 - rates.measured), abs=1)
    assert report.misses.wrong_index > 0
    assert report.traffic.output_tokens == pytest.approx(400 * 40, rel=0.05)


def test_log_with_neither_usage_nor_snapshots_says_what_is_missing(tmp_path):
    log = changed(logged(), lambda _: {"cached_tokens": None, "output_tokens": None})
    report = report_on(VirtualLog(log.decisions), tmp_path)
    assert report.hit_rate.measured is None
    assert report.sizing is None
    assert "--enable-prompt-tokens-details" in " ".join(report.notes)
    assert all(each.detail for each in report.checks if each.measured is None)


def test_logs_of_replicas_merge_and_each_pods_counters_count_once(tmp_path):
    log = logged()
    for number, name in enumerate("ab"):
        decisions = [replace(each, replica=name) for each in log.decisions[number::2]]
        # The second replica's readings are older than they look, so they seem to fall.
        snapshots = [replace(s, replica=name, time=s.time + 16 * number) for s in log.snapshots[4:]]
        VirtualLog(decisions, log.snapshots[:1] + snapshots).write(tmp_path / name)
    paths = [tmp_path / "a", tmp_path / "b", tmp_path]
    merged = build_report(paths, Options(replay_requests=0))
    alone = counts_of(log, tmp_path / "alone")
    assert (merged.requests, merged.router_replicas) == (400, 2)
    assert (merged.hit_rate, merged.misses) == (alone.hit_rate, alone.misses)


def test_logs_of_separate_pools_are_not_replayed_as_one(tmp_path):
    other = changed(logged(), pod=lambda pod, _: {"endpoint": f"other-{pod.endpoint}"})
    VirtualLog(other.decisions, [replace(s, replica="b") for s in other.snapshots]).write(
        tmp_path, "b"
    )
    report = report_on(logged(), tmp_path)
    assert report.savings.factor is None
    assert "separate pools" in " ".join(report.notes)


def test_only_served_requests_count_and_unread_ones_are_routed_blind(tmp_path):
    log, like = logged(), logged().decisions[0]
    no_usage = {"cached_tokens": None, "output_tokens": None}
    unread = {
        "token_source": None,
        "prefix": None,
        "reason": "unreadable",
        "best_cached_tokens": None,
    }
    unread |= {"predicted_cached_tokens": None, "token_fallback": "too_large"}
    tokens = sum(each.prompt_tokens for each in log.decisions)
    extra = [
        replace(like, status=500, **no_usage),
        replace(like, completed=False, error="InternalServerError", **no_usage),
        replace(like, completed=False, **no_usage),
        replace(like, status=503, reason="rejected", endpoint=None, **no_usage),
        replace(like, prompt_tokens=None, **unread, **no_usage),
        replace(like, prompt_tokens=tokens, cached_tokens=0, **unread),
    ]
    extra = [replace(each, id=str(number)) for number, each in enumerate(extra)]
    report = report_on(VirtualLog(log.decisions + extra, log.snapshots), tmp_path)
    assert astuple(report.outcomes) == (402, 2, 1, 1)
    assert report.hit_rate.measured == pytest.approx(hit_rate(log) / 2)
    assert report.sharing.blind_share == 0.5
    assert "routed_blind" in causes(report)


@pytest.mark.parametrize(("by", "groups"), [("model", 1), ("tenant", 3), ("pod", 4), ("hour", 2)])
def test_groups_add_up_to_the_whole(tmp_path, by, groups):
    log = logged(tenants=("a", "b", ""))
    report = counts_of(later(log, 3600 - log.decisions[200].time % 3600), tmp_path, by=by)
    assert len(report.groups) == groups
    assert sum(group.requests for group in report.groups) == report.requests
    parts = zip(*(astuple(group.misses) for group in report.groups), strict=True)
    assert tuple(map(sum, parts)) == astuple(report.misses)


def test_damaged_lines_are_counted_and_skipped(tmp_path):
    folder = logged().write(tmp_path / "odd [name]*")
    line = msgspec.json.encode(logged().decisions[0])
    junk = [
        b"\0" * 5000,
        b"\xff\xfe",
        b"[1]",
        b"{}",
        line.replace(b'"time":', b'"time":-'),
        line[:900],
    ]
    with (folder / "log.jsonl").open("ab") as file:
        file.write(b"\n".join(junk))
    (folder / "empty.jsonl").touch()
    report = build_report([folder])
    assert (report.requests, report.skipped_lines) == (400, len(junk))
    assert report.savings.factor > 0


@pytest.mark.parametrize("count", [1, 2, 12, 60])
@pytest.mark.parametrize("at_once", [False, True])
def test_tiny_log_frees_no_replica(tmp_path, count, at_once):
    log = changed(logged(), lambda each: {"time": 1e9 if at_once else each.time})
    report = report_on(VirtualLog(log.decisions[:count], log.snapshots), tmp_path, by="hour")
    assert report.requests == count
    assert not report.savings.gpus_freed


@pytest.mark.parametrize(
    "field",
    [
        *("prompt_tokens", "output_tokens", "cached_tokens", "predicted_cached_tokens"),
        *("best_cached_tokens", "ttft_s", "duration_s", "pool_size", "status"),
    ],
)
def test_absurd_values_in_some_records_do_not_stop_a_report(tmp_path, field):
    log = logged()
    odd = [
        replace(log.decisions[n], **{field: v})
        for n, v in enumerate((None, -5, 0, 2**31 - 1, 2**62))
    ]
    report = report_on(VirtualLog(odd + log.decisions[5:25], log.snapshots), tmp_path)
    assert report.requests == 25
    assert 0 <= report.hit_rate.available <= report.hit_rate.ceiling <= 1
    assert min(astuple(report.misses)) >= 0


@pytest.mark.parametrize(("still_running", "removed"), [(3, 1), (4, 0)])
def test_pod_that_is_cordoned_or_takes_no_request_was_not_removed(tmp_path, still_running, removed):
    half_time = logged().decisions[200].time
    log = changed(
        logged(),
        lambda each: {"pool_size": 4 if each.time < half_time else 2},
        lambda pod, number: {"cordoned": number > 3 and pod.endpoint.endswith("8000")},
    )
    log.snapshots[4:] = [replace(s, pods=s.pods[:still_running]) for s in log.snapshots[4:]]
    assert counts_of(log, tmp_path).savings.replicas_removed == removed
