"""When a request is split, and which pod answers for what."""

import pytest

from picker.core.facts import PodPlaced
from picker.core.scoring.selector import Request
from tests.support.routing import router_with, store, tokens


def pool(split, **ranks):
    """A name that starts with `p` is a prefill pod's."""
    router = router_with(*ranks, split=split)
    for name, rank in ranks.items():
        router.observe(PodPlaced(name, "prefill" if name[0] == "p" else "decode", rank), 0)
    return router


def route(router, content, **options):
    return router.route(Request(router.prompt(content), True, **options), 0)


def test_a_long_prompt_is_split_once_the_decode_pod_has_work_and_a_short_one_is_not():
    router = pool("auto", p=None, d=None)
    busy = router.place(Request(router.prompt(tokens(8000, "busy")), True), "d", 0)
    long = route(router, tokens(20_000))
    router.first_token(busy, 1)

    assert long.prefill.pod.name == "p"
    assert route(router, tokens(50, "short")).prefill is None


@pytest.mark.parametrize(
    ("prefillers", "decode_rank", "expected"),
    [
        ({"p0": 0, "p1": 1}, 1, "p1"),
        ({"p0": 0, "p1": 1}, 2, None),
        ({"p0": None}, 0, "p0"),
        ({"p0": None}, 1, None),
        ({"p0": 0, "p1": 1}, None, "p0"),
    ],
)
def test_the_prefill_pod_has_the_rank_that_the_header_names(prefillers, decode_rank, expected):
    router = pool("always", d=decode_rank, **prefillers)
    store(router, "p0", tokens(4000))

    reservation = route(router, tokens(4000))

    assert (reservation.prefill and reservation.prefill.pod.name) == expected
    assert reservation.split == bool(expected)


def test_a_wrong_prediction_costs_the_prefill_pod_trust_and_not_the_decode_pod():
    router = pool("always", p=None, d=None)
    for name in router.pods:
        store(router, name, tokens(4000))
    reservation = route(router, tokens(4100))
    router.first_token(reservation, 1)
    assert (router.pods["p"].in_flight, router.pods["d"].in_flight) == (0, 1)

    router.finish(reservation, served=True, cached_tokens=0)

    assert router.pods["p"].trust < router.pods["d"].trust == 1
