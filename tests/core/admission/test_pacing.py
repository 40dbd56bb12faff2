"""A prefill waits while the streams on its pod cannot bear it, and never past its own target."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.admission.pacing import Targets
from picker.core.admission.queue import Limits
from picker.core.facts import PodAdded, PodRemoved
from tests.support.admission import Queued
from tests.support.routing import tokens

TARGETS = Targets(ttft_s=6.0, tpot_s=0.06)
STEP_S = 0.02  # The pod's time for a token, when no prefill stalls it.


def timed(**limits):
    """One pod whose decode speed has been learned. A prefill takes it about 0.1 ms a token."""
    queued = Queued(targets=TARGETS, **limits)
    for second in range(0, 40, 10):
        queued.scrape(output_tokens_total=round(second / STEP_S))
        stream = queued.ask(tokens(1, second))
        queued.wait(10)
        queued.answer(stream)
    return queued


def strained(**limits):
    """The same pod after many streams have missed the target, with one that has just started."""
    queued = timed(**limits)
    streams = [queued.ask(tokens(1, n)) for n in range(100)]
    queued.wait(0.1)
    stall = queued.router.adopt(
        "a", queued.router.prompt(tokens(10_000, "stall")), True, queued.now_s
    )
    queued.wait(1.1)
    for stream in streams:
        queued.answer(stream)
    queued.router.finish(stall, served=False)
    assert queued.ask(tokens(1, "young")) in queued.sent
    return queued


def test_nothing_is_held_while_streams_meet_their_target():
    queued = timed()
    queued.ask(tokens(1, "young"))

    assert queued.ask(tokens(30_000, "long")) in queued.sent


def test_a_prefill_waits_until_the_stream_is_far_enough_ahead():
    queued = strained()

    long, short = queued.ask(tokens(20_000, "long")), queued.ask(tokens(1000, "short"))
    assert (long in queued.sent, short in queued.sent) == (False, True)

    queued.wait(2)
    # It stalls for 2.3 s. A stream has 0.5 s in hand, and gains 37 ms with each 20 ms step.
    assert long.paced_s == pytest.approx(1.1, abs=0.15)


def test_it_goes_in_time_for_its_first_token_whatever_the_streams_need():
    queued = strained()
    long = queued.ask(tokens(35_000, "long"))  # 4.4 s of prefill

    queued.wait(2)

    assert long.paced_s + 4.43 == pytest.approx(0.9 * TARGETS.ttft_s, abs=0.07)


def test_a_held_request_weighs_on_its_pod_but_peers_hear_of_it_only_when_it_goes():
    queued, heard = strained(), []
    queued.router.listener = type("Listener", (), {"started": staticmethod(heard.append)})
    long = queued.ask(tokens(20_000, "long"))
    row, _ = queued.router.pods["a"].load.read(queued.now_s)
    assert (row.queued_tokens > 20_000, heard) == (True, [])

    queued.wait(2)

    assert heard == [long.reservation]


def test_a_request_never_passes_one_that_computes_its_prefix():
    queued, document = strained(), tokens(20_000, "document")
    first, second = (queued.ask(document + tokens(100, n)) for n in "xy")
    assert second not in queued.sent

    queued.wait(2)

    assert queued.sent[-2:] == [first, second]


def test_a_lower_priority_does_not_use_up_the_lead_that_a_higher_one_waits_for():
    queued = strained()
    queued.ask(tokens(20_000, "urgent"), priority=1)

    assert queued.ask(tokens(1000, "batch")) not in queued.sent


def test_turning_it_off_sends_new_requests_at_once_and_strands_none():
    queued = strained()
    held = queued.ask(tokens(20_000, "held"))
    queued.admission.set_limits(Limits())

    assert queued.ask(tokens(20_000, "new")) in queued.sent
    queued.wait(3 * TARGETS.ttft_s)
    assert held in queued.sent


def test_a_tight_target_for_the_first_token_is_not_missed_between_two_looks():
    queued = strained()
    queued.admission.set_limits(Limits(targets=Targets(ttft_s=0.2, tpot_s=0.06)))
    for number in range(4):  # These use up the stream's lead.
        queued.router.adopt("a", queued.router.prompt(tokens(1500, number)), True, queued.now_s)
    queued.wait(0.62)

    held = queued.ask(tokens(500, "held"))

    assert held not in queued.sent
    assert queued.admission.wake_s - queued.now_s < 0.1 * 0.2


def test_a_request_is_not_held_for_a_pod_that_has_left():
    queued = strained()
    held = queued.ask(tokens(20_000, "held"))
    queued.router.observe(PodRemoved("a"), queued.now_s)

    queued.wait(0.1)

    assert held in queued.sent


def test_a_prefill_that_was_refused_or_cancelled_delays_no_other():
    queued = strained()
    refused = queued.router.adopt("a", queued.router.prompt(tokens(15_000)), True, queued.now_s)
    queued.router.finish(refused, served=False, now_s=queued.now_s)

    assert queued.ask(tokens(1000, "short")) in queued.sent


def test_past_the_bound_on_held_bodies_a_request_is_sent():
    queued = strained(held_bytes=150)

    first, second = (queued.ask(tokens(20_000, n), body_bytes=100) for n in "xy")

    assert (first in queued.sent, second in queued.sent) == (False, True)


def test_held_requests_count_towards_the_overload_threshold():
    queued, document = strained(), tokens(20_000, "document")
    queued.ask(document)
    queued.router.selector.overload_threshold = 2
    queued.router.observe(PodAdded("b"), queued.now_s)
    busy = queued.router.prompt(tokens(50_000, "busy"))
    queued.router.adopt("b", busy, True, queued.now_s)

    assert queued.ask(document).reservation.pod.name == "b"


_ASK = st.tuples(st.integers(0, 3), st.integers(1, 60_000), st.integers(-1, 1))


@given(st.lists(st.one_of(_ASK, st.floats(0, 5), st.integers(0, 20)), max_size=25))
def test_under_both_levers_every_request_goes_once_in_time_and_leaves_nothing(steps):
    queued, open_ = strained(cache_wait_s=20), []
    for step in steps:
        if isinstance(step, tuple):
            open_.append(queued.ask(tokens(step[1], step[0]), priority=step[2]))
        elif isinstance(step, float):
            queued.wait(step)
        elif open_:
            ticket = open_.pop(step % len(open_))
            (queued.answer if ticket in queued.sent else queued.leave)(ticket)

    queued.wait(21 + 3 * TARGETS.ttft_s)

    for ticket in open_:
        assert (queued.sent.count(ticket), ticket.refusal) == (1, None)
        queued.answer(ticket)
    row, _ = queued.router.pods["a"].load.read(queued.now_s)
    assert (len(queued.admission), row.in_flight, row.context_tokens) == (0, 1, 1)
