"""What a replica costs, and so what saved replica time is worth.

The report, the calculators, the pages and the gauges all get their GPU-hours, dollars, energy and
CO₂ here. Nothing is assumed about the hardware: a figure is None until its inputs are known.

    cost = replica_cost(Hardware(gpu="H100"), assumptions, pod_gpus=4)
    cost.of(replicas=3, hours=1).usd      # 42.0
    cost.of_work(work_s=7200).gpu_hours   # 8.0
"""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Literal, TypeAlias

from msgspec import Struct

from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.numbers import choose, exact, find, number, price

Source: TypeAlias = Literal["given", "from the pods", "list price", "from the model size"]

DAY_S = 86_400
# The first and the last request of a day are a little less than a day apart.
_NEARLY = 0.98
# NVIDIA's labels for a part of a GPU, which has neither the price nor the power of a whole one.
_SLICES = {"mig", "shared"}


class Hardware(Struct, frozen=True, kw_only=True):
    """What the user has said of a replica."""

    gpu: str | None = None
    model_size: str | None = None  # Stands in for `gpus_per_replica`.
    gpus_per_replica: float | None = None
    hourly_usd: float | None = None  # For one GPU.
    replica_hourly_usd: float | None = None  # For a whole replica, whatever it runs on.


class Worth(Struct, frozen=True, kw_only=True):
    """An amount of replica time, in each unit whose inputs are known."""

    replica_hours: float
    gpu_hours: float | None
    usd: float | None
    kwh: float | None  # Of the GPUs alone, at their rated power.
    co2_tonnes: float | None


class ReplicaCost(Struct, frozen=True, kw_only=True):
    """The inputs of every dollar and CO₂ figure, and where each came from."""

    gpu: str | None = None
    gpu_source: Source | None = None
    gpus_per_replica: float | None = None
    gpus_source: Source | None = None
    hourly_usd: float | None = None  # For one GPU.
    replica_hourly_usd: float | None = None
    price_source: Source | None = None
    gpu_watts: float | None = None
    co2_tonnes_per_gpu: float | None = None  # In a year.
    hours_per_year: float = DEFAULTS.hours_per_year

    def of(self, replicas: float, hours: float) -> Worth:
        """The worth of so many replicas for so long."""
        replica_hours = exact(replicas) * exact(hours)
        gpu_hours = _product(replica_hours, self.gpus_per_replica)
        gpu_years = _product(gpu_hours, 1 / exact(self.hours_per_year))
        return Worth(
            replica_hours=float(replica_hours),
            gpu_hours=_float(gpu_hours),
            usd=_float(_product(replica_hours, self.replica_hourly_usd)),
            kwh=_float(_product(gpu_hours, self.gpu_watts, Fraction(1, 1000))),
            co2_tonnes=_float(_product(gpu_years, self.co2_tonnes_per_gpu)),
        )

    def of_year(self, replicas: float) -> Worth:
        """For a plan, or for a measurement that `covers_a_day`."""
        return self.of(replicas, self.hours_per_year)

    def of_work(self, work_s: float) -> Worth:
        """The worth of work that would have kept one replica busy for so long."""
        return self.of(1, work_s / 3600)

    @property
    def price_inputs(self) -> str | None:
        """How a replica's price came about, in words. Show it beside any dollar figure."""
        if self.replica_hourly_usd is None:
            return None
        replica = f"{price(self.replica_hourly_usd)} a replica-hour"
        if self.hourly_usd is None or self.gpus_per_replica is None:
            return f"{replica} ({self.price_source})"
        gpus = f"{number(self.gpus_per_replica)} × {self.gpu or 'GPU'} ({self.gpus_source})"
        return f"{replica}: {gpus} at {price(self.hourly_usd)} an hour ({self.price_source})"

    @property
    def missing(self) -> Literal["gpu", "gpus_per_replica", "hourly_usd"] | None:
        """The next field of `Hardware` to ask for, while a replica has no price."""
        if self.replica_hourly_usd is not None:
            return None
        if self.hourly_usd is not None:
            return "gpus_per_replica"
        return "hourly_usd" if self.gpu else "gpu"


