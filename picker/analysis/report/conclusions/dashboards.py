"""The live estimates as lines of text, under the names that the Grafana panels have."""

from picker.analysis.calculators import number, percent, price, seconds
from picker.analysis.report.conclusions.lines import Line
from picker.analysis.report.schema import Report

LIVE_TITLE = "Live estimates, as on the dashboards"
LIVE_NOTE = (
    "Each router compared its requests with round robin as they ended. The replay sees all routers "
    "and leaves out the cold start, so plan by the figures above."
)


def live_statement(report: Report) -> list[Line]:
    """A line for each figure that is known."""
    if not (live := report.live):
        return []
    priced = [each for each in report.models or [report] if each.pricing.price_inputs]
    inputs = " ".join(
        (f"`{each.model}`: " if report.models else "") + f"At {each.pricing.price_inputs}."
        for each in priced
    )
    figures = (
        ("baseline_hit_rate", "Live baseline hit rate", percent, ""),
        ("factor", "Live work avoided", percent, "Of all prefill and decode work."),
        ("prefill_s_avoided", "Live prefill time avoided", seconds, "Of one replica."),
        ("gpu_hours_avoided", "Live GPU-hours avoided", number, ""),
        ("avoided_usd", "Live worth of that time", price, f"{inputs} Saved only if replicas go."),
    )
    return [
        Line(f"live_{key}", label, write(value), "simulated", about)
        for key, label, write, about in figures
        if (value := getattr(live, key)) is not None
    ]
