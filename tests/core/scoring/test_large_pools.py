"""A large pool is scored in arrays, and must get the picks that scoring each pod would give."""

from random import Random

import pytest

from picker.core.facts import (
    AdaptersLoaded,
    BlocksOffloaded,
    BlocksRemoved,
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodMetrics,
    PodPlaced,
    PodRemoved,
    ServedModel,
    WindowStored,
)
from picker.core.scoring import scorer
from picker.core.scoring.selector import Request
from tests.support.routing import router_with, store, tokens

PODS = [f"pod-{number}" for number in range(24)]
MODELS = (ServedModel("base"), ServedModel("x", parent="base"), ServedModel("y", parent="base"))


def test_a_large_pool_finds_the_one_pod_that_still_has_the_window():
    router, prompt = router_with(*PODS), tokens(8000)
    for pod in PODS:
        hashes = store(router, pod, prompt)
        router.observe(WindowStored(pod, hashes if pod == "pod-13" else hashes[:1], 16, 128), 0)

    decision = router.preview(Request(router.prompt(prompt + tokens(50, 1))), 0)

    assert (decision.chosen.pod, decision.chosen.held_tokens) == ("pod-13", 8000)


def some_prompt(rng):
    shared = tokens(rng.choice([0, 320, 3200, 3200]), rng.randrange(2))
    return shared + tokens(rng.randrange(1, 2000), rng.random())


def disturb(router, reservations, rng, now_s):
    pod = rng.choice(PODS)
    match rng.randrange(9):
        case 0 | 1 | 2:
            hashes = store(router, pod, some_prompt(rng), adapter=rng.choice([None, None, "x"]))
            head = rng.randint(0, len(hashes))
            if rng.random() < 0.5:
                router.observe(WindowStored(pod, hashes[: head // 4], 16, 128), now_s)
            elif rng.random() < 0.6:
                router.observe(BlocksOffloaded(pod, hashes, rng.choice(["cpu", "storage"])), now_s)
                router.observe(BlocksRemoved(pod, hashes[head // 4 :]), now_s)
        case 3:
            load = {"running": rng.randrange(9), "waiting": rng.randrange(3)}
            metrics = PodMetrics(**load, cache_tokens=rng.choice([50_000, 400_000]))
            router.observe(MetricsScraped(pod, metrics), now_s)
        case 4 if reservations:
            router.first_token(rng.choice(reservations), now_s)
        case 5 if reservations:
            ended = reservations.pop(rng.randrange(len(reservations)))
            router.finish(ended, served=True, cached_tokens=rng.choice([None, 0]))
        case 6:
            router.observe(AdaptersLoaded(pod, frozenset(rng.choice(["", "x", "y"])), 1), now_s)
        case 7:  # Two misses in a row lose the pod its trust.
            prompt = some_prompt(rng)
            store(router, pod, prompt)
            placed = [router.place(Request(router.prompt(prompt)), pod, now_s) for _ in range(2)]
            for each in placed:
                router.finish(each, served=True, cached_tokens=0)
        case 8 if rng.random() < 0.3:
            for fact in (PodRemoved(pod), PodAdded(pod), ModelsListed(pod, MODELS)):
                router.observe(fact, now_s)


@pytest.mark.parametrize("seed", range(12))
def test_large_and_small_pools_pick_the_same_pod_from_the_same_state(seed, monkeypatch):
    rng, reservations, now_s = Random(seed), [], 0.0
    router = router_with(*PODS, overload_threshold=(2, 256, 256)[seed % 3])
    for number, pod in enumerate(PODS):
        router.observe(ModelsListed(pod, MODELS), now_s)
        if seed % 2 and number < 4:
            router.observe(PodPlaced(pod, "prefill"), now_s)
    for _ in range(60):
        now_s += rng.expovariate(30)
        for _ in range(3):
            disturb(router, reservations, rng, now_s)
        model, budget_s = rng.choice(["base", "base", "x", "y"]), rng.choice([None, 0.05])
        prompt = router.prompt(some_prompt(rng), model=model)
        request = Request(prompt, rng.random() < 0.7, model=model, budget_s=budget_s)
        router.preview(
            request, now_s
        )  # Ends the unseen prefills that are due, which teaches speed.
        large = router.preview(request, now_s)
        with monkeypatch.context() as patch:
            patch.setattr(scorer, "MAX_SCORED_ONE_BY_ONE", len(PODS))
            reservations.append(router.route(request, now_s))
        small = reservations[-1].decision

        assert len(large.candidates) < len(small.candidates)
        for part in ("chosen", "prefill", "reason", "spill", "diverted", "best_cached_tokens"):
            assert getattr(large, part) == getattr(small, part)
