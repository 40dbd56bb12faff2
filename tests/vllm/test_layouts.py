"""Four of vLLM's real schedulers, with evictions, for each cache layout."""

from itertools import islice

import pytest

from picker.engines.vllm.metrics import MetricsPage
from tests.support.layout_trial import Pool, SimulatedPod, conversations, run
from tests.support.real_parts.real_scheduler import LAYOUTS, RealPod, scheduler_host

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

CACHE_TOKENS = 24_576
MAX_MODEL_LEN = 8192
# The first takes a hit on each pod to learn. For the second, the rule is not quite the engine's.
ESTIMATED = ("dense+ngram", "window-full+eagle")
CASES = [(layout, 20) for layout in LAYOUTS] + [("deepseek-v4", 260), ("mamba-unit", 260)]


@pytest.fixture(scope="module")
def host():
    with scheduler_host() as process:
        yield process


def four_pods(host, layout):
    # DeepSeek V4 keeps several times what it states, and must evict here too.
    tokens = CACHE_TOKENS // (2 if layout == "deepseek-v4" else 1)
    return {name: RealPod(host, name, layout, tokens, MAX_MODEL_LEN) for name in "abcd"}


@pytest.mark.parametrize(("layout", "answer_tokens"), CASES)
def test_predictions_are_exact_and_events_cost_no_hits(host, layout, answer_tokens):
    chats = 56 if answer_tokens == 20 else 12  # Each token of an answer is a step.
    traffic = list(conversations(0, count=chats, answer_tokens=answer_tokens))

    heard = run(four_pods(host, layout), traffic)
    deaf = run(four_pods(host, layout), traffic, events=False)

    hits = f"{heard.hit_rate:.1%} hits with events and {deaf.hit_rate:.1%} without"
    print(f"\n{layout}, answers of {answer_tokens}: {heard.exact:.1%} exact, {hits}")
    assert answer_tokens > 20 or all(pod.cache.evictions for pod in heard.router.pods.values())
    assert heard.exact >= (0.98 if layout in ESTIMATED else 0.99)
    assert heard.hit_rate >= deaf.hit_rate - 0.01
    assert not heard.distrusted


@pytest.mark.parametrize("layout", LAYOUTS)
def test_true_events_stay_trusted_when_requests_run_together(host, layout):
    pods, traffic = four_pods(host, layout), conversations(1, count=36)
    pool = Pool({name: pod.metrics for name, pod in pods.items()})
    router = pool.router
    for now_s, wave in enumerate(iter(lambda: list(islice(traffic, 12)), [])):
        sent = {router.route(pool.request(each[0]), now_s): each for each in wave}
        for name, pod in pods.items():
            own = [each for each in sent if each.pod.name == name]
            hits, payloads = pod.serve_together([sent[each] for each in own])
            pool.hear(name, payloads, now_s)
            for reservation, cached in zip(own, hits, strict=True):
                router.finish(reservation, served=True, cached_tokens=cached)

        assert not any(pod.distrusts_events for pod in router.pods.values())


def test_the_simulated_pod_hits_and_evicts_as_the_real_one_does(host):
    real = RealPod(host, "a", "dense", CACHE_TOKENS, MAX_MODEL_LEN)
    simulated = SimulatedPod(cache_tokens=MetricsPage(real.metrics).total.cache_tokens)
    traffic = list(conversations(0, at_once=12))

    assert [simulated.serve(*each)[0] for each in traffic] == [
        real.serve(*each)[0] for each in traffic
    ]
