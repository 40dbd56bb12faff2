"""Short ways to drive the router."""

from hashlib import shake_128
from random import Random

from picker.core.facts import PodAdded, TokensStored
from picker.core.router import Router
from picker.core.scoring.selector import Request


def router_with(*pods, **options):
    router = Router(Random(0), **options)
    for pod in pods:
        router.observe(PodAdded(pod), 0)
    return router


def tokens(count, seed=0):
    """A shorter run from the same seed is a prefix of a longer one."""
    return shake_128(str(seed).encode()).digest(4 * count)


def store(router, pod, content, *, block_size=16, hashes=None, **identity):
    step = 4 * block_size
    blocks = len(content) // step
    hashes = hashes or [hash(content[: (n + 1) * step]) for n in range(blocks)]
    event = TokensStored(pod, hashes, None, content[: blocks * step], block_size, **identity)
    router.observe(event, 0)
    return hashes


def serve(router, content, **identity):
    reservation = router.route(Request(router.prompt(content, **identity)), 0)
    router.finish(reservation, served=True)
    return reservation.decision


def expected_hit(router, pod, content, **identity):
    reservation = router.route(Request(router.prompt(content, **identity), allowed=[pod]), 0)
    router.finish(reservation, served=False)
    return reservation.decision.chosen.inputs.cached_tokens
