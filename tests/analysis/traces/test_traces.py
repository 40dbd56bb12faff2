import gzip
import json
from contextlib import suppress
from dataclasses import asdict, replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.profiles import PROFILES, Profile, read_profile
from picker.analysis.sim.fit import fit_profile
from picker.analysis.sim.results import Target
from picker.analysis.sim.scenario import Description, build_scenario
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces.decision_log import log_trace, read_log
from picker.analysis.traces.traffic import PodPlan, Request, Segment, Workload
from picker.analysis.traces.workloads import generate
from picker.errors import InputError
from picker.records.schema import DecisionRecord, FleetSnapshot, PodSnapshot
from tests.support.simulated_log import logged

GPU = PROFILES["70b-4xh100"]
CPU = Profile(
    0.06, 2e-3, 0, 0, cache_tokens=8192, step_tokens=512, max_sequences=4, overhead_s=0.01
)

SAVED_AS = {
    "crlf": lambda lines: "\r\n".join(lines).encode(),
    "byte-order mark": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "blank lines": lambda lines: ("\n \n" + "\n\n".join(lines) + "\n\n").encode(),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
    "unsorted": lambda lines: "\n".join(reversed(lines)).encode(),
}


def chat(n, **more):
    messages = [
        {"role": "system", "content": f"Rules of desk {n % 3}. " * 200},
        {"role": "user", "content": f"Question {n}? " * 20},
    ]
    return {"model": "m", "messages": messages, "max_tokens": 20, **more}


def lines_of(kind):
    if kind == "log":
        records, _ = logged(generate("long-prefix", duration_s=10), Setup())
        return [msgspec.json.encode(record).decode() for record in records]
    if kind == "mooncake":
        lengths = {"input_length": 1100, "output_length": 5}
        rows = [{"timestamp": 500 * n, "hash_ids": [0, n % 3, n], **lengths} for n in range(12)]
    elif kind == "batch":
        envelope = {"method": "POST", "url": "/v1/chat/completions"}
        rows = [{"timestamp": 500 * n, "body": chat(n), **envelope} for n in range(12)]
    else:
        rows = [chat(n, timestamp=500 * n) for n in range(12)]
    return [json.dumps(row) for row in rows]


def outcome(path):
    scenario = build_scenario(Description(trace=path, pods=2))
    return simulate(scenario.workload, Setup(profile=scenario.profile))


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", ["mooncake", "requests", "batch", "log"])
def test_trace_runs_the_same_however_it_was_saved(tmp_path, kind, saved_as):
    lines = lines_of(kind)
    (tmp_path / "plain").write_text("\n".join(lines))
    (tmp_path / "variant").write_bytes(SAVED_AS[saved_as](lines))
    plain = outcome(tmp_path / "plain")
    assert len(plain.served) == len(lines)
    assert outcome(tmp_path / "variant") == plain


@pytest.mark.parametrize("broken", ['{"messages": [', "7", '{"model": "m"}', '{"max_tokens": -1}'])
@pytest.mark.parametrize("kind", ["mooncake", "requests"])
def test_broken_line_is_named_by_number(tmp_path, kind, broken):
    (tmp_path / "trace").write_text("\n".join([*lines_of(kind)[:2], "", broken]))
    with pytest.raises(InputError, match="line 4"):
        outcome(tmp_path / "trace")


def test_cut_off_log_line_is_skipped_and_named(tmp_path):
    (tmp_path / "log").write_text("\n".join(lines_of("log")[:3]) + '\n{"version": 1, "id"')
    notes = build_scenario(Description(trace=tmp_path / "log")).notes
    assert any("line 4" in note for note in notes)


@given(st.sampled_from(["requests", "batch"]), st.integers(0, 9000), st.binary(max_size=4))
def test_damaged_request_file_is_read_or_refused_cleanly(tmp_path_factory, kind, at, junk):
    data = "\n".join(lines_of(kind)[:2]).encode()
    path = tmp_path_factory.getbasetemp() / "damaged-requests"
    path.write_bytes(data[:at] + junk + data[at + 2 :])
    with suppress(InputError):
        assert outcome(path).served


