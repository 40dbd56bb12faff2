"""A large pool is priced in arrays, and must get the picks that pricing each pod would give."""

from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from picker.core.facts import MetricsScraped, PodAdded, PodMetrics, PodPlaced, PodRemoved
from picker.core.scoring import scorer as _pricing
from picker.core.scoring.decision import Request
from tests.support.routing import router_with, store, tokens


def some_prompt(rng):
    return tokens(rng.choice([0, 320, 3200]), rng.randrange(4)) + tokens(
        rng.randrange(1, 4000), rng.random()
    )


def disturb(router, flights, rng, now_s):
    pod = rng.choice(sorted(router.pods))
    match rng.randrange(6):
        case 0:
            store(router, pod, some_prompt(rng))
        case 1:
            load = {"running": rng.randrange(9), "waiting": rng.randrange(3)}
            metrics = PodMetrics(**load, cache_tokens=rng.choice([50_000, 400_000]))
            router.observe(MetricsScraped(pod, metrics), now_s)
        case 2 if flights:
            router.first_token(rng.choice(flights), now_s)
        case 3 if flights:
            flight = flights.pop(rng.randrange(len(flights)))
            router.finish(flight, served=True, cached_tokens=rng.choice([None, 0]))
        case 4:
            router.observe(PodRemoved(pod), now_s)
            router.observe(PodAdded(pod), now_s)


@settings(max_examples=12, phases=[Phase.generate])
@given(st.integers(), st.booleans())
def test_the_screen_finds_the_cheapest_pod_and_the_best_hit(seed, with_prefillers):
    rng, flights, now_s = Random(seed), [], 0.0
    router = router_with(*(f"pod-{number}" for number in range(24)))
    for number in range(4 * with_prefillers):
        router.observe(PodPlaced(f"pod-{number}", "prefill", None), now_s)
    for _ in range(80):
        now_s += rng.expovariate(30)
        disturb(router, flights, rng, now_s)
        request = Request(router.prompt(some_prompt(rng)), streamed=rng.random() < 0.7)
        router.preview(request, now_s)  # The first look can teach it the pods' speed.
        screened = router.preview(request, now_s)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_pricing, "MAX_PRICED_ONE_BY_ONE", 1000)
            flights.append(router.route(request, now_s))
        whole = flights[-1].decision

        assert len(screened.candidates) < len(whole.candidates)
        assert screened.chosen.cost_s == pytest.approx(whole.chosen.cost_s)
        assert screened.best_cached_tokens == whole.best_cached_tokens
