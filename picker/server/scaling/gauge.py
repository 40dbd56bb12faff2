"""The `picker_desired_replicas` gauge, which keeps a `Planner` for each model of the live pool."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from math import ceil

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import (
    COARSE_STEP_TOKENS,
    FINE_LIMIT_TOKENS,
    FINE_STEP_TOKENS,
    MetricsScraped,
    Pod,
    Router,
    address_of,
)
from picker.discovery import PoolMember
from picker.faults import surviving
from picker.records import DecisionRecord
from picker.server.config import LiveConfig
from picker.server.requests import RequestResult
from picker.server.scaling.activity import TICK_S
from picker.server.scaling.planner import Planner
from picker.server.scaling.sizing import Targets

_MAX_MODELS = 100
_FINE = FINE_LIMIT_TOKENS // FINE_STEP_TOKENS
_FINE_STRIDE = COARSE_STEP_TOKENS // FINE_STEP_TOKENS
_SHED_STATUS = 429


class DesiredReplicas(Collector):
    """A pod belongs to the first base model that it lists, and so do its adapters' requests."""

    def __init__(
        self, router: Router, config: LiveConfig, members: Callable[[], Mapping[str, PoolMember]]
    ) -> None:
        self._router = router
        self._config = config
        self._members = members
        self._planners: dict[str, Planner] = {}
        self._pods: dict[str, list[Pod]] = {}  # By model, as of the last tick.
        self._by_name: dict[str | None, Planner] = {}  # With other names and adapters.
        self.queue_size: Callable[[], int] = lambda: 0

    def scraped(self, fact: MetricsScraped, now_s: float) -> None:
        if planner := self._planner_of(fact.pod):
            planner.scraped(fact.pod, fact.metrics, now_s)

    def count(self, record: DecisionRecord, result: RequestResult) -> None:
        planner = self._planner_of(record.pod) or self._by_name.get(record.model)
        if planner is None:
            return
        waited_in_vain = record.pod is None and record.status is None and result.queued_s
        if waited_in_vain or (record.status == _SHED_STATUS and record.refusal):
            planner.shed()
        elif record.was_served and (prompt := result.prompt):
            checkpoints = prompt.checkpoints()
            keys = checkpoints[_FINE_STRIDE - 1 : _FINE : _FINE_STRIDE] + checkpoints[_FINE:]
            hit = record.cached_tokens
            if hit is None:
                hit = record.predicted_cached_tokens or 0
            tokens = record.prompt_tokens or prompt.tokens
            planner.served(keys, tokens, hit, record.output_tokens, result.queued_s or 0.0)

    async def run(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(TICK_S)

    def tick(self) -> None:
        by_model: dict[str, list[Pod]] = {}
        for pod in self._router.pods.values():
            if pod.models:
                by_model.setdefault(pod.models[0], []).append(pod)
        # Prefill and decode pods scale apart, and one number would be wrong for both.
        whole = (m for m, pods in by_model.items() if all(pod.role != "prefill" for pod in pods))
        self._pods = {model: by_model[model] for model in islice(whole, _MAX_MODELS)}
        self._planners = {model: self._planners.get(model) or Planner() for model in self._pods}
        self._by_name = {
            name: self._planners[model]
            for model, pods in self._pods.items()
            for pod in pods
            for name in (*pod.models, *pod.adapters)
        }
        # The queue does not say whose requests it holds. With several, a hold counts once it ends.
        queued = self.queue_size() if len(by_model) == 1 else 0
        for model, pods in self._pods.items():
            self._planners[model].tick([pod.name for pod in pods], queued)

    def collect(self) -> Iterator[Metric]:
        settings, usual = self._config.settings, Targets()
        targets = Targets(settings.ttft_slo or usual.ttft_s, settings.tpot_slo or usual.tpot_s)
        text = "Pods needed to hold the latency targets at the present load."
        family = GaugeMetricFamily("picker_desired_replicas", text, labels=["model"])
        for model, pods in self._pods.items():
            with surviving("sizing a model's fleet"):
                if ranks := self._planners[model].desired_pods(targets):
                    family.add_metric([model], ceil(ranks * self._replicas(pods) / len(pods)))
        yield family

    def _replicas(self, ranks: list[Pod]) -> int:
        """Ranks and ports that share a pod come and go together."""
        members, addresses = self._members(), {address_of(rank.name) for rank in ranks}
        return len({members.get(each, PoolMember()).identity or each for each in addresses})

    def _planner_of(self, name: str | None) -> Planner | None:
        pod = self._router.pods.get(name or "")
        return self._planners.get(pod.models[0]) if pod and pod.models else None
