"""A simulated engine with the metrics that vLLM would show for it."""

from picker.analysis.sim.engine import Engine, Job
from picker.core import PodMetrics


class MeteredPod:
    def __init__(self, engine: Engine[int]) -> None:
        self.engine = engine
        self._prefill_s = 0.0
        self._prefill_tokens = 0
        self._requests = 0

    def count(self, job: Job[int]) -> None:
        """Adds a finished request to the pod's counters, as vLLM does when it ends."""
        assert job.first_token_s is not None
        assert job.admitted_s is not None
        self._prefill_s += job.first_token_s - job.admitted_s
        self._prefill_tokens += job.prompt_tokens - job.cached_tokens
        self._requests += 1

    def metrics(self) -> PodMetrics:
        engine = self.engine
        return PodMetrics(
            running=engine.running,
            waiting=engine.waiting,
            kv_usage=engine.kv_usage,
            block_size=engine.block_size,
            cache_tokens=engine.pool.capacity * engine.block_size,
            output_tokens_total=engine.decoded_tokens + self._requests,
            prefill_s_total=self._prefill_s,
            prefill_requests_total=self._requests,
            prefill_tokens_total=self._prefill_tokens,
            preemptions_total=engine.preemptions,
        )