def replica_cost(
    given: Hardware,
    assumptions: Assumptions = DEFAULTS,
    *,
    pod_gpu: str | None = None,
    pod_gpus: float | None = None,
) -> ReplicaCost:
    """A replica's cost, from what the user gave and else from what its pods say.

    `pod_gpu` is a label such as `NVIDIA-H100-80GB-HBM3`. Only a name in `given` can raise
    `InputError`.
    """
    label, gpu_source = _gpu(given, assumptions, pod_gpu)
    gpus, gpus_source = _gpu_count(given, assumptions, pod_gpus)
    listed = _row_for(label, assumptions.gpu_hourly_usd)
    rated = _row_for(label, assumptions.gpu_watts)

    hourly_usd, replica_usd = given.hourly_usd, given.replica_hourly_usd
    price_source: Source | None = "given" if hourly_usd or replica_usd else None
    if listed and not price_source:
        hourly_usd = assumptions.gpu_hourly_usd[listed]
        price_source = "given" if f"gpu_hourly_usd.{listed}" in assumptions.stated else "list price"
    has_carbon = listed or ((label or price_source) and "co2_tonnes_per_gpu" in assumptions.stated)
    return ReplicaCost(
        gpu=listed or rated or label,
        gpu_source=gpu_source,
        gpus_per_replica=gpus,
        gpus_source=gpus_source,
        hourly_usd=None if replica_usd else hourly_usd,
        replica_hourly_usd=replica_usd or _float(_product(hourly_usd, gpus)),
        price_source=price_source,
        gpu_watts=assumptions.gpu_watts[rated] if rated else None,
        co2_tonnes_per_gpu=assumptions.co2_tonnes_per_gpu if has_carbon else None,
        hours_per_year=assumptions.hours_per_year,
    )


def busy_replicas(work_s: float, span_s: float) -> float | None:
    """The replicas that this much work, spread over this span, keeps busy. Not rounded."""
    return work_s / span_s if span_s > 0 else None


def covers_a_day(span_s: float) -> bool:
    """Whether a measurement has seen a whole daily cycle, and so may be scaled to a year."""
    return span_s >= _NEARLY * DAY_S


def _gpu(
    given: Hardware, assumptions: Assumptions, pod_gpu: str | None
) -> tuple[str | None, Source | None]:
    if given.gpu is not None:
        known = dict.fromkeys([*assumptions.gpu_hourly_usd, *assumptions.gpu_watts])
        is_priced = given.gpu.strip() and (given.hourly_usd or given.replica_hourly_usd)
        if not (is_priced or _row_for(given.gpu, known)):
            choose("GPU", given.gpu, assumptions.gpu_hourly_usd)
        return given.gpu.strip(), "given"
    if pod_gpu:
        return pod_gpu, "from the pods"
    # Whoever sets the price of just one GPU has said which they run.
    priced = _only(assumptions, "gpu_hourly_usd.{}", assumptions.gpu_hourly_usd)
    return priced, "given" if priced else None


def _gpu_count(
    given: Hardware, assumptions: Assumptions, pod_gpus: float | None
) -> tuple[float | None, Source | None]:
    key, sizes = "model_sizes.{}.gpus_per_replica", assumptions.model_sizes
    size = None if given.model_size is None else choose("model size", given.model_size, sizes)
    if given.gpus_per_replica:
        return given.gpus_per_replica, "given"
    if size and key.format(size) in assumptions.stated:
        return sizes[size].gpus_per_replica, "given"
    if pod_gpus:
        return pod_gpus, "from the pods"
    if size:
        return sizes[size].gpus_per_replica, "from the model size"
    size = _only(assumptions, key, sizes)
    return (sizes[size].gpus_per_replica, "given") if size else (None, None)


def _only(assumptions: Assumptions, key: str, rows: Iterable[str]) -> str | None:
    """The row of a table whose key the user has set, if there is exactly one."""
    stated = [row for row in rows if key.format(row) in assumptions.stated]
    return stated[0] if len(stated) == 1 else None


def _row_for(label: str | None, rows: Iterable[str]) -> str | None:
    """The most exact row whose words are all in the label: `H100 PCIe` before `H100`."""
    if label is None:
        return None
    words = _words(label)
    fitting = [
        row
        for row in rows
        if _words(row) and _words(row) <= words and words & _SLICES <= _words(row)
    ]
    return find(label, rows) or max(fitting, key=lambda row: len(_words(row)), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _product(*factors: Fraction | float | None) -> Fraction | None:
    result = Fraction(1)
    for factor in factors:
        if factor is None:
            return None
        result *= factor if isinstance(factor, Fraction) else exact(factor)
    return result


def _float(value: Fraction | None) -> float | None:
    return None if value is None else float(value)
