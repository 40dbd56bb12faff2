"""The /metrics page, under vLLM's names.

Formatted by hand: a router scrapes every pod many times a second, and prometheus-client would then
cost more than the rest of the pod.
"""

import time
from bisect import bisect_left
from itertools import accumulate

from loadgen.pod.engine.generation import Generation
from loadgen.pod.settings import PodSettings

_SECONDS = (0.01, 0.04, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 40.0, 160.0)
_TOKENS = (10.0, 100.0, 500.0, 1000.0, 2000.0, 5000.0, 10_000.0, 20_000.0, 50_000.0, 100_000.0)
_MAX_ADAPTER_SERIES = 64

_Family = tuple[str, str, str]  # name, type, lines


class _Histogram:
    def __init__(self, name: str, labels: str, bounds: tuple[float, ...]) -> None:
        self.name, self._labels, self._bounds = name, labels, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._text: str | None = None

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = None

    def text(self) -> str:
        if self._text is None:
            name, labels = f"vllm:{self.name}", self._labels
            buckets = zip((*self._bounds, "+Inf"), accumulate(self._counts), strict=True)
            self._text = (
                "".join([f'{name}_bucket{{{labels},le="{le}"}} {n}.0\n' for le, n in buckets])
                + f"{name}_count{{{labels}}} {sum(self._counts)}.0\n"
                + f"{name}_sum{{{labels}}} {self._sum}\n"
            )
        return self._text


class Metrics:
    """One rank's."""

    def __init__(self, settings: PodSettings, rank: int, usable_blocks: int) -> None:
        self._settings = settings
        self._usable_blocks = usable_blocks
        self._rank = rank
        self._labels = labels = f'engine="{rank}",model_name="{_escape(settings.model)}"'
        self.running = self.waiting = self.preemptions = 0
        self.kv_usage = 0.0
        self.queried_tokens = self.hit_tokens = self.received_tokens = 0
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.finished = 0
        self._first_token = _Histogram("time_to_first_token_seconds", labels, _SECONDS)
        self._at_finish = [
            _Histogram("e2e_request_latency_seconds", labels, _SECONDS),
            _Histogram("request_queue_time_seconds", labels, _SECONDS),
            _Histogram("request_prefill_time_seconds", labels, _SECONDS),
            _Histogram("request_decode_time_seconds", labels, _SECONDS),
            _Histogram("request_prompt_tokens", labels, _TOKENS),
            _Histogram("request_prefill_kv_computed_tokens", labels, _TOKENS),
            _Histogram("request_generation_tokens", labels, _TOKENS),
        ]

    def count_lookup(self, generation: Generation) -> None:
        if generation.job.reads_cache:
            self.queried_tokens += generation.job.prompt_tokens
            self.hit_tokens += generation.job.cached_tokens - generation.job.received_tokens
            self.received_tokens += generation.job.received_tokens

    def count_first_token(self, generation: Generation, now_s: float) -> None:
        self.prompt_tokens += generation.job.prompt_tokens
        self.cached_tokens += generation.job.cached_tokens
        self._first_token.observe(now_s - generation.arrived_s)

    def count_finish(self, generation: Generation, now_s: float) -> None:
        job = generation.job
        assert job.admitted_s is not None
        assert job.first_token_s is not None
        self.finished += 1
        self.output_tokens += job.output_tokens
        values = (
            now_s - generation.arrived_s,
            job.admitted_s - generation.arrived_s,
            job.first_token_s - job.admitted_s,
            now_s - job.first_token_s,
            job.prompt_tokens,
            job.prompt_tokens - job.cached_tokens,
            job.output_tokens,
        )
        for histogram, value in zip(self._at_finish, values, strict=True):
            histogram.observe(value)

    def families(self, live: set[Generation]) -> list[_Family]:
        labels, size = self._labels, self._settings.block_size
        gauges = {
            "num_requests_running": self.running,
            "num_requests_waiting": self.waiting,
            **dict.fromkeys(self._settings.kv_usage_metrics, self.kv_usage),
        }
        counters = {
            "prefix_cache_queries_total": self.queried_tokens,
            "prefix_cache_hits_total": self.hit_tokens,
            "external_prefix_cache_hits_total": self.received_tokens,
            "prompt_tokens_total": self.prompt_tokens,
            "prompt_tokens_cached_total": self.cached_tokens,
            "generation_tokens_total": self.output_tokens + sum([g.released for g in live]),
            "num_preemptions_total": self.preemptions,
        }
        cache = (  # vLLM reserves one block, and gives the sum of all ranks' blocks
            f'block_size="{size}",enable_prefix_caching="True",engine="{self._rank}",'
            f'kv_cache_size_tokens="{(self._usable_blocks + 1) * size}",'
            f'num_gpu_blocks="{(self._usable_blocks + 1) * self._settings.ranks}"'
        )
        finished = f'{labels},finished_reason="length"'
        return [
            *[_series(name, "gauge", labels, value) for name, value in gauges.items()],
            *[_series(name, "counter", labels, value) for name, value in counters.items()],
            _series("request_success_total", "counter", finished, self.finished),
            _series("cache_config_info", "gauge", cache, 1),
            *[(h.name, "histogram", h.text()) for h in (self._first_token, *self._at_finish)],
        ]


class MetricsPage:
    def __init__(self, started_s: float, adapter_slots: int) -> None:
        self._started_s, self._adapter_slots = started_s, adapter_slots
        self._adapter_series: dict[str, str] = {}  # as in vLLM, old ones stay, with their time

    def text(self, ranks: list[tuple[Metrics, set[Generation]]]) -> str:
        parts = [
            "# TYPE process_start_time_seconds gauge\n",
            f"process_start_time_seconds {self._started_s}\n",
        ]
        for family in zip(*[metrics.families(live) for metrics, live in ranks], strict=True):
            parts.append(f"# TYPE vllm:{family[0][0]} {family[0][1]}\n")
            parts += [lines for _, _, lines in family]
        if self._adapter_slots:
            self._note_adapters([generation for _, live in ranks for generation in live])
            parts += ["# TYPE vllm:lora_requests_info gauge\n", *self._adapter_series.values()]
        return "".join(parts)

    def _note_adapters(self, live: list[Generation]) -> None:
        def names(queued: bool) -> str:
            found = {g.sampling.adapter for g in live if g.job.running != queued}
            return _escape(",".join(sorted(filter(None, found))))

        labels = (
            f'max_lora="{self._adapter_slots}",running_lora_adapters="{names(False)}",'
            f'waiting_lora_adapters="{names(True)}"'
        )
        series = self._adapter_series
        if labels not in series and len(series) == _MAX_ADAPTER_SERIES:
            del series[next(iter(series))]
        series[labels] = _series("lora_requests_info", "gauge", labels, time.time())[2]


def _series(name: str, kind: str, labels: str, value: float) -> _Family:
    return name, kind, f"vllm:{name}{{{labels}}} {float(value)}\n"


def _escape(label: str) -> str:
    return label.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
