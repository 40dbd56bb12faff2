"""The report as one HTML file that runs no script and fetches nothing."""

import base64
import hashlib
from typing import Any

from markupsafe import Markup

from picker.analysis.calculators import number, percent, seconds
from picker.analysis.pages.drawing import LineChart, Series, line_chart
from picker.analysis.pages.rendering import render, static_text, utc
from picker.analysis.report import Report


def render_report(report: Report, *, simulated_pods: bool = False) -> str:
    """The report's page. A log cannot show that its pods were simulated, so the caller says."""
    style = static_text("page.css")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    values = report_values(report) | {"simulated_pods": simulated_pods}
    return render("mailed.html", style=Markup(style), style_hash=digest, **values)


def report_values(report: Report) -> dict[str, Any]:
    return {
        "report": report,
        "savings": report.forecast.savings if report.forecast else report.savings,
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
