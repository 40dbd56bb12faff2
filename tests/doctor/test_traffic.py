"""What the passive checks make of counters, on a made-up clock."""

from typing import get_args

from msgspec.structs import replace

from picker.core.facts import PodMetrics
from picker.core.health import Cause
from picker.doctor.checks import check_pod
from picker.doctor.facts import PickerFacts, PodFacts
from picker.doctor.pool_checks import check_picker
from picker.doctor.traffic import RECENT_S, Fallbacks, PodTraffic
from picker.engines.status import EventsFault, PodStatus, ReadFault
from picker.records.schema import DecisionRecord


def checked(traffic, now_s=0.0, status=None, **metrics):
    facts = PodFacts(endpoint="p", block_size=16, events="connected")
    traffic.add_to(facts, status or PodStatus(), PodMetrics(**metrics), now_s)
    return facts


def record(**fields):
    return DecisionRecord(version=1, id="", time=0, policy="cost", reason="load", **fields)


def test_the_hit_rate_follows_recent_traffic():
    traffic = PodTraffic(PodStatus())

    def after(now_s, queries, hits):
        counters = {"cache_query_tokens_total": queries, "cache_hit_tokens_total": hits}
        return checked(traffic, now_s, **counters).hit_rate

    assert after(0, 5000, 0) is None
    assert after(2, 6000, 900) == 0.9
    assert after(600, 7000, 1000) == 0.1
    assert after(3600, 7000, 1000) is None


def test_every_fault_that_the_fleet_can_name_is_a_problem():
    healthy = PodFacts(endpoint="p", models=("m",))
    kinds = {"metrics_fault": ReadFault, "models_fault": ReadFault, "events_fault": EventsFault}

    assert check_pod(healthy) == []
    for field, words in (kinds | {"set_aside": Cause}).items():
        for word in get_args(words):
            [finding] = check_pod(replace(healthy, **{field: word}))
            assert finding.severity == "problem"


def test_a_loss_is_reported_for_a_while_and_one_from_before_we_joined_never():
    traffic, lossy = PodTraffic(PodStatus()), PodStatus(gaps=1, lost_batches=9050)

    assert checked(traffic, 0, PodStatus(lost_batches=9000)).lost_batches == 0
    assert checked(traffic, 10, lossy).lost_batches == 50
    assert checked(traffic, RECENT_S, lossy).lost_batches == 50
    assert checked(traffic, RECENT_S + 20, lossy).lost_batches == 0


def test_misses_without_a_count_say_nothing_of_reporting():
    traffic = PodTraffic(PodStatus())
    for _ in range(50):
        traffic.count(record(output_tokens=1, predicted_cached_tokens=0))

    assert checked(traffic).reports_cached_tokens is None


def test_fallbacks_count_only_while_many_and_recent():
    fallbacks = Fallbacks()
    for cause in ["pod_timeout"] * 5 + ["media"] * 95:
        fallbacks.count(record(token_fallback=cause))
    assert fallbacks.commonest_cause(0) is None

    for _ in range(30):
        fallbacks.count(record(token_fallback="pod_error"))
    assert fallbacks.commonest_cause(2) == "pod_error"
    fallbacks.commonest_cause(600)
    assert fallbacks.commonest_cause(602) is None


def test_fallbacks_end_as_soon_as_requests_get_their_tokens_again():
    fallbacks = Fallbacks()
    for _ in range(10_000):
        fallbacks.count(record(token_source="text", token_fallback="pod_error"))
    assert fallbacks.commonest_cause(0) == "pod_error"

    for _ in range(50):
        fallbacks.count(record(token_source="pod"))
    assert fallbacks.commonest_cause(2) is None


def test_a_pod_heard_only_by_replay_is_silent_until_it_restarts_or_connects():
    traffic = PodTraffic(PodStatus())
    assert checked(traffic, 0, PodStatus(replays=1)).events != "silent"
    assert checked(traffic, 2, PodStatus(replays=5)).events == "silent"
    assert checked(traffic, 4, PodStatus(replays=5, events_connected=True)).events != "silent"

    traffic = PodTraffic(PodStatus(replays=5, restarts=1))
    assert checked(traffic, 6, PodStatus(replays=6, restarts=1)).events != "silent"
    assert checked(traffic, 8, PodStatus(replays=7, restarts=1)).events == "silent"


def test_what_responses_lacked_is_not_reported_for_ever():
    traffic = PodTraffic(PodStatus())
    traffic.count(record(streamed=True, completed=True))
    for _ in range(3):
        traffic.count(record(output_tokens=1, predicted_cached_tokens=64))

    now, later = checked(traffic, 0), checked(traffic, RECENT_S + 2)

    assert (now.stream_usage, now.reports_cached_tokens) == ("if_asked", False)
    assert (later.stream_usage, later.reports_cached_tokens) == (None, None)


def test_the_pickers_own_troubles_are_findings():
    picker = PickerFacts(policy="cost", config_error="unknown key 'polcy'", discovery_age_s=61)

    findings = check_picker(picker, pods=1, events_behind_s=6, fallback=None, drops_lines=True)
    found = {f.check: f for f in findings}

    assert list(found) == ["stale_pool", "behind_on_events", "bad_config", "dropped_log_lines"]
    assert "polcy" in found["bad_config"].problem
