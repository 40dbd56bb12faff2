"""The sampled windows, replayed under one policy after another with the same requests and seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.analysis.report.replay.pod_model import PodModel
from picker.analysis.report.replay.windows import Windows, logged_hit_tokens
from picker.analysis.sim import Served, Setup, simulate
from picker.analysis.traces import LogTrace
from picker.records._schema import DecisionRecord

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Replayed:
    """One value for each request."""

    pod: Floats
    hit_tokens: Floats
    ttft_s: Floats
    duration_s: Floats
    prefill_s: Floats
    decode_s: Floats


class Replays:
    def __init__(
        self,
        windows: Windows,
        traces: list[LogTrace],
        model: PodModel,
        hit_scale: float,
        on_run: Callable[[], None],
    ) -> None:
        """`hit_scale` corrects the predictions that stand in for missing reports."""
        self.windows = windows
        self.traces = traces
        self.model = model
        self._hit_scale = hit_scale
        self._on_run = on_run
        self._runs: dict[tuple[str, int | None], Replayed] = {}
        self.records: list[DecisionRecord] = [each for trace in traces for each in trace.records]
        self.tokens: Floats = np.array([each.prompt_tokens for each in self.records], float)
        self.window = np.concatenate([[n] * len(trace.records) for n, trace in enumerate(traces)])
        self.place = np.concatenate([np.arange(len(trace.records)) for trace in traces])
        self.scored: Mask = self.place >= min(windows.warm_up_requests, self.place.max())
        # A whole log began as cold as its replay does, so its hit rates include the warm-up.
        self.counted: Mask = self.scored | windows.whole_log

    @cached_property
    def logged_hit_tokens(self) -> Floats:
        hits = [
            logged_hit_tokens(each) * (self._hit_scale if each.cached_tokens is None else 1)
            for each in self.records
        ]
        return np.minimum(hits, self.tokens)

    @property
    def fleet_cache_tokens(self) -> int:
        return self.model.timing.cache_tokens * max(len(t.workload.pods) for t in self.traces)

    def under(self, policy: str, pods: int | None = None) -> Replayed:
        """On so many pods, or on as many as each window had."""
        if all(pods == len(trace.workload.pods) for trace in self.traces):
            pods = None
        if (policy, pods) not in self._runs:
            self._runs[policy, pods] = self._run(policy, pods)
        return self._runs[policy, pods]

    def rate(self, hit_tokens: Floats, among: Mask) -> float:
        return float(hit_tokens[among].sum() / max(1.0, self.tokens[among].sum()))

    def _run(self, policy: str, pods: int | None) -> Replayed:
        rows: list[tuple[float, ...]] = []
        for trace in self.traces:
            workload = trace.workload.on_pods(pods) if pods else trace.workload
            run = simulate(workload, Setup(policy=policy, profile=self.model.timing))
            served = {each.number: each for each in run.served}
            rows += [self._row(served.get(number)) for number in range(len(workload.requests))]
            self._on_run()
        return Replayed(*np.array(rows, float).T)

    def _row(self, served: Served | None) -> tuple[float, ...]:
        if served is None:  # Too large for the modelled cache, under any policy.
            return np.nan, 0, np.nan, np.nan, 0, 0
        pricing, tokens = self.model.pricing, served.prompt_tokens
        return (
            served.pod,
            served.cached_tokens,
            served.ttft_s,
            served.duration_s,
            pricing.prefill_work_s(tokens, served.cached_tokens),
            pricing.decode_work_s(tokens, served.output_tokens),
        )
