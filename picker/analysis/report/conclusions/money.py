"""Replicas freed, as GPU-hours, dollars, energy and CO₂. A figure needs all of its inputs."""

from msgspec.structs import asdict, replace

from picker.analysis.calculators import Hardware, covers_a_day, find, replica_cost
from picker.analysis.report.conclusions.totals import known_sum
from picker.analysis.report.options import Options
from picker.analysis.report.schema import Pricing, Report, Savings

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
    return replace(report, savings=savings, forecast=forecast)


def _priced(report: Report, savings: Savings, shares: list[tuple[Report, Savings]]) -> Savings:
    """Each fleet's share is priced by itself, and the router is paid for once."""
    freed = [(fleet, s.replicas_freed) for fleet, s in shares if s.replicas_freed is not None]
    hour = [fleet.pricing.of(replicas, hours=1) for fleet, replicas in freed]
    year = [fleet.pricing.of_year(n) for fleet, n in freed if covers_a_day(fleet.covered_s)]
    work = [
        fleet.pricing.of_work(each.prefill_s_avoided)
        for fleet, each in shares
        if each.prefill_s_avoided is not None
    ]
    router = replica_cost(Hardware(replica_hourly_usd=report.pricing.router_hourly_usd))
    router_hour, router_year = (
        router.of(report.router_replicas, hours).usd or 0
        for hours in (1, report.pricing.hours_per_year)
    )
    hour_usd, year_usd = (known_sum(each.usd for each in span) for span in (hour, year))
    gpus = 0 if savings.replicas_freed == 0 else known_sum(each.gpu_hours for each in hour)
    return replace(
        savings,
        gpu_hours_avoided=known_sum(each.gpu_hours for each in work),
        gpus_freed=gpus if gpus is None or gpus % 1 else int(gpus),
        hourly_savings_usd=None if hour_usd is None else round(hour_usd - router_hour, _PLACES),
        annual_replica_hours=known_sum(each.replica_hours for each in year),
        annual_gpu_hours=known_sum(each.gpu_hours for each in year),
        router_cost_usd=None if year_usd is None else router_year,
        annual_savings_usd=None if year_usd is None else round(year_usd - router_year, _PLACES),
        annual_kwh=known_sum(each.kwh for each in year),
        co2_tonnes=known_sum(each.co2_tonnes for each in year),
    )
