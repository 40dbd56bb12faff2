"""The savings gauges: each model's, and the whole pool's. A figure needs all of its inputs."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import TypeAlias, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.analysis.calculators import (
    Assumptions,
    Hardware,
    ReplicaCost,
    busy_replicas,
    choose,
    replica_cost,
)
from picker.core import Pod, Router, TokenPrompt
from picker.discovery import PoolMember
from picker.records import DecisionRecord, LiveRecord
from picker.server.config import LiveConfig
from picker.server.gpus import gpus_by_rank
from picker.server.requests import RequestResult
from picker.server.savings.fleet import FleetSavings, Sums

_Value = TypeVar("_Value")
_Series: TypeAlias = Iterable[tuple[tuple[str | None, ...], float | None]]  # Labels and a value.

_REFRESH_S = 1.0
_MAX_MODELS = 100
_OTHER = "other"  # The fleet of pods that list no model, or one past the limit.


class LiveSavings(Collector):
    """A fleet is the pods that list one base model first, with every request that they serve."""

    def __init__(
        self,
        router: Router,
        config: LiveConfig,
        assumptions: Assumptions,
        members: Callable[[], Mapping[str, PoolMember]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        settings = config.settings
        self._router = router
        self._config = config
        self._assumptions = assumptions
        self._members = members
        self._clock = clock
        self._hardware = Hardware(
            gpu=settings.gpu,
            model_size=settings.model_size,
            gpus_per_replica=settings.gpus_per_replica,
            hourly_usd=settings.hourly,
            replica_hourly_usd=settings.replica_hourly,
        )
        replica_cost(self._hardware, assumptions)  # So that a wrong name stops the start.
        self._assumed_factor = None
        if settings.workload is not None:
            workload = choose("--workload", settings.workload, assumptions.workloads)
            self._assumed_factor = assumptions.workloads[workload].factor
        self._fleets: dict[str, FleetSavings] = {}
        self._fleet_of: dict[str | None, FleetSavings] = {}  # By pod.
        self._dropped_s = 0.0  # Avoided by fleets that have gone.
        self._refreshed = (-_REFRESH_S, -1)  # When, and at which version of the pool.

    @property
    def _is_baseline(self) -> bool:
        """Under the user's own balancer nothing is saved yet, whatever an estimate would say."""
        return self._config.policy in ("shadow", "round-robin")

    def count(self, record: DecisionRecord, result: RequestResult) -> LiveRecord | None:
        """Counts an ended request, and gives what was counted, for the log."""
        if not record.was_served:
            return None
        return self.add(record, result.prompt, result.comparable_hit)

    def add(
        self, record: DecisionRecord, prompt: TokenPrompt | None, comparable_hit: int | None
    ) -> LiveRecord | None:
        refreshed_s, version = self._refreshed
        if self._clock() - refreshed_s >= _REFRESH_S or version != self._router.pool_version:
            self._refresh()
        # In shadow mode a request's pod can be unknown.
        if fleet := self._fleet_of.get(record.pod) or self._fleets.get(record.model or ""):
            return fleet.add(record, prompt, comparable_hit, is_baseline=self._is_baseline)
        return None

    def _refresh(self) -> None:
        now_s = self._clock()
        self._refreshed = now_s, self._router.pool_version
        by_model: dict[str, dict[str, Pod]] = {}
        for name, pod in self._router.pods.items():
            model = pod.models[0] if pod.models else _OTHER
            if model not in by_model and len(by_model) >= _MAX_MODELS:
                model = _OTHER
            by_model.setdefault(model, {})[name] = pod
        # A model with no pod just now keeps its day, while there is room.
        gone = [model for model in self._fleets if model not in by_model]
        for model in islice(gone, max(0, len(gone) + len(by_model) - _MAX_MODELS)):
            self._dropped_s += self._fleets.pop(model).avoided_s
        for model in by_model.keys() - self._fleets.keys():
            self._fleets[model] = FleetSavings(now_s)
        for model, fleet in self._fleets.items():
            fleet.refresh(by_model.get(model, {}), now_s)
        self._fleet_of = {pod: fleet for fleet in self._fleets.values() for pod in fleet.pods}

    def collect(self) -> Iterator[Metric]:
        self._refresh()
        # Pods have no model for a moment at start-up, which is no fleet to show.
        fleets = {
            model: fleet
            for model, fleet in sorted(self._fleets.items())
            if model != _OTHER or fleet.tokens_total["looked_up"]
        }
        yield _counter("live_tokens", {m: fleet.tokens_total for m, fleet in fleets.items()})
        yield _counter("live_seconds", {m: fleet.seconds_total for m, fleet in fleets.items()})
        yield from self._ratios(fleets)
        yield from self._amounts(fleets)

    def _ratios(self, fleets: Mapping[str, FleetSavings]) -> Iterator[Metric]:
        def hit_rates(sums: Sums) -> Mapping[str, float | None]:
            return sums.hit_rates(is_baseline=self._is_baseline)

        def factors(sums: Sums) -> Mapping[str, float | None]:
            measured = sums.ratio("work_avoided", "baseline_work")
            return {"assumed": self._assumed_factor, "measured": measured}

        pool = Sums(*(fleet.sums for fleet in self._fleets.values()))
        for name, text, kinds in (
            ("hit_rate", "Share of prompt tokens that were cached.", hit_rates),
            ("savings_factor", "Share of all compute saved over round robin.", factors),
        ):
            yield _gauge(name, text, ["kind"], (((k,), v) for k, v in kinds(pool).items()))
            by_model = (((m, k), v) for m, f in fleets.items() for k, v in kinds(f.sums).items())
            yield _gauge(f"model_{name}", text, ["model", "kind"], by_model)
        if (error := pool.ratio("error", "error_of")) is not None:
            text = "Gap between predicted and reported hits, as a share of prompt tokens."
            yield GaugeMetricFamily("picker_prediction_error_ratio", text, error)

    def _amounts(self, fleets: Mapping[str, FleetSavings]) -> Iterator[Metric]:
        text = "Since start, over round robin."
        total_s = self._dropped_s + sum(fleet.avoided_s for fleet in self._fleets.values())
        yield GaugeMetricFamily("picker_prefill_seconds_avoided", text, total_s)
        seconds = (((model,), fleet.avoided_s) for model, fleet in fleets.items())
        yield _gauge("model_prefill_seconds_avoided", text, ["model"], seconds)

        costs = {model: self._cost(fleet) for model, fleet in fleets.items()}
        worths = {model: costs[model].of_work(f.avoided_s) for model, f in fleets.items()}
        gpu_s = (((m,), worth.gpu_hours and 3600 * worth.gpu_hours) for m, worth in worths.items())
        yield _gauge("model_gpu_seconds_avoided", text, ["model"], gpu_s)
        gpus = (((model,), cost.gpus_per_replica) for model, cost in costs.items())
        yield _gauge("replica_gpus", "The GPUs in one replica.", ["model"], gpus)
        # Not even the families' names, which a dashboard's editor would offer.
        if not any(cost.price_inputs for cost in costs.values()):
            return
        hourly = (((m, cost.price_inputs), cost.replica_hourly_usd) for m, cost in costs.items())
        yield _gauge("replica_hourly_usd", "One replica's price.", ["model", "inputs"], hourly)
        usd = (((model, costs[model].price_inputs), worth.usd) for model, worth in worths.items())
        yield _gauge("model_usd_avoided", text, ["model", "inputs"], usd)
        years = [
            ((kind, model, costs[model].price_inputs), costs[model].of_year(replicas).usd)
            for model, fleet in fleets.items()
            for kind, replicas in self._replicas_spared(fleet)
        ]
        if years:
            text = "The work avoided in the last day, priced for a year."
            yield _gauge("savings_estimate_usd_per_year", text, ["kind", "model", "inputs"], years)

    def _replicas_spared(self, fleet: FleetSavings) -> Iterator[tuple[str, float]]:
        if day := fleet.last_day():
            yield "measured", busy_replicas(day.avoided_s, day.span_s) or 0.0
            if factor := self._assumed_factor:
                yield "assumed", busy_replicas(factor * day.baseline_s, day.span_s) or 0.0

    def _cost(self, fleet: FleetSavings) -> ReplicaCost:
        said = gpus_by_rank(fleet.pods, self._members()).values()
        gpu, gpus = _agreed(gpu for gpu, _ in said), _agreed(gpus for _, gpus in said)
        return replica_cost(self._hardware, self._assumptions, pod_gpu=gpu, pod_gpus=gpus)


def _agreed(values: Iterable[_Value | None]) -> _Value | None:
    """What all the pods that say agree on."""
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None


def _counter(name: str, totals: Mapping[str, Mapping[str, float]]) -> Metric:
    text = "The sums behind the live estimates."
    family = CounterMetricFamily(f"picker_{name}", text, labels=["model", "kind"])
    for model, kinds in totals.items():
        for kind, value in kinds.items():
            family.add_metric([model, kind], value)
    return family


def _gauge(name: str, text: str, labels: list[str], series: _Series) -> Metric:
    family = GaugeMetricFamily(f"picker_{name}", text, labels=labels)
    for words, value in series:
        if value is not None:
            family.add_metric([word or "" for word in words], value)
    return family
