"""Replicas freed, as GPU-hours, dollars, energy and CO₂. A figure needs all of its inputs."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from picker.analysis.calculators import Hardware, Worth, covers_a_day, find, replica_cost
from picker.analysis.report.conclusions.totals import whole_sum
from picker.analysis.report.options import Options
from picker.analysis.report.schema import Live, Pricing, Report, Savings

# Dollars are rounded to this many places, so that taking the router off leaves no float noise.
_PLACES = 6


def pricing_for(report: Report, options: Options) -> Pricing:
    """A fleet's prices. For several, those that they share, and otherwise only the router's."""
    assumptions, given, fleet = options.assumptions, options.hardware, report.fleet
    if report.models:
        each = [model.pricing for model in report.models]
        router_usd = next(
            (p.router_hourly_usd for p in each if p.router_hourly_usd is not None), None
        )
        unlike = Pricing(router_hourly_usd=router_usd, hours_per_year=assumptions.hours_per_year)
        return each[0] if len(set(each)) == 1 else unlike
    cost = replica_cost(given, assumptions, pod_gpu=fleet.gpu, pod_gpus=fleet.gpus_per_replica)
    return Pricing(
        **asdict(cost),
        model_size=given.model_size and find(given.model_size, assumptions.model_sizes),
        workload=options.workload and find(options.workload, assumptions.workloads),
        router_hourly_usd=None if cost.replica_hourly_usd is None else options.router_hourly_usd,
    )


def with_money(report: Report) -> Report:
    savings = _priced(report, report.savings, report.shares(of_forecast=False))
    if forecast := report.forecast:
        promised = _priced(report, forecast.savings, report.shares(of_forecast=True))
        forecast = replace(forecast, savings=promised)
    return replace(report, savings=savings, forecast=forecast, live=_priced_live(report))


def _priced_live(report: Report) -> Live | None:
    work = [
        (int(each.live.prefill_s_avoided != 0), each.pricing.of_work(each.live.prefill_s_avoided))
        for each in report.models or [report]
        if each.live
    ]
    gpu_hours, usd = _total(work, "gpu_hours"), _total(work, "usd")
    return report.live and replace(report.live, gpu_hours_avoided=gpu_hours, avoided_usd=usd)


def _priced(report: Report, savings: Savings, shares: list[tuple[Report, Savings]]) -> Savings:
    """Each fleet's share is priced by itself, and the router is paid for once."""
    freed = [(fleet, s.replicas_freed) for fleet, s in shares if s.replicas_freed is not None]
    hour = [(n, fleet.pricing.of(n, hours=1)) for fleet, n in freed]
    year = [
        (n, fleet.pricing.of_year(n) if covers_a_day(fleet.covered_s) else None)
        for fleet, n in freed
    ]
    work = [
        (
            each.prefill_tokens_avoided or 0,
            None
            if each.prefill_s_avoided is None
            else fleet.pricing.of_work(each.prefill_s_avoided),
        )
        for fleet, each in shares
    ]
    router = replica_cost(Hardware(replica_hourly_usd=report.pricing.router_hourly_usd))
    router_hour, router_year = (
        router.of(report.router_replicas, hours).usd or 0
        for hours in (1, report.pricing.hours_per_year)
    )
    hour_usd, year_usd = _total(hour, "usd"), _total(year, "usd")
    gpus = 0 if savings.replicas_freed == 0 else _total(hour, "gpu_hours")
    return replace(
        savings,
        gpu_hours_avoided=_total(work, "gpu_hours"),
        gpus_freed=gpus if gpus is None or gpus % 1 else int(gpus),
        hourly_savings_usd=None if hour_usd is None else round(hour_usd - router_hour, _PLACES),
        annual_replica_hours=_total(year, "replica_hours"),
        annual_gpu_hours=_total(year, "gpu_hours"),
        router_cost_usd=None if year_usd is None else router_year,
        annual_savings_usd=None if year_usd is None else round(year_usd - router_year, _PLACES),
        annual_kwh=_total(year, "kwh"),
        co2_tonnes=_total(year, "co2_tonnes"),
    )


def _total(parts: Sequence[tuple[int, Worth | None]], unit: str) -> float | None:
    """The sum over fleets, each given as what it saved and that saving's worth."""
    return whole_sum((saved, getattr(worth, unit) if worth else None) for saved, worth in parts)
