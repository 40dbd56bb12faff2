"""The simulated pod gives the hits that vLLM's real scheduler gave."""

from itertools import takewhile

from picker.engines.vllm.metrics import MetricsPage
from tests.support.layout_recordings import recording
from tests.support.layout_trial import SimulatedPod


def hits(steps, **settings):
    pod = SimulatedPod(**settings)
    return [pod.serve(step.prompt, step.output)[0] for step in steps]


def test_a_dense_pod_hits_and_evicts_alike():
    metrics, steps = recording("dense")
    cache_tokens = MetricsPage(metrics).total.cache_tokens

    assert hits(steps, cache_tokens=cache_tokens) == [step.cached_tokens for step in steps]


def test_a_pod_with_a_sliding_window_hits_alike_until_it_evicts():
    """vLLM's groups share one pool of blocks, and the simulated ones have a pool each."""

    def evicts_nothing(step):
        return all(event["type"] == "BlockStored" for batch in step.batches for event in batch)

    steps = list(takewhile(evicts_nothing, recording("window-full")[1]))

    assert len(steps) >= 10
    assert hits(steps, sliding_window=128) == [step.cached_tokens for step in steps]
