"""A report as the terminal shows it."""

import datetime
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import asdict, astuple
from rich.console import Console, RenderableType
from rich.text import Text

from picker.analysis.calculators import counted, number, percent, seconds
from picker.analysis.report import (
    LIVE_NOTE,
    LIVE_TITLE,
    Check,
    Need,
    Report,
    Sizing,
    live_statement,
    statement,
)
from picker.cli.analysis.tables import table

_MAX_GROUP_ROWS = 50
_MISSES = {
    "new_content": "New content",
    "evicted": "Evicted from every pod",
    "load_tradeoff": "Held by another pod",
    "wrong_index": "Predicted, but not there",
}


def show_report(report: Report) -> None:
    # Clients chose some of these strings, so none is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    _show(console, report)
    for model in report.models:
        console.print()
        console.rule(Text(f"The fleet of {_text(model.model or '')}"), align="left")
        _show(console, model)


def _show(console: Console, report: Report) -> None:
    for sentence in astuple(report.summary) if report.summary else ():
        console.print(_text(sentence), style="bold")
    console.print(f"\n{_scope(report)}")
    is_forecast = report.forecast is not None
    # The user's own balancer can have gained on the baseline before `cost` routes anything.
    has_saved = not is_forecast or report.savings.prefill_tokens_avoided
    sections: dict[str, Iterable[RenderableType]] = {
        "Forecast for `cost` (simulated, not yet saved)": _forecast(report),
        f"Saved so far, against {report.baseline} (simulated)": (
            _savings(report, of_forecast=False) if has_saved else ()
        ),
        "Findings": (
            f"• {_text(each.problem)} {each.fix}" for each in report.findings if not each.model
        ),
        "Fleet size (simulated)": _sizing(report.sizing) if report.sizing else (),
        "Hit rate": _hit_rate(report),
        "Missed tokens": _misses(report),
        "Your assumptions": _checks([c for c in report.checks if c.assumed is not None]),
        "Inputs for the calculators": _found([c for c in report.checks if c.assumed is None]),
        f"By {report.by}": _groups(report),
        LIVE_TITLE: _live(report),
        "Method and notes": _notes(report),
    }
    for title, section in sections.items():
        if parts := list(section):
            console.print(f"\n{title}", style="bold")
            for part in parts:
                console.print(part)


def _scope(report: Report) -> str:
    outcomes = ", ".join(f"{n:,} {name}" for name, n in asdict(report.outcomes).items() if n)
    start = datetime.datetime.fromtimestamp(report.start, datetime.UTC)
    model = "" if report.model is None else f" for `{report.model}`"
    return _text(
        f"{counted(report.requests, 'request')}{model} under {report.policy}, from "
        f"{start:%Y-%m-%d %H:%M} UTC: {outcomes}."
    )


def _hit_rate(report: Report) -> Iterator[RenderableType]:
    rates = report.hit_rate
    source = {
        "responses": f"from responses, for {percent(rates.coverage)} of tokens",
        "snapshots": f"from pod counters, {percent(rates.snapshot_coverage or 0)} coverage",
        None: "see the notes",
    }[rates.source]
    rows = [
        ("Measured", rates.measured, source),
        ("Predicted", rates.predicted, "by the index, for the pod that served"),
        ("Baseline", rates.baseline, f"simulated: {report.baseline} on the same requests"),
        ("Available", rates.available, "on the best pod"),
        ("Ceiling", rates.ceiling, "with a cache that never evicts"),
    ]
    yield table(("", "", ""), [(a, _known(percent, b), c) for a, b, c in rows], figures=False)


def _misses(report: Report) -> Iterator[RenderableType]:
    total, sharing = sum(astuple(report.misses)), report.sharing
    rows = [
        (_MISSES[name], f"{tokens:,}", percent(tokens / max(total, 1)))
        for name, tokens in asdict(report.misses).items()
    ]
    yield table(("", "", ""), rows)
    if stop := sharing.stop:
        yield (
            f"{percent(stop.request_share)} of prompts stop sharing between tokens "
            f"{stop.from_token:,} and {stop.to_token:,}, where most tokens are lost."
        )
    if sharing.blind_share:
        yield f"{percent(sharing.blind_share)} of tokens were routed with no prompt to match."


def _savings(report: Report, *, of_forecast: bool) -> Iterator[RenderableType]:
    rows = [
        (
            line.label,
            line.figure,
            ("Measured. " if line.basis == "measured" else "") + _text(line.inputs),
        )
        for line in statement(report, of_forecast=of_forecast)
    ]
    if rows:
        yield table(("", "", ""), rows, figures=False)
    if of_forecast == (report.forecast is not None):
        yield from map(_text, report.missing)


