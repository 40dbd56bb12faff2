"""`picker report`: its flags, and the report as the terminal shows it."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
from msgspec.structs import asdict, astuple
from rich.console import Console, RenderableType
from rich.text import Text

from picker.analysis.calculators import (
    NOT_NEGATIVE,
    POSITIVE,
    PROFILES,
    SHARE,
    Profile,
    counted,
    number,
    percent,
    read_profile,
    seconds,
    usd,
)
from picker.analysis.report import (
    BASELINES,
    Check,
    Dimension,
    MemoryBudget,
    Need,
    Options,
    Report,
    Savings,
    Sizing,
    build_report,
    render_csv,
)
from picker.cli.analysis.cluster_logs import log_sources
from picker.cli.analysis.tables import table
from picker.cli.options import OUTPUT_FILE, assumption_options, number_option
from picker.cli.output import json_option, progress_bar, write_file
from picker.errors import InputError

_DEFAULTS = Options()
_MAX_GROUP_ROWS = 50
_MISSES = {
    "new_content": "New content",
    "evicted": "Evicted from every pod",
    "load_tradeoff": "Held by another pod",
    "wrong_index": "Predicted, but not there",
}


@click.command()
@log_sources
@click.option(
    "--baseline",
    type=click.Choice(BASELINES, case_sensitive=False),
    default=_DEFAULTS.baseline,
    show_default=True,
    help="The balancer that you had, or have.",
)
@click.option(
    "--by", type=click.Choice(get_args(Dimension), case_sensitive=False), help="Add a breakdown."
)
@click.option("--html", "html_file", type=OUTPUT_FILE, help="Also write the report as one page.")
@click.option(
    "--csv", "csv_file", type=OUTPUT_FILE, help="Also write the totals and the breakdown."
)
@json_option
@number_option(
    "--ttft-slo", POSITIVE, "Target for P90 seconds to first token.  [default: 2]", "ttft_slo_s"
)
@number_option(
    "--tpot-slo",
    POSITIVE,
    "Target for P90 seconds per output token.  [default: 0.06]",
    "tpot_slo_s",
)
@click.option(
    "--profile",
    help=f"Pod constants: {', '.join(PROFILES)} or a YAML file.  [default: fitted to the log]",
)
@click.option(
    "--replay-requests",
    type=click.IntRange(0, 1_000_000),
    metavar="N",
    default=_DEFAULTS.replay_requests,
    show_default=True,
    help="The most requests in one replay. A large fleet needs more; 0 simulates nothing.",
)
@click.option("--gpu", default=_DEFAULTS.gpu, show_default=True, help="Prices the savings.")
@click.option("--model-size", default=_DEFAULTS.model_size, show_default=True, help="Likewise.")
@number_option(
    "--router-hourly",
    NOT_NEGATIVE,
    "Dollars an hour for one router replica.",
    "router_hourly_usd",
    default=str(_DEFAULTS.router_hourly_usd),
)
@click.option("--workload", default=_DEFAULTS.workload, show_default=True, help="Preset to check.")
@number_option(
    "--shared-share", SHARE, "Assumed, to check.", default=f"{_DEFAULTS.shared_share:.3f}"
)
@number_option("--gpu-gb", POSITIVE, "GPU memory of one replica, for a KV budget to check.")
@number_option("--weights", POSITIVE, "GB of weights in that budget.")
@number_option("--peak-kv", POSITIVE, "GB of KV per user in that budget.")
@assumption_options()
def report(
    log_dirs: tuple[Path, ...],
    html_file: Path | None,
    csv_file: Path | None,
    as_json: bool,
    profile: str | None,
    **flags: Any,
) -> None:
    """What routing saved, why the other tokens missed, and which replicas can go.

    Give the decision logs of all replicas of one pool.
    """
    sizes = [flags.pop(name) for name in ("gpu_gb", "weights", "peak_kv")]
    if any(sizes) and not all(sizes):
        raise InputError("a KV budget takes all of --gpu-gb, --weights and --peak-kv")
    memory = MemoryBudget(*sizes) if all(sizes) else None
    options = Options(
        memory=memory, profile=None if profile is None else _profile(profile), **flags
    )
    for path in filter(None, (html_file, csv_file)):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    result = read_report(log_dirs, options)
    if html_file:
        from picker.analysis.pages import render_report

        write_file(html_file, render_report(result))
        click.echo(f"Wrote {html_file}", err=True)
    if csv_file:
        write_file(csv_file, render_csv(result))
        click.echo(f"Wrote {csv_file}", err=True)
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        show_report(result)


def read_report(log_dirs: Sequence[Path], options: Options) -> Report:
    """Builds a report behind a progress bar."""
    with progress_bar() as bars:
        bar = bars.add_task("Reading the log", total=None)

        def show(stage: str, done: float) -> None:
            bars.update(bar, description=stage, completed=done, total=1.001)

        return build_report(log_dirs, options, show)


def _profile(name: str) -> Profile:
    if name.lower() in PROFILES:
        return PROFILES[name.lower()]
    if not Path(name).is_file():
        raise InputError(f"unknown profile {name!r}; give {', '.join(PROFILES)} or a YAML file")
    return read_profile(Path(name))


def show_report(report: Report) -> None:
    # Clients chose some of these strings, so none is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_headline(report))
    sections = {
        "Hit rate": _hit_rate(report),
        "Missed tokens": _misses(report),
        "Findings": (f"• {_text(each.problem)} {each.fix}" for each in report.findings),
        f"Saved so far, against {report.baseline} (simulated)": _savings(report, report.savings),
        "Forecast for `cost` (simulated, not yet saved)": _forecast(report),
        "Fleet size (simulated)": _sizing(report.sizing) if report.sizing else iter(()),
        "Assumptions": _checks(report),
        f"By {report.by}": _groups(report),
        "Notes": _notes(report),
    }
    for title, section in sections.items():
        if parts := list(section):
            console.print(f"\n{title}", style="bold")
            for part in parts:
                console.print(part)


def _headline(report: Report) -> Text:
    outcomes = ", ".join(f"{n:,} {name}" for name, n in asdict(report.outcomes).items() if n)
    start = datetime.datetime.fromtimestamp(report.start, datetime.UTC)
    return Text.assemble(
        (f"{counted(report.requests, 'request')} under {_text(report.policy)}", "bold"),
        f": {outcomes}\nFrom {start:%Y-%m-%d %H:%M} UTC, for {seconds(report.end - report.start)}",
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
            f"{stop.from_token:,} and {stop.to_token:,}, the stop that costs most."
        )
    yield f"Routed blind: {_known(percent, sharing.blind_share)} of tokens."


def _savings(report: Report, savings: Savings) -> Iterator[RenderableType]:
    rows = []
    if savings.prefill_tokens_avoided is not None:
        factor = _ranged(percent, savings.factor, savings.factor_low, savings.factor_high)
        avoided = (
            f"{savings.prefill_tokens_avoided:,} tokens, {number(savings.prefill_s_avoided or 0)} "
            f"replica-seconds: {_known(percent, savings.prefill_factor)} of prefill and "
            f"{factor} of all work"
        )
        rows.append(("Prefill avoided", avoided))
    freed = (savings.replicas_freed, savings.replicas_freed_low, savings.replicas_freed_high)
    if savings.replicas_freed and (not_bought := savings.replicas_not_bought):
        rows += [
            ("Could go from today's fleet", number(savings.replicas_freed - not_bought)),
            ("Did not have to buy", number(not_bought)),
            ("Replicas saved in all", _ranged(number, *freed)),
        ]
    else:
        rows.append(("Replicas that could go", _ranged(number, *freed)))
    if savings.annual_savings_usd is not None:
        pricing = report.pricing
        worth = (
            f"{savings.gpus_freed} × {pricing.gpu} ({pricing.model_size}): "
            f"{usd(savings.annual_savings_usd)} a year after {usd(savings.router_cost_usd or 0)} "
            f"for the router, and {number(savings.co2_tonnes or 0)} t of CO₂"
        )
        rows.append(("  worth", worth))
    if savings is report.savings:
        rows.append(("Replicas removed", f"{_known(number, savings.replicas_removed)} (measured)"))
    yield table(("", ""), rows, figures=False)


def _forecast(report: Report) -> Iterator[RenderableType]:
    if forecast := report.forecast:
        line = f"Hit rate: {_known(percent, forecast.hit_rate)} on today's pods"
        if forecast.pods:
            fewest = counted(forecast.pods, "pod")
            line += f", {_known(percent, forecast.hit_rate_on_fewest)} on {fewest}"
        yield line + "."
        yield from _savings(report, forecast.savings)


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
        yield f"Cheapest to lose: {pods}. To try it, mark them `cordoned` in the endpoints file."


def _checks(report: Report) -> Iterator[RenderableType]:
    def row(check: Check) -> tuple[str, ...]:
        shown = percent if check.unit == "share" else number
        title = check.title if check.unit == "share" else f"{check.title} ({check.unit})"
        found = _ranged(shown, check.measured, check.low, check.high)
        if check.measured is not None and check.basis != "measured":
            found += f", {check.basis}"
        verdict = {True: "yes", False: "NO", None: "-"}[check.holds]
        return title, "-" if check.assumed is None else shown(check.assumed), found, verdict

    yield table(("", "Assumed", "Found", "Holds"), map(row, report.checks))
    for check in report.checks:
        if check.holds is None:
            yield f"• {check.title}: {check.detail}"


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
            f"• {replay.method} Pod constants: {replay.profile}. The replay hits "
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
