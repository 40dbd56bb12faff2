"""A report as CSV: a row for the whole log, one for each model's fleet, and one for each group."""

import csv
import io

from msgspec.structs import astuple

from picker.analysis.report.schema import Group, Misses, Report

_RATES = ("measured", "predicted", "baseline", "ceiling")
_SAVINGS = (
    *("factor", "miss_cut", "replicas_freed", "replicas_not_bought", "gpus_freed"),
    *("gpu_hours_avoided", "hourly_savings_usd", "annual_replica_hours", "annual_gpu_hours"),
    *("router_cost_usd", "annual_savings_usd", "annual_kwh", "co2_tonnes"),
)
_INPUTS = (
    *("gpu", "gpus_per_replica", "hourly_usd", "replica_hourly_usd", "price_source"),
    *("router_hourly_usd", "gpu_watts", "co2_tonnes_per_gpu", "hours_per_year"),
)
_LIVE = "baseline_hit_rate", "factor", "prefill_s_avoided", "gpu_hours_avoided", "avoided_usd"
_HEADER = (
    *("by", "name", "requests", "prompt_tokens"),
    *(f"hit_rate_{name}" for name in _RATES),
    "coverage",
    *(f"missed_{name}" for name in Misses.__struct_fields__),
    *("factor_simulated", "ttft_p50_s", "ttft_p90_s"),
    # The rest are empty in a group's row.
    *("basis", *_SAVINGS, "replicas_removed", "covered_s", "router_replicas", *_INPUTS),
    *(f"live_{name}" for name in _LIVE),
)
# With the full-width forms, which some spreadsheets also take for the start of a formula.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def render_csv(report: Report) -> str:
    text = io.StringIO()
    # Quotes on all text keep a `;` or a tab from starting a cell of its own.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_HEADER)
    rows = [
        _report_row("all", None, report),
        *(_report_row("fleet", each.model, each) for each in report.models),
        *(_row(report.by or "", group) for group in report.groups),
    ]
    writer.writerows([*map(_cell, row), *[None] * (len(_HEADER) - len(row))] for row in rows)
    return text.getvalue()


def as_text(name: str) -> str:
    """A leading apostrophe makes a spreadsheet show the cell, and not run it."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    # Read with `;` for its separator, as in much of Europe, a row splits inside the quotes too.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part
        for part in name.split(";")
    )


def _report_row(by: str, name: str | None, report: Report) -> list[object]:
    ttft_s = report.traffic.ttft_s
    whole = Group(
        name=name,
        requests=report.outcomes.served,
        prompt_tokens=report.traffic.prompt_tokens,
        hit_rate=report.hit_rate,
        misses=report.misses,
        factor=report.savings.factor,
        ttft_p50_s=ttft_s.p50 if ttft_s else None,
        ttft_p90_s=ttft_s.p90 if ttft_s else None,
    )
    return [
        *_row(by, whole),
        "forecast" if report.forecast else "simulated",
        *(getattr(report.outlook, key) for key in _SAVINGS),
        *(report.savings.replicas_removed, report.covered_s, report.router_replicas),
        *(getattr(report.pricing, key) for key in _INPUTS),
        *(getattr(report.live, key, None) for key in _LIVE),
    ]


def _row(by: str, group: Group) -> list[object]:
    return [
        *(by, group.name, group.requests, group.prompt_tokens),
        *(getattr(group.hit_rate, name) for name in (*_RATES, "coverage")),
        *astuple(group.misses),
        *(group.factor, group.ttft_p50_s, group.ttft_p90_s),
    ]


def _cell(value: object) -> object:
    if isinstance(value, str):
        return as_text(value)
    return round(value, 6) if isinstance(value, float) else value
