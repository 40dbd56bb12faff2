"""What a report measured, in the terms that the calculators take."""

from dataclasses import dataclass

from picker.analysis.calculators.assumptions import Span
from picker.analysis.report.schema import Report


@dataclass(frozen=True, slots=True)
class Measured:
    """None where the log cannot tell."""

    gpu: str
    model_size: str
    workload: str
    pods: int | None
    peak_rps: float | None
    tokens: int | None
    output_tokens: int | None
    factor: float | None  # Simulated.
    replica_rps: float | None  # Simulated, at that peak.
    prefill_speedup: float | None
    shared_tokens: int | None
    unique_tokens: int | None
    hit_before: float | None  # One of the two hit rates is simulated.
    hit_after: float | None
    is_forecast: bool
    cache_tokens: int | None
    peak_kv_tokens: int | None  # The 99th percentile.
    call_ms: Span | None  # From the median to the 95th percentile.


def measured_inputs(report: Report) -> Measured:
    traffic, forecast, hit_rate = report.traffic, report.forecast, report.hit_rate
    checks = {check.name: check.measured for check in report.checks}
    served, duration_s = report.outcomes.served, traffic.duration_s
    return Measured(
        gpu=report.pricing.gpu,
        model_size=report.pricing.model_size,
        workload=report.pricing.workload,
        pods=report.fleet.pods_at_end,
        peak_rps=report.sizing.peak_rps if report.sizing else traffic.peak_rps,
        tokens=int(traffic.mean_tokens) if traffic.mean_tokens else None,
        output_tokens=_whole(traffic.output_tokens / served) or None if served else None,
        factor=(forecast.savings if forecast else report.savings).factor,
        replica_rps=checks.get("replica_rps"),
        prefill_speedup=checks.get("prefill_speedup"),
        shared_tokens=_whole(report.sharing.mean_shared_tokens),
        unique_tokens=_whole(report.sharing.mean_unique_tokens),
        hit_before=hit_rate.measured if forecast else hit_rate.baseline,
        hit_after=forecast.hit_rate if forecast else hit_rate.measured,
        is_forecast=forecast is not None,
        cache_tokens=report.fleet.cache_tokens,
        peak_kv_tokens=_whole(traffic.kv_tokens.p99) if traffic.kv_tokens else None,
        call_ms=Span(_ms(duration_s.p50), _ms(duration_s.p95)) if duration_s else None,
    )


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _ms(time_s: float) -> float:
    return round(time_s * 1000, 3)
