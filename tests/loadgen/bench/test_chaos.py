"""The chaos benchmark, and that each verdict can fail."""

import pytest

from loadgen.bench.chaos.faults import Harm
from loadgen.bench.chaos.traffic import STREAM_ERROR, Door, Sent, Traffic
from loadgen.bench.chaos.verdicts import Aftermath, Record, check, judge
from picker.errors import InputError
from tests.loadgen.bench.running import bench

OURS, GATEWAY = Door(1), Door(2, "gateway")
POD_KILLED = Harm("kill-pod", 10, 15, dead_s=10.1, killed_pod="a")
REPLICA_KILLED = Harm("kill-replica", 10, 15, dead_s=10.1, killed_picker=OURS, cut_door=OURS)
PICKER_KILLED = Harm("kill-replica", 10, 15, dead_s=10.1, killed_picker=OURS, bypassed_door=OURS)
REPLICA_STALLED = Harm("stall-replica", 10, 15, bypassed_door=OURS)
STREAMS_ERRED = Harm("stream-errors", 10, 15, erring_pod="a")
POD_FULL = Harm("full-pod", 10, 15, full_pod="a")
BAD_CLIENT = Harm("bad-client", 10, 15)
THROTTLED = Harm("slow-picker", 10, 15, bypassed_door=OURS, throttled_door=OURS)
RECORD = Record("b")


def test_a_tiny_chaos_run_holds_every_verdict():
    faults = ["kill-pod", "corrupt-events", "kill-replica"]
    status, result = bench(
        *("chaos", "--requests=1", "--rate=60", "--chats=32", "--pods=2"),
        *("--fault-seconds=0.5", *(f"--fault={name}" for name in faults)),
    )
    assert {name: each for name, each in result["verdicts"].items() if not each["holds"]} == {}
    assert (status, len(result["verdicts"])) == (0, 5)
    assert sorted(each["fault"] for each in result["faults"]) == sorted(faults)
    assert len(result["aborted"]) == 5
    assert result["calm_hit_rate"] > 0.7


async def test_an_error_under_traffic_comes_out_plain():
    with pytest.raises(InputError):
        async with Traffic([], 16, 10, seed=0).flowing():
            raise InputError("a replica did not start")


def broken(request, harm, records=(RECORD,), recovery_s=5.0, leftovers=()):
    faults = [Aftermath(harm, recovery_s, 0.9, list(leftovers))]
    logged = {"id": records}
    verdicts = judge([request], faults, logged) | check([request], faults, logged)
    return [name for name, verdict in verdicts.items() if not verdict.holds]


def sent(sent_s, ended_s, door=OURS, **fields):
    return Sent("id", door, sent_s, ended_s=ended_s, **fields)


@pytest.mark.parametrize(
    ("request_", "harm", "is_excused"),
    [
        (sent(9, 10.2, pod="a"), POD_KILLED, True),
        (sent(9, 10.2, pod="b"), POD_KILLED, False),
        (sent(9, 10.2), POD_KILLED, False),  # its record names the other pod
        (sent(8, 9, pod="a"), POD_KILLED, False),
        (sent(10.2, 10.3, pod="a"), POD_KILLED, False),  # our Envoy should have retried
        (sent(10.2, 10.3, GATEWAY, pod="a"), POD_KILLED, True),
        (sent(12, 12.1, GATEWAY, pod="a"), POD_KILLED, False),
        (sent(9, 10.2), REPLICA_KILLED, True),
        (sent(9, 10.2, GATEWAY), REPLICA_KILLED, False),
        (sent(15, 16), REPLICA_KILLED, False),
        (sent(11, 12), REPLICA_STALLED, False),
        (sent(9, 10.2), PICKER_KILLED, False),  # a sidecar goes on without it
    ],
)
def test_only_a_request_on_a_killed_process_may_fail(request_, harm, is_excused):
    request_.error = "HTTP 503"
    assert broken(request_, harm) == ([] if is_excused else ["no_other_failure"])


