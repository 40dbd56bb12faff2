"""The savings as lines of text, each figure with the inputs that it was worked out from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from picker.analysis.calculators import (
    DAY_S,
    counted,
    covers_a_day,
    number,
    percent,
    price,
    seconds,
    usd,
)
from picker.analysis.report.schema import Basis, Report, Savings

_HOW_TO_PRICE = {
    "gpu": "give --gpu and --gpus-per-replica, or --replica-hourly",
    "gpus_per_replica": "give --gpus-per-replica",
    "hourly_usd": "this GPU has no list price, so give --hourly",
}


@dataclass(frozen=True, slots=True)
class Line:
    key: str  # Of `Savings`, where it has the figure as it stands.
    label: str
    figure: str
    basis: Basis
    inputs: str


def statement(report: Report, *, of_forecast: bool) -> list[Line]:
    """A line for each figure that is known."""
    return list(_Statement(report, of_forecast=of_forecast).lines())


def what_is_missing(report: Report) -> list[str]:
    """Why the statement lacks a line, and how to get it."""
    if report.models:
        return [
            f"`{each.model}` {gap}."
            for each in report.models
            if (gap := _gap_in_total(each, is_running=each in report.running_models))
        ]
    savings, sentences = report.outlook, []
    if savings.replicas_freed is None:
        return [f"No count of replicas: {savings.caveat}."] if savings.caveat else []
    if missing := report.pricing.missing:
        sentences.append(
            f"No dollars, as a replica’s price is not known: {_HOW_TO_PRICE[missing]}."
        )
    if not covers_a_day(report.covered_s):
        sentences.append(
            f"No yearly figure: the log covers {seconds(report.covered_s)} of a daily cycle, and "
            f"needs {seconds(DAY_S - report.covered_s)} more. These figures hold for its own peak."
        )
    return sentences


def _gap_in_total(model: Report, *, is_running: bool) -> str | None:
    if not is_running:
        return "has left the pool, and is in no count of replicas here"
    if model.outlook.replicas_freed is None:
        return "could not be sized, and is in no count of replicas here"
    if not model.outlook.replicas_freed:
        return None
    lacks = {
        "no price": model.pricing.missing,
        "under a day of log": not covers_a_day(model.covered_s),
    }
    named = " and ".join(lack for lack, applies in lacks.items() if applies)
    return f"has {named}, so some totals are not known; see its own section" if named else None


class _Statement:
    def __init__(self, report: Report, *, of_forecast: bool) -> None:
        self._report = report
        self._savings = report.outlook if of_forecast else report.savings
        self._shares = report.shares(of_forecast=of_forecast)
        self._basis: Basis = "forecast" if of_forecast else "simulated"

    def lines(self) -> Iterator[Line]:
        yield from self._work()
        yield from self._replicas()
        yield from self._hour()
        yield from self._year()
        removed = self._savings.replicas_removed
        if removed is not None:
            about = "From the log’s start to its end. The bill falls only when replicas go."
            yield Line("replicas_removed", "Replicas removed", number(removed), "measured", about)

    def _work(self) -> Iterator[Line]:
        savings, parts = self._savings, []
        if savings.prefill_factor is not None:
            parts.append(f"{percent(savings.prefill_factor)} of the work of reading prompts")
        if (savings.prefill_tokens_avoided or 0) > 0:
            parts.append(f"{savings.prefill_tokens_avoided:,} tokens")
        if savings.prefill_s_avoided is not None and savings.prefill_s_avoided > 0:
            parts.append(f"{seconds(savings.prefill_s_avoided)} of one replica’s time")
        if savings.gpu_hours_avoided is not None and savings.gpu_hours_avoided > 0:
            parts.append(counted(savings.gpu_hours_avoided, "GPU-hour"))
        spread = _between(percent, savings.factor_low, savings.factor_high)
        about = spread + (f"That is {', '.join(parts)}." if parts else "")
        yield from self._line("factor", "Work avoided", percent, about)
        before, after = self._report.hit_rates(of_forecast=self._basis == "forecast")
        if before is not None and after is not None:
            about = f"From {percent(1 - before)} of prompt tokens to {percent(1 - after)}."
            yield from self._line("miss_cut", "Misses cut by", percent, about)

    def _replicas(self) -> Iterator[Line]:
        savings = self._savings
        freed, not_bought = savings.replicas_freed, savings.replicas_not_bought
        spread = _between(number, savings.replicas_freed_low, savings.replicas_freed_high)
        about = f"{spread}At the same latency target, and owed to routing alone."
        if freed and not_bought:
            could_go, baseline = number(freed - not_bought), self._report.baseline
            yield Line(
                "could_go", "Replicas that could go", could_go, self._basis, "From today’s fleet."
            )
            unbought = f"More than run today, which {baseline} would need."
            yield from self._line("replicas_not_bought", "Did not have to buy", number, unbought)
            yield from self._line("replicas_freed", "Replicas saved in all", number, about)
        else:
            yield from self._line("replicas_freed", "Replicas that could go", number, about)

    def _hour(self) -> Iterator[Line]:
        def gpus(fleet: Report, savings: Savings) -> str:
            pricing = fleet.pricing
            each = counted(pricing.gpus_per_replica or 0, f"{pricing.gpu or ''} GPU".strip())
            return f"{_freed(savings)} × {each} ({pricing.gpus_source})"

        if self._savings.replicas_freed:
            yield from self._line(
                "gpus_freed", "GPUs freed", number, self._each("gpus_freed", gpus)
            )
        if self._savings.annual_savings_usd is None:
            key = "hourly_savings_usd"
            yield from self._line(key, "Saving an hour", price, self._price_inputs(key))

    def _year(self) -> Iterator[Line]:
        savings, hours = self._savings, f"{number(self._report.pricing.hours_per_year)} hours"

        def energy(fleet: Report, each: Savings) -> str:
            watts = number(fleet.pricing.gpu_watts or 0)
            return f"{number(each.annual_gpu_hours or 0)} GPU-hours × a rated {watts} W"

        def carbon(fleet: Report, each: Savings) -> str:
            tonnes = number(fleet.pricing.co2_tonnes_per_gpu or 0)
            return f"{counted(each.gpus_freed or 0, 'GPU')} × an assumed {tonnes} t a year"

        key = "annual_savings_usd"
        yield from self._line(key, "Saving a year", usd, f"{self._price_inputs(key)} For {hours}.")
        if not savings.replicas_freed:
            return
        key, label, unit = "annual_gpu_hours", "GPU-hours a year", "GPU"
        if savings.annual_gpu_hours is None:
            key, label, unit = "annual_replica_hours", "Replica-hours a year", "replica"
        units = (getattr(savings, key) or 0) / self._report.pricing.hours_per_year
        yield from self._line(key, label, number, f"{counted(units, unit)} × {hours}.")
        for key, label, unit, inputs in (
            ("annual_kwh", "Energy a year", "kWh", energy),
            ("co2_tonnes", "CO₂ a year", "t", carbon),
        ):
            yield from self._line(key, label, number, self._each(key, inputs), f" {unit}")

    def _price_inputs(self, key: str) -> str:
        report = self._report
        gross = self._each(key, lambda fleet, s: f"{_freed(s)} × {fleet.pricing.price_inputs}")
        routers = counted(report.router_replicas, "router")
        router_usd = price(report.pricing.router_hourly_usd or 0)
        return f"{gross} Less {routers} at an assumed {router_usd} an hour."

    def _each(self, key: str, inputs: Callable[[Report, Savings], str]) -> str:
        """The inputs of every fleet that has a part in this figure."""
        return " ".join(
            (f"`{fleet.model}`: " if self._report.models else "") + f"{inputs(fleet, savings)}."
            for fleet, savings in self._shares
            if getattr(savings, key) is not None and (savings.replicas_freed or "usd" in key)
        )

    def _line(
        self, key: str, label: str, write: Callable[[float], str], inputs: str, unit: str = ""
    ) -> Iterator[Line]:
        if (value := getattr(self._savings, key)) is not None:
            yield Line(key, label, write(value) + unit, self._basis, inputs.strip())


def _freed(savings: Savings) -> str:
    return counted(savings.replicas_freed or 0, "replica")


def _between(write: Callable[[float], str], low: float | None, high: float | None) -> str:
    if low is None or high is None or write(low) == write(high):
        return ""
    return f"Between {write(low)} and {write(high)}. "
