"""The report as one HTML file that runs no script and fetches nothing."""

import base64
import hashlib
from typing import Any

from markupsafe import Markup

from picker.calculators._wording import number, percent, seconds
from picker.report._model import Report, Sizing
from picker.report.pages._drawing import LineChart, Series, line_chart
from picker.report.pages._templates import render, static_text, utc

_MAX_SIZE_TICKS = 8


def render_report(report: Report, *, simulated_pods: bool = False) -> str:
    """A log cannot show that its pods were simulated, so whoever ran them must say so."""
    style = static_text("page.css")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    values = report_values(report) | {"simulated_pods": simulated_pods}
    return render("mailed.html", style=Markup(style), style_hash=digest, **values)


def report_values(report: Report) -> dict[str, Any]:
    return {
        "report": report,
        "savings": report.forecast.savings if report.forecast else report.savings,
        "sizing_chart": _sizing_chart(report.sizing) if report.sizing else None,
        "time_charts": _time_charts(report) if len(report.series) > 1 else [],
    }


def _time_charts(report: Report) -> list[LineChart]:
    def series(name: str, tone: str, field: str) -> Series:
        return Series(name, tone, [(each.time, getattr(each, field)) for each in report.series])

    first, last = report.series[0].time, report.series[-1].time
    span_s = last - first
    pattern = "%H:%M:%S" if span_s < 600 else "%H:%M" if span_s < 86400 else "%d %b %H:%M"
    ticks = [(time, utc(time, pattern)) for time in (first, (first + last) / 2, last)]
    hits = [
        series("Ceiling", "limit", "ceiling"),
        series("Predicted", "other", "predicted"),
        series("Measured", "main", "measured"),
    ]
    waits = [
        series("90th percentile", "other", "ttft_p90_s"),
        series("Median", "main", "ttft_p50_s"),
    ]
    charts = (
        line_chart("Hit rate", hits, ticks, percent, top=1),
        line_chart("Wait for the first token", waits, ticks, seconds),
        line_chart("Requests a second", [series("Requests", "main", "rps")], ticks, number),
        line_chart("Replicas in the pool", [series("Replicas", "main", "pods")], ticks, number),
    )
    return [chart for chart in charts if chart]


def _sizing_chart(sizing: Sizing) -> LineChart | None:
    sizes = sorted({trial.pods for trial in sizing.trials})
    if len(sizes) < 2:
        return None
    lines = {
        sizing.baseline.policy: (f"With {sizing.baseline.policy}", "other"),
        sizing.routed.policy: ("With routing", "main"),
    }
    trials = sorted(sizing.trials, key=lambda trial: trial.pods)
    series = [
        Series(name, tone, [(t.pods, t.ttft_p90_s) for t in trials if t.policy == policy])
        for policy, (name, tone) in lines.items()
    ]
    target = Series(
        "Target", "limit", [(size, sizing.ttft_slo_s) for size in (sizes[0], sizes[-1])]
    )
    step = 1 + (sizes[-1] - sizes[0]) // _MAX_SIZE_TICKS
    ticks = [*range(sizes[0], sizes[-1] - step + 1, step), sizes[-1]]
    # An overloaded fleet waits without bound, which would flatten the part that matters.
    return line_chart(
        "Wait for the first token (90th percentile), by number of replicas",
        [target, *series],
        [(size, str(size)) for size in ticks],
        seconds,
        top=3 * sizing.ttft_slo_s,
        dotted=True,
    )
