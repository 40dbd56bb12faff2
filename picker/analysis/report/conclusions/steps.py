"""Fills in a report's prices, verdicts, totals and summary."""

from msgspec.structs import replace

from picker.analysis.report.conclusions.lines import what_is_missing
from picker.analysis.report.conclusions.money import pricing_for, with_money
from picker.analysis.report.conclusions.summary import summarise
from picker.analysis.report.conclusions.totals import with_totals
from picker.analysis.report.conclusions.verdicts import judge
from picker.analysis.report.options import Options
from picker.analysis.report.schema import Report


def conclude(report: Report, options: Options) -> Report:
    """The report under these prices and assumptions, in place of any that it had."""
    if report.models:
        models = [conclude(each, options) for each in report.models]
        report = with_totals(replace(report, models=models))
    report = replace(report, pricing=pricing_for(report, options), checks=judge(report, options))
    report = with_money(report)
    return replace(report, summary=summarise(report), missing=what_is_missing(report))
