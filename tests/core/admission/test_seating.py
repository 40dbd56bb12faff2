"""Conversations are admitted while the caches have room for them all."""

from hypothesis import given
from hypothesis import strategies as st

from picker.core.admission.queue import Limits
from picker.core.admission.working_set import Chunks, Pauses, Seat, WorkingSet
from picker.core.facts import BlocksOffloaded, PodAdded, PodRemoved
from tests.support.admission import Queued
from tests.support.routing import store, tokens


def pool(*pods, **limits):
    return Queued(*pods, **{"cache_wait_s": 300} | limits)


def nearly_full(**limits):
    """One pod with 85% of its cache in three running conversations."""
    queued = pool(**limits)
    turns = [queued.ask(tokens(size, size)) for size in (10_000, 30_000, 45_000)]
    assert queued.sent == turns
    return queued, turns


def test_a_cold_conversation_waits_until_one_has_ended():
    queued, (_, middling, _) = nearly_full()
    cold = queued.ask(tokens(20_000, "cold"))
    queued.wait(60)

    queued.answer(middling)
    queued.wait(14)
    assert cold not in queued.sent  # The other may only be thinking.

    queued.wait(3)
    assert cold in queued.sent
    assert 75 <= cold.cache_wait_s <= 77


def test_a_warm_turn_passes_those_that_wait():
    queued, (_, middling, _) = nearly_full()
    cold = queued.ask(tokens(20_000, "cold"))
    queued.answer(middling)
    queued.wait(5)

    turn = queued.ask(tokens(32_000, 30_000))

    assert (turn in queued.sent, cold in queued.sent, turn.cache_wait_s) == (True, False, 0)


def test_at_the_longest_wait_it_is_sent_and_the_shortest_conversation_gives_way():
    queued, (short, _, long) = nearly_full(cache_wait_s=60)
    cold = queued.ask(tokens(18_000, "cold"))
    queued.wait(60.5)
    assert (cold in queued.sent, cold.refusal) == (True, None)

    queued.answer(long)
    queued.answer(short)
    long_turn, short_turn = queued.ask(tokens(46_000, 45_000)), queued.ask(tokens(11_000, 10_000))

    assert (long_turn in queued.sent, short_turn in queued.sent) == (True, False)


def test_a_short_prompt_is_never_held():
    queued = pool()
    queued.ask(tokens(99_000, "huge"))

    assert queued.ask(tokens(1500, "short")) in queued.sent


def test_a_shared_system_prompt_counts_once():
    queued, system = pool(), tokens(40_960, "system")

    turns = [queued.ask(system + tokens(10_000, n)) for n in range(5)]

    assert queued.sent == turns[:4]


def test_a_turn_takes_over_only_its_own_seat_among_those_that_share_most_of_their_prompt():
    queued, system = pool(), tokens(40_960, "system")
    for turn in [queued.ask(system + tokens(12_000, n)) for n in range(4)]:
        queued.answer(turn)
    queued.wait(10)

    own, stranger = queued.ask(system + tokens(13_000, 0)), queued.ask(system + tokens(9000, "new"))

    assert (own in queued.sent, stranger in queued.sent) == (True, False)


def test_an_offload_tier_counts_as_cache():
    queued, _ = nearly_full()
    hashes = store(queued.router, "a", tokens(64_000, "old"), hashes=range(1, 4001))
    queued.router.observe(BlocksOffloaded("a", hashes, "cpu"), 0)

    assert queued.ask(tokens(50_000, "cold")) in queued.sent


def test_a_cold_conversation_goes_to_the_pod_with_room_even_a_new_one():
    queued, _ = nearly_full()
    cold = queued.ask(tokens(20_000, "cold"))
    queued.router.observe(PodAdded("b"), 0)

    queued.wait(1)

    assert cold.reservation.pod.name == "b"


def test_a_request_whose_pods_have_all_left_is_let_go_at_once():
    queued = pool("a", "b")
    queued.ask(tokens(85_000, "a"), allowed=("a",))
    queued.ask(tokens(85_000, "b"), allowed=("b",))
    cold = queued.ask(tokens(20_000, "cold"), allowed=("a",))
    queued.router.observe(PodRemoved("a"), 0)

    queued.wait(1)

    assert (cold in queued.sent, cold.reservation) == (True, None)


def test_lower_priorities_give_way_to_a_higher_one():
    queued, (_, middling, _) = nearly_full()
    usual, urgent = (
        queued.ask(tokens(30_000, "usual")),
        queued.ask(tokens(30_000, "up"), priority=1),
    )
    queued.answer(middling)

    turn = queued.ask(tokens(31_000, 30_000))
    queued.wait(1)

    assert [each in queued.sent for each in (urgent, usual, turn)] == [True, False, False]


def test_tenants_take_turns_at_the_room_that_appears():
    queued = pool()
    running = queued.ask(tokens(89_000, "first"))
    flood = [queued.ask(tokens(40_000, n), tenant="flood") for n in range(4)]
    other = queued.ask(tokens(40_000, "other"), tenant="other")

    queued.leave(running)
    queued.wait(1)

    assert queued.sent == [running, flood[0], other]


