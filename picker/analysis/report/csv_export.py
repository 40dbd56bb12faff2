"""A report as CSV: one row for the whole log, and one for each group."""

import csv
import io

from msgspec.structs import astuple

from picker.analysis.report.schema import Group, Misses, Report

_RATES = ("measured", "predicted", "baseline", "ceiling")
_HEADER = (
    *("by", "name", "requests", "prompt_tokens"),
    *(f"hit_rate_{name}" for name in _RATES),
    "coverage",
    *(f"missed_{name}" for name in Misses.__struct_fields__),
    *("factor_simulated", "ttft_p50_s", "ttft_p90_s"),
)
# With the full-width forms, which some spreadsheets also take for the start of a formula.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def render_csv(report: Report) -> str:
    ttft_s = report.traffic.ttft_s
    whole = Group(
        name=None,
        requests=report.outcomes.served,
        prompt_tokens=report.traffic.prompt_tokens,
        hit_rate=report.hit_rate,
        misses=report.misses,
        factor=report.savings.factor,
        ttft_p50_s=ttft_s.p50 if ttft_s else None,
        ttft_p90_s=ttft_s.p90 if ttft_s else None,
    )
    text = io.StringIO()
    # Quotes on all text keep a `;` or a tab from starting a cell of its own.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_HEADER)
    writer.writerow(_row("all", whole))
    writer.writerows(_row(report.by or "", group) for group in report.groups)
    return text.getvalue()


def as_text(name: str) -> str:
    """A leading apostrophe makes a spreadsheet show the cell, and not run it."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    # Read with `;` for its separator, as in much of Europe, a row splits inside the quotes too.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part
        for part in name.split(";")
    )


def _row(by: str, group: Group) -> list[object]:
    rates = [getattr(group.hit_rate, name) for name in (*_RATES, "coverage")]
    figures = (*rates, *astuple(group.misses), group.factor, group.ttft_p50_s, group.ttft_p90_s)
    rounded = [None if figure is None else round(figure, 6) for figure in figures]
    return [by, as_text(group.name or ""), group.requests, group.prompt_tokens, *rounded]