@pytest.mark.parametrize(
    ("request_", "harm", "records", "holds"),
    [
        (sent(1, 2), POD_KILLED, 0, False),
        (sent(1, 2), POD_KILLED, 2, False),
        (sent(1, 2, abort="upload"), POD_KILLED, 0, True),
        (sent(1, 2, abort="upload"), POD_KILLED, 2, False),
        (sent(1, 2, abort="streaming"), POD_KILLED, 0, False),
        (sent(9, 9.5), REPLICA_KILLED, 0, True),
        (sent(6, 7), REPLICA_KILLED, 0, False),
        (sent(11, 12), REPLICA_STALLED, 0, True),
        (sent(18, 19), REPLICA_STALLED, 0, False),
        (sent(11, 16, GATEWAY), REPLICA_STALLED, 0, False),
    ],
)
def test_a_record_may_be_missing_only_with_a_cause_and_never_doubled(
    request_, harm, records, holds
):
    assert broken(request_, harm, [RECORD] * records) == ([] if holds else ["one_record_each"])


def test_a_client_left_waiting_by_a_killed_pod_is_a_failure():
    assert broken(sent(9, 69, pod="a", error="TimeoutError"), POD_KILLED) == ["no_other_failure"]


@pytest.mark.parametrize(
    ("request_", "harm", "is_excused"),
    [
        (sent(11, 11.1, pod="a", error=STREAM_ERROR), STREAMS_ERRED, True),
        (sent(12.5, 12.6, pod="a", error=STREAM_ERROR), STREAMS_ERRED, False),
        (sent(11, 11.1, pod="b", error=STREAM_ERROR), STREAMS_ERRED, False),
        (sent(11, 11.1, pod="a", error="HTTP 503"), STREAMS_ERRED, False),
        (sent(11, 11.1, GATEWAY, pod="a", error="HTTP 503"), POD_FULL, True),
        (sent(11, 11.1, GATEWAY, pod="b", error="HTTP 503"), POD_FULL, False),
        (sent(11, 11.1, pod="a", error="HTTP 503"), POD_FULL, False),
        (sent(11, 11.1, pod="a", error="HTTP 500", is_bad=True), BAD_CLIENT, True),
        (sent(11, 11.1, pod="a", error=STREAM_ERROR, is_bad=True), BAD_CLIENT, True),
        (sent(11, 11.1, error="HTTP 500", is_bad=True), BAD_CLIENT, False),  # not from a pod
        (sent(11, 11.1, pod="a", error="HTTP 500"), BAD_CLIENT, False),
        (sent(11, 11.1, pod="a", error="HTTP 503"), THROTTLED, False),
    ],
)
def test_a_pods_error_is_excused_only_if_no_router_could_prevent_it(request_, harm, is_excused):
    records = [Record("b", has_error=True)]
    assert broken(request_, harm, records) == ([] if is_excused else ["no_other_failure"])


def test_an_error_in_a_stream_must_be_logged():
    request = sent(11, 11.1, pod="a", error=STREAM_ERROR)
    assert broken(request, STREAMS_ERRED) == ["one_record_each"]


def test_a_full_pod_may_turn_away_only_a_tenth_of_the_gateways_requests():
    requests = [sent(11, 12, GATEWAY, pod="a", error="HTTP 503") for _ in range(25)]
    requests += [sent(11, 12, GATEWAY, pod="b") for _ in range(75)]
    verdicts = judge(requests, [Aftermath(POD_FULL, 5.0, 0.9, [])], {"id": [RECORD]})
    assert verdicts["no_other_failure"].breaches == 15


def test_each_check_can_fail():
    ejected = Harm("bad-client", 10, 15, wrong_ejections={"picker_pod_sick is 1"})
    assert broken(sent(1, 2), ejected) == ["no_healthy_pod_ejected"]
    assert broken(sent(11, 14, first_byte_s=12), THROTTLED, records=()) == []
    assert broken(sent(11, 14, first_byte_s=13.5), THROTTLED) == ["no_wait_for_slow_picker"]
    cut = [Record("b", completed=False)]
    assert broken(sent(11, 12), THROTTLED, cut) == ["none_logged_as_cut"]
    assert broken(sent(11, 12, abort="streaming"), THROTTLED, cut) == []


def test_the_other_verdicts_can_fail():
    assert broken(sent(1, 2, altered=True), POD_KILLED) == ["no_body_altered"]
    assert broken(sent(1, 2), POD_KILLED, leftovers=["one"]) == ["counts_at_zero"]
    assert broken(sent(1, 2), POD_KILLED, recovery_s=None) == ["hit_rate_recovers"]