def test_requests_share_what_their_text_shares_unless_salted(tmp_path):
    ids = list(range(320))
    rows = [
        {"prompt": ids},
        {"prompt": ids[:170] + [9] * 50},
        {"prompt": ids, "cache_salt": "other"},
        {"prompt": ids, "model": "adapter"},
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    scenario = build_scenario(Description(trace=tmp_path / "trace", pods=1, rate_rps=0.01))
    assert [each.cached_tokens for each in simulate(scenario.workload, Setup()).served] == [
        0,
        160,
        0,
        0,
    ]


@pytest.mark.parametrize("name", ["agents", "zipf", "burst"])
def test_log_of_round_robin_forecasts_a_run_under_cost(name):
    workload = replace(generate(name, rate_rps=3, duration_s=150), scored_from_s=0, block_size=64)
    trace = log_trace(*logged(workload, Setup("round-robin")))
    fit = fit_profile(trace)
    forecast = simulate(trace.workload, Setup(profile=fit.profile)).summary
    actual = simulate(workload, Setup()).summary
    assert forecast.hit_rate == pytest.approx(actual.hit_rate, abs=0.02)
    assert forecast.ttft_p50_s == pytest.approx(actual.ttft_p50_s, rel=0.15)
    assert forecast.e2e_p50_s == pytest.approx(actual.e2e_p50_s, rel=0.1)
    assert fit.profile.token_s == pytest.approx(GPU.token_s, rel=0.1)


def cpu_chats(streamed=True):
    """Slow pods with tiny caches, busy enough that requests wait for one of four sequences."""
    times_s = [request.arrival_s for request in generate("unshared", rate_rps=0.8).requests]
    requests = [
        Request(
            t, (Segment(n * n % 23, 640), Segment(99 + n, 40 + n % 90)), 10 + n % 50, None, streamed
        )
        for n, t in enumerate(times_s)
    ]
    return Workload("cpu", requests, (PodPlan(),) * 2, block_size=128)


def test_fit_finds_the_limits_and_speed_of_cpu_pods():
    trace = log_trace(*logged(cpu_chats(), Setup("round-robin", CPU)))
    profile = fit_profile(trace).profile
    assert (profile.cache_tokens, trace.workload.block_size, profile.max_sequences) == (
        8192,
        128,
        4,
    )
    forecast = simulate(trace.workload, Setup(profile=profile)).summary
    actual = simulate(cpu_chats(), Setup(profile=CPU)).summary
    assert forecast.hit_rate == pytest.approx(actual.hit_rate, abs=0.03)
    assert forecast.ttft_p50_s == pytest.approx(actual.ttft_p50_s, rel=0.2)


def test_fit_does_not_blame_the_pods_for_time_in_the_pickers_queue():
    records, snapshots = logged(generate("zipf", rate_rps=5, duration_s=60), Setup("random"))
    held = [
        msgspec.structs.replace(
            each,
            time=each.time - n % 7,
            queued_s=float(n % 7),
            ttft_s=each.ttft_s + n % 7,
            duration_s=each.duration_s + n % 7,
        )
        for n, each in enumerate(records)
    ]
    fit = fit_profile(log_trace(held, snapshots))
    assert fit.profile.token_s == pytest.approx(GPU.token_s, rel=0.15)
    assert fit.profile.overhead_s < 0.05
    assert fit.typical_error < 0.1


def test_requests_that_waited_for_room_do_not_shrink_the_logs_fleet():
    known = {"version": 1, "time": 5, "policy": "cost", "reason": "load", "prompt_tokens": 90}
    known["endpoint"] = "p"
    held = [DecisionRecord(id=name, pool_size=1, cache_wait_s=9.0, **known) for name in "ab"]
    trace = log_trace([*held, DecisionRecord(id="c", pool_size=8, **known)], [])
    assert len(trace.workload.pods) == 8


def test_fit_needs_no_first_token_times():
    workload = generate("zipf", rate_rps=5, duration_s=150).unstreamed()
    profile = fit_profile(log_trace(*logged(workload, Setup("random")))).profile
    assert (profile.step_s, profile.token_s) == pytest.approx((GPU.step_s, GPU.token_s), rel=0.2)


def test_log_without_usage_takes_output_lengths_from_the_snapshots():
    record = DecisionRecord(
        version=1, id="a", time=5, policy="cost", reason="load", endpoint="p", prompt_tokens=90
    )
    pod = PodSnapshot(endpoint="p", in_flight=0, indexed_blocks=0, hears_events=True, s_per_token=1)
    totals = [(9000, 10), (9300, 20), (0, 0), (600, 20)]  # it restarts half way
    pods = [
        msgspec.structs.replace(pod, output_tokens_total=t, prefill_requests_total=n)
        for t, n in totals
    ]
    snapshots = [
        FleetSnapshot(version=1, time=n, replica="r", pods=[p]) for n, p in enumerate(pods)
    ]
    failed = msgspec.structs.replace(record, status=503)
    trace = log_trace([record, failed], snapshots)
    assert [request.output_tokens for request in trace.workload.requests] == [30]
    assert trace.guessed_outputs == 1
    assert trace.notes[0].startswith("1 requests failed")
    with pytest.raises(InputError, match="--profile"):
        fit_profile(trace)


def with_unknown_pods(every):
    records, snapshots = logged(generate("zipf", rate_rps=5, duration_s=100), Setup("random"))
    records[::every] = [msgspec.structs.replace(each, endpoint=None) for each in records[::every]]
    return records, snapshots


@pytest.mark.parametrize("every", [1, 5])
def test_requests_with_no_known_pod_are_traffic_but_too_many_prevent_a_fit(every):
    records, snapshots = with_unknown_pods(every)
    trace = log_trace(records, snapshots)
    assert (len(trace.records), len(trace.workload.pods)) == (len(records), 8)
    with pytest.raises(InputError, match="no known pod"):
        fit_profile(trace)


def test_fit_leaves_out_a_few_requests_with_no_known_pod():
    records, snapshots = with_unknown_pods(20)
    fit = fit_profile(log_trace(records, snapshots))
    assert fit.requests == len(records) - len(records[::20])
    assert fit.profile.token_s == pytest.approx(GPU.token_s, rel=0.15)


def test_health_checks_and_requests_that_reached_no_pod_are_no_traffic():
    known = {"version": 1, "time": 5, "policy": "cost", "prompt_tokens": 90}
    served = DecisionRecord(id="a", reason="load", status=200, **known)
    probe = DecisionRecord(id="b", reason="load", route="no_body", endpoint="p", **known)
    cancelled = DecisionRecord(id="c", reason="cancelled", **known)
    trace = log_trace([served, probe, cancelled], [])
    assert (trace.records, len(trace.workload.pods)) == ([served], 1)
    assert trace.notes[0].startswith("1 requests failed")


@pytest.mark.parametrize("name", ["", "a.jsonl"])
def test_log_that_was_copied_twice_counts_once(tmp_path, name):
    lines = lines_of("log")
    (tmp_path / "a.jsonl").write_text("\n".join(lines) + "\n")
    once = read_log(tmp_path / name)
    (tmp_path / "a.jsonl").write_text("\n".join(lines * 2) + "\n")
    dropped = f"{len(lines)} records repeat an earlier one's id, and were dropped"
    assert read_log(tmp_path / name) == replace(once, notes=[dropped, *once.notes])


@pytest.mark.parametrize("url", ["/v1/embeddings", "/v1/rerank"])
def test_batch_line_that_generates_no_text_is_skipped_with_a_note(tmp_path, url):
    other = json.dumps({"url": url, "body": {"input": ["a", "b"]}})
    (tmp_path / "trace").write_text("\n".join([other, *lines_of("batch"), other]))
    scenario = build_scenario(Description(trace=tmp_path / "trace"))
    assert len(scenario.workload.requests) == 12
    assert scenario.notes[0].startswith("2 lines for embeddings")
    (tmp_path / "trace").write_text(other)
    with pytest.raises(InputError, match="no request that generates text"):
        outcome(tmp_path / "trace")


@pytest.mark.parametrize(("too_large", "holds"), [(2, True), (3, False)])
def test_over_one_request_in_a_hundred_refused_misses_the_target(too_large, holds):
    sizes = [GPU.cache_tokens * 2] * too_large + [300] * (200 - too_large)
    requests = [Request(n, (Segment(n, tokens),), 5) for n, tokens in enumerate(sizes)]
    summary = simulate(Workload("sizes", requests, (PodPlan(),)), Setup()).summary
    assert (Target(2).strain(summary) <= 1) == holds


YAML = ["step_s: 0.016", "token_s: 85e-6", "prefill_context_s: 1.4e-9", "decode_context_s: 3e-8"]


@pytest.mark.parametrize("saved_as", sorted(set(SAVED_AS) - {"gzip"}))
def test_profile_file_reads_the_same_however_it_was_saved(tmp_path, saved_as):
    (tmp_path / "yaml").write_bytes(SAVED_AS[saved_as](YAML))
    (tmp_path / "json").write_bytes(SAVED_AS[saved_as]([json.dumps(asdict(GPU))]))
    assert read_profile(tmp_path / "yaml") == read_profile(tmp_path / "json") == GPU


@pytest.mark.parametrize(
    "line",
    ["step_s: -1", "token_s: .nan", "cache_token: 5", "step_tokens: [", "step_s: 2020-13-45"],
)
def test_wrong_profile_file_is_refused(tmp_path, line):
    (tmp_path / "profile").write_text("\n".join([*YAML, line]))
    with pytest.raises(InputError, match="profile"):
        read_profile(tmp_path / "profile")


def test_times_rounded_to_a_tick_are_spread_over_it(tmp_path):
    row = {"input_length": 9, "output_length": 1}
    rows = [{"timestamp": n // 5 * 3000, "hash_ids": [n], **row} for n in range(200)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    requests = build_scenario(Description(trace=tmp_path / "trace")).workload.requests
    assert len({request.arrival_s for request in requests}) == 200
    assert all(request.arrival_s // 3 == request.segments[0].id // 5 for request in requests)


def test_a_log_is_replayed_and_fitted_by_rank_and_split_requests_give_no_fit():
    records, _ = logged(generate("long-prefix", duration_s=20), Setup())
    ranked = [
        msgspec.structs.replace(r, endpoint="0", rank=int(r.endpoint), pool_size=None)
        for r in records
    ]
    split = [msgspec.structs.replace(r, prefill=r.candidates[0]) for r in records]

    assert len(log_trace(ranked, []).workload.pods) == 7
    assert fit_profile(log_trace(ranked, [])) == fit_profile(log_trace(records, []))
    with pytest.raises(InputError, match="split"):
        fit_profile(log_trace(split, []))
