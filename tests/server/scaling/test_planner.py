"""The planner in front of simulated pods, judged by whether its answer holds the targets."""

from dataclasses import replace
from itertools import count
from random import Random

import pytest

from loadgen.bench.scaling.day import Day, hindsight, seconds
from loadgen.bench.scaling.pool import Pool
from picker.analysis.calculators import PROFILES
from picker.analysis.sim import Setup, Target
from picker.analysis.traces import block_keys, generate
from picker.core import PodMetrics
from picker.server.scaling import KEY_TOKENS, TICK_S, Planner, Targets
from picker.server.scaling.reuse import ReuseDistances
from tests.support.scrapes import scrape

USUAL = Setup().profile


def traffic(workload, rate_rps, duration_s):
    return generate(workload, rate_rps=rate_rps, duration_s=duration_s, ramps=False).requests


def watched(requests, pods, profile=USUAL, shares=(1,)):
    """A planner for each share of the requests, as of the last arrival."""
    planners, random = [Planner() for _ in shares], Random(0)

    def tell(request, served):
        keys = block_keys(request, KEY_TOKENS)[: served.prompt_tokens // KEY_TOKENS]
        for planner, share in zip(planners, shares, strict=True):
            if random.random() < share:
                planner.served(
                    keys, served.prompt_tokens, served.cached_tokens, served.output_tokens
                )

    pool = Pool(Setup(profile=profile), tell)
    for _ in range(pods):
        pool.add_pod(0)
    for now_s in seconds(pool, requests):
        if now_s > requests[-1].arrival_s:
            break
        pages = {str(pod): page for pod, page in pool.scrape(now_s).items()}
        for planner in planners:
            for pod, page in pages.items():
                planner.scraped(pod, page, now_s)
            if now_s % TICK_S == 0:
                planner.tick(pages)
    return planners


def desired(*arguments, targets=Targets(), **options):  # noqa: B008
    (planner,) = watched(*arguments, **options)
    return planner.desired_pods(targets)


@pytest.mark.parametrize(("profile", "rate_rps"), [("70b-4xh100", 5), ("8b-1xh100", 12)])
def test_it_learns_unknown_pods_and_asks_for_about_what_hindsight_needs(profile, rate_rps):
    requests = traffic("unshared", rate_rps, 180)
    day = Day(requests, range(1, 3), Setup(profile=PROFILES[profile]), Target(2.0))
    asked = desired(requests, 8, PROFILES[profile])

    assert 0 <= asked - hindsight(day, day.minutes, asked) <= 1


def test_a_replica_with_a_small_share_of_the_requests_or_none_answers_for_all():
    planners = watched(traffic("unshared", 9, 120), 8, shares=(1, 0.1, 0))
    (answer,) = {planner.desired_pods(Targets()) for planner in planners}

    assert 4 <= answer <= 6


def test_stricter_targets_ask_for_more():
    (planner,) = watched(traffic("unshared", 9, 120), 8)
    loose = planner.desired_pods(Targets(ttft_s=10, tpot_s=0.5))

    assert planner.desired_pods(Targets(tpot_s=0.03)) > planner.desired_pods(Targets()) > loose
    assert planner.desired_pods(Targets(ttft_s=0.5, tpot_s=0.5)) > loose
    assert planner.desired_pods(Targets(tpot_s=0.01)) is None  # A step alone takes 16 ms.


@pytest.mark.parametrize(
    ("profile", "rate_rps", "needed"),
    [
        (USUAL, 12, 6),
        (replace(USUAL, max_sequences=4), 3, 4),
        (replace(USUAL, cache_tokens=16_000), 3, 4),
    ],
    ids=["out of compute", "out of sequences", "out of cache"],
)
def test_it_rises_on_a_pool_that_was_overloaded_from_the_start(profile, rate_rps, needed):
    assert needed <= desired(traffic("unshared", rate_rps, 60), 2, profile) <= 2 * needed


def test_a_sudden_overload_is_not_overstated_before_its_requests_have_ended():
    calm = generate("unshared", rate_rps=1.5, duration_s=55, ramps=False, seed=1).requests
    surge = [each for each in traffic("unshared", 8, 91) if each.arrival_s > 55]

    assert 4 <= desired(calm + surge, 2) <= 7


def test_it_follows_a_step_within_a_minute_either_way():
    def stepping(first_rps, then_rps):
        later = [r for r in traffic("unshared", then_rps, 240) if r.arrival_s > 180]
        earlier = generate("unshared", rate_rps=first_rps, duration_s=180, ramps=False, seed=1)
        return desired(earlier.requests + later, 8)

    assert stepping(2, 12) >= 6
    assert stepping(12, 2) <= 3


def test_it_keeps_the_pods_whose_caches_the_traffic_needs():
    # Both have under one pod's work. One shares a single prompt, the other 1.4 million tokens.
    assert desired(traffic("hot-prefix", 5, 120), 5) == 1
    assert desired(traffic("long-prefix", 5, 700), 5) == 3


def idle_planner(ticks, **fields):
    planner = Planner()
    for tick in range(ticks):
        planner.scraped("a", PodMetrics(**fields), tick * TICK_S)
        planner.tick(["a"])
    return planner


def test_an_idle_pool_needs_one_pod_once_it_has_been_watched_for_a_minute():
    idle = {"running": 0, "prompt_tokens_total": 0, "output_tokens_total": 0}
    assert idle_planner(6, **idle).desired_pods(Targets()) is None
    assert idle_planner(14, **idle).desired_pods(Targets()) == 1


@pytest.mark.parametrize(
    "fields",
    [{}, {"running": 50}, {"running": 50, "prompt_tokens_total": 7, "output_tokens_total": 7}],
    ids=["no metrics", "no counters", "hung"],
)
def test_pods_that_show_no_work_give_no_answer(fields):
    assert idle_planner(20, **fields).desired_pods(Targets()) is None


def test_the_answer_goes_when_the_pods_stop_answering():
    (planner,) = watched(traffic("unshared", 3, 40), 2)
    assert planner.desired_pods(Targets())
    for _ in range(8):
        planner.tick(["0", "1"])
    assert planner.desired_pods(Targets()) is None


def test_requests_that_the_picker_turns_away_are_demand_too():
    calm, shedding = watched(traffic("unshared", 5, 62), 4, shares=(1, 1))
    for _ in range(150):
        shedding.shed()
    for planner in (calm, shedding):
        planner.tick(["0", "1", "2", "3"])

    assert shedding.desired_pods(Targets()) >= 1.5 * calm.desired_pods(Targets())


@pytest.mark.parametrize(
    ("late_every", "held_s", "queued", "least", "most"),
    [
        (1, 0.5, 2, 1, 3),
        (50, 20, 0, 1, 3),
        (3, 5, 0, 5, 8),
        (1, 0, 30, 5, 8),
    ],
    ids=["paced within the target", "a rare long hold", "many late", "held, and none has ended"],
)
def test_calm_pods_are_too_few_while_the_picker_holds_requests_past_the_target(
    late_every, held_s, queued, least, most
):
    planner, pods = Planner(), "abcd"
    for tick in range(15):
        for number, pod in enumerate(pods):
            planner.scraped(pod, scrape(tick * TICK_S, 1 + number), tick * TICK_S)
        for number in range(10 * tick, 10 * tick + 10):
            planner.served([], 100, 0, 200, 0 if number % late_every else held_s)
        planner.tick(pods, queued)

    assert least <= planner.desired_pods(Targets()) <= most


@pytest.mark.parametrize("pool_tokens", [1e6, 1e7], ids=["every key", "sampled keys"])
def test_reuse_distances_give_the_hits_of_an_lru_cache_in_bounded_memory(pool_tokens):
    reuse, random, fresh = ReuseDistances(), Random(0), count(1 << 40)
    reuse.tick(0, pool_tokens)
    prompts = [[random.getrandbits(60) for _ in range(16)] for _ in range(500)]
    for _ in range(8000):
        reuse.add(random.choice(prompts), 16 * KEY_TOKENS, 0)
    all_tokens = 500 * 16 * KEY_TOKENS
    for share in (0.25, 0.5):
        assert reuse.hit_share(share * all_tokens) == pytest.approx(share, abs=0.06)

    for _ in range(300):
        reuse.add([next(fresh) for _ in range(1000)], 1000 * KEY_TOKENS, 0)
    assert len(reuse._last_use) <= 32_768
