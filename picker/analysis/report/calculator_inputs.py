"""What a report measured, in the terms that the calculators take."""

from fractions import Fraction

from picker.analysis.calculators import Span
from picker.analysis.report.schema import Report


class Measured:
    """The calculators' inputs, from one fleet's report. Each is None where the log cannot tell."""

    def __init__(self, report: Report) -> None:
        traffic, forecast = report.traffic, report.forecast
        checks = {check.name: check.measured for check in report.checks}
        served, duration_s = report.outcomes.served, traffic.duration_s
        self.pods = report.fleet.pods_at_end
        self.peak_rps = report.sizing.peak_rps if report.sizing else traffic.peak_rps
        self.tokens = int(traffic.mean_tokens) if traffic.mean_tokens else None
        self.output_tokens = _whole(traffic.output_tokens / served) or None if served else None
        self.factor = report.outlook.factor  # Simulated.
        self.replica_rps = checks.get("replica_rps")  # Simulated, at that peak.
        # The share of the baseline's replicas that routing still needs, for its caches and queues.
        self.least_kept = Fraction(0)
        if (sizing := report.sizing) and sizing.advised_pods and sizing.baseline.pods:
            self.least_kept = min(Fraction(1), Fraction(sizing.advised_pods, sizing.baseline.pods))
        self.prefill_speedup = checks.get("prefill_speedup")
        self.shared_tokens = report.sharing.mean_shared_tokens
        self.unique_tokens = report.sharing.mean_unique_tokens
        self.hit_before, self.hit_after = report.hit_rates(of_forecast=forecast is not None)
        self.is_forecast = forecast is not None
        self.cache_tokens = report.fleet.cache_tokens
        self.peak_kv_tokens = _whole(traffic.kv_tokens.p99) if traffic.kv_tokens else None
        self.call_ms = Span(_ms(duration_s.p50), _ms(duration_s.p95)) if duration_s else None


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _ms(time_s: float) -> float:
    return round(time_s * 1000, 3)