def test_a_stored_response_goes_to_its_pod_however_full():
    queued, _ = nearly_full()
    queued.router.response_stored("resp_1", "a")

    assert queued.ask(tokens(20_000, "more"), response_id="resp_1") in queued.sent


def test_past_its_bounds_the_queue_sends_and_refuses_nothing():
    for limits in ({"size": 1}, {"held_bytes": 150}):
        queued, _ = nearly_full(**limits)
        first, second = (queued.ask(tokens(20_000, n), body_bytes=100) for n in "xy")

        assert (first in queued.sent, second in queued.sent, second.refusal) == (False, True, None)


def test_the_budgets_timeout_does_not_refuse_a_request_that_waits_for_cache():
    queued, _ = nearly_full(budget_s=1000, timeout_s=30)
    cold = queued.ask(tokens(20_000, "cold"))

    queued.wait(301)

    assert (cold.refusal, round(cold.cache_wait_s)) == (None, 300)


def test_another_replicas_conversations_take_room_too():
    queued = pool()
    queued.router.adopt("a", queued.router.prompt(tokens(85_000, "theirs")), True, 0)

    assert queued.ask(tokens(20_000, "cold")) not in queued.sent


def test_a_request_does_not_wait_behind_those_for_other_pods():
    queued = pool("a", "b")
    queued.ask(tokens(85_000, "a"), allowed=("a",))
    queued.ask(tokens(20_000, "held"), allowed=("a",))

    assert queued.ask(tokens(20_000, "another model"), allowed=("b",)) in queued.sent


def test_a_prompt_that_no_pod_could_hold_goes_at_once_to_be_refused():
    queued, _ = nearly_full()

    assert queued.ask(tokens(150_000, "too long")) in queued.sent


def test_a_higher_priority_books_another_pod_when_its_own_leaves():
    queued = pool("a", "b")
    queued.ask(tokens(70_000, "a"), allowed=("a",))
    usual = queued.ask(tokens(80_000, "b"), allowed=("b",))
    urgent = queued.ask(tokens(60_000, "urgent"), priority=1)
    queued.router.observe(PodRemoved("a"), 0)
    queued.wait(1)
    queued.answer(usual)

    turn = queued.ask(tokens(81_000, "b"))
    queued.wait(1)

    assert (urgent in queued.sent, turn in queued.sent) == (True, False)


def test_a_shorter_wait_from_a_reload_holds_from_the_next_request_on():
    queued, _ = nearly_full(cache_wait_s=1800)
    queued.ask(tokens(20_000, "first"))
    queued.admission.set_limits(Limits(cache_wait_s=1))
    cold = queued.ask(tokens(20_000, "cold"))

    queued.wait(1.1)

    assert cold in queued.sent


def test_a_look_at_the_queue_does_not_try_each_request_on_each_pod(monkeypatch):
    full = tuple(f"pod-{n}" for n in range(40))
    queued, looks = pool(*full, "another model's"), []
    running = [queued.ask(tokens(85_000, pod), allowed=(pod,)) for pod in full]
    held = [queued.ask(tokens(50_000, n), allowed=full) for n in range(40)]
    queued.leave(running[0])
    size = WorkingSet.tokens
    monkeypatch.setattr(WorkingSet, "tokens", lambda *args: looks.append(1) or size(*args))

    queued.wait(1)

    assert [each for each in held if each in queued.sent] == held[:1]
    assert len(looks) < 5 * (len(full) + len(held))


def test_seats_lapse_sooner_where_conversations_pause_less():
    pauses, chunks = Pauses(), Chunks([7], 1024, 1024)
    for turn in range(0, 3300, 11):
        pauses.answered(7, Seat(chunks, 7, 1024, turn))
        pauses.asked(chunks, turn + (0.5 if turn % 50 else 10))  # A rare long one changes little.

    assert 0.7 < pauses.kept_s < 1.1


def test_nothing_is_held_where_prompts_never_come_back():
    queued = pool()
    for n in range(8):
        queued.answer(queued.ask(tokens(30_000, n)))
        queued.wait(20)

    asked = [queued.ask(tokens(40_000, name)) for name in "xyz"]

    assert queued.sent[-3:] == asked


def test_nothing_is_held_for_a_pod_with_no_prefix_cache():
    queued, _ = nearly_full()
    queued.scrape(prefix_caching=False)

    assert queued.ask(tokens(20_000, "cold")) in queued.sent


@given(st.lists(st.tuples(st.text("ab", max_size=5), st.integers(0, 99), st.booleans())))
def test_a_working_set_is_the_size_of_its_seats_distinct_prefixes(steps):
    seats, taken = WorkingSet(Pauses()), []
    for text, rest, drops in steps:
        keys = [hash(text[: n + 1]) for n in range(len(text))]
        taken.append((seats.take_seat(Chunks(keys, 100, 100 * len(keys) + rest)), rest))
        if drops:
            seats.drop(taken.pop(rest % len(taken))[0])
        distinct = {key for seat, _ in taken for key in seat.chunks.keys}
        assert seats.tokens(0) == 100 * len(distinct) + sum(rest for _, rest in taken)
    for seat, _ in taken:
        seats.answered(seat, 0)
    assert seats.tokens(16) == 0
