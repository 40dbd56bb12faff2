"""Whatever a peer's well-framed messages say, they leave no load behind."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import encode

from picker.core.scoring.selector import Request
from picker.replicas.messages import MAX_TOKENS, Finished, FirstToken, MalformedError, Picked
from picker.replicas.reservations import PeerReservations
from tests.support.routing import router_with, tokens

numbers = st.integers(0, 3)
counts = st.sampled_from([0, 1, 15, 16, 17, 64, 100_000, MAX_TOKENS])
keys = st.lists(st.sampled_from([bytes(8), b"\xff" * 8, b"12345678"]), max_size=6).map(b"".join)
prompts = st.tuples(counts, st.booleans(), st.none() | counts, st.sampled_from([1, 16, 64]), keys)
news = st.one_of(
    st.builds(
        Picked,
        reservation=numbers,
        pod=st.sampled_from(["a", "b", "stranger"]),
        streamed=st.booleans(),
        prompt_tokens=st.none() | counts,
        cached_tokens=counts,
        keys=prompts.map(encode) | st.binary(max_size=4),
        adapter=st.none() | st.just("sql"),
        split=st.booleans(),
    ),
    st.builds(FirstToken, numbers),
    st.builds(Finished, numbers, st.booleans(), st.none() | counts),
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(news, max_size=12))
def test_any_news_is_taken_or_malformed_and_routing_goes_on(messages):
    router = router_with("a", "b")
    reservations = PeerReservations(router)
    handlers = {
        Picked: reservations.picked,
        FirstToken: reservations.first_token,
        Finished: reservations.finished,
    }

    for message in messages:
        with contextlib.suppress(MalformedError):
            handlers[type(message)](message)
        assert sum(pod.in_flight for pod in router.pods.values()) == len(reservations)
    for number in range(4):
        reservations.finished(Finished(number, False, None))

    assert [pod.in_flight for pod in router.pods.values()] == [0, 0]
    assert router.route(Request(router.prompt(tokens(100))), 0) is not None