def _live(report: Report) -> Iterator[RenderableType]:
    if rows := [(line.label, line.figure, _text(line.inputs)) for line in live_statement(report)]:
        yield table(("", "", ""), rows, figures=False)
        yield LIVE_NOTE


def _forecast(report: Report) -> Iterator[RenderableType]:
    if forecast := report.forecast:
        line = f"Hit rate: {_known(percent, forecast.hit_rate)} on today's pods"
        if forecast.pods and forecast.hit_rate_on_fewest is not None:
            fewest = counted(forecast.pods, "pod")
            line += f", {_known(percent, forecast.hit_rate_on_fewest)} on {fewest}"
        yield line + "."
        yield from _savings(report, of_forecast=True)


def _sizing(sizing: Sizing) -> Iterator[RenderableType]:
    def row(need: Need) -> tuple[str, str, str]:
        pods = (
            _ranged(number, need.pods, need.low, need.high) if need.pods else "none that was tried"
        )
        return need.policy, pods, _known(percent, need.hit_rate)

    yield (
        f"The peak was {number(sizing.peak_rps)} requests a second on "
        f"{counted(sizing.pods, 'pod')}. It is replayed with {percent(sizing.headroom - 1)} "
        "headroom, for a P90 of "
        f"{seconds(sizing.ttft_slo_s)} to first token and {seconds(sizing.tpot_slo_s)} per token "
        f"({sizing.target_source})."
    )
    yield table(("Policy", "Fewest pods", "Hit rate"), [row(sizing.baseline), row(sizing.routed)])
    if sizing.spare_replicas:
        yield f"Replicas that {sizing.baseline.policy} could shed too: {sizing.spare_replicas}."
    if sizing.cheapest_to_lose:
        pods = ", ".join(_text(each.endpoint) for each in sizing.cheapest_to_lose)
        yield (
            f"Cheapest to lose: {pods}. To try it, mark them `cordoned` in the endpoints file, or "
            "on Kubernetes annotate them picker/cordoned=true."
        )


def _checks(checks: list[Check]) -> Iterator[RenderableType]:
    def row(check: Check) -> tuple[str, ...]:
        assumed = _known(percent if check.unit == "share" else number, check.assumed)
        verdict = {True: "yes", False: "NO", None: "cannot tell"}[check.holds]
        return _title(check), assumed, _measured(check), verdict

    if checks:
        yield table(("", "Assumed", "Found", "Holds"), map(row, checks))
    yield from (f"• {c.title}: {c.detail}" for c in checks if c.measured is None)


def _found(checks: list[Check]) -> Iterator[RenderableType]:
    if rows := [(_title(c), _measured(c)) for c in checks if c.measured is not None]:
        yield table(("", ""), rows, figures=False)


def _title(check: Check) -> str:
    return check.title if check.unit == "share" else f"{check.title} ({check.unit})"


def _measured(check: Check) -> str:
    shown = percent if check.unit == "share" else number
    found = _ranged(shown, check.measured, check.low, check.high)
    return (
        found if check.measured is None or check.basis == "measured" else f"{found}, {check.basis}"
    )


def _groups(report: Report) -> Iterator[RenderableType]:
    if not report.groups:
        return
    rows = []
    for group in report.groups[:_MAX_GROUP_ROWS]:
        rates = group.hit_rate
        shares = (rates.measured, rates.predicted, rates.baseline, rates.ceiling, group.factor)
        name = "(none)" if group.name is None else _text(group.name)
        rows.append(
            (name, f"{group.requests:,}", *("-" if s is None else percent(s) for s in shares))
        )
    yield table(("", "Requests", "Measured", "Predicted", "Baseline*", "Ceiling", "Factor*"), rows)
    hidden = len(report.groups) - len(rows)
    yield "* Simulated." + (f" --csv and --json have {hidden:,} more rows." if hidden else "")


def _notes(report: Report) -> Iterator[RenderableType]:
    yield from (f"• {_text(note)}" for note in report.notes)
    if replay := report.replay:
        yield (
            f"• {replay.method} Pod speeds: {replay.profile}. The replay hits "
            f"{_known(percent, replay.hit_rate)} where the log has "
            f"{_known(percent, replay.logged_hit_rate)}."
        )


def _known(shown: Callable[[Any], str], value: float | None) -> str:
    return "unknown" if value is None else shown(value)


def _ranged(
    shown: Callable[[Any], str], value: float | None, low: float | None, high: float | None
) -> str:
    if value is None or low is None or high is None or shown(low) == shown(high):
        return _known(shown, value)
    return f"{shown(value)} ({shown(low)} to {shown(high)})"


def _text(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)
