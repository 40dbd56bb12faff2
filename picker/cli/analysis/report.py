"""`picker report`, and the flags that `picker ui` shares with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from picker.analysis.calculators import (
    NOT_NEGATIVE,
    POSITIVE,
    PROFILES,
    SHARE,
    Profile,
    read_profile,
)
from picker.analysis.report import (
    BASELINES,
    Dimension,
    MemoryBudget,
    Options,
    Report,
    When,
    build_report,
    parse_when,
    render_csv,
)
from picker.cli.analysis.cluster_logs import log_sources
from picker.cli.analysis.hardware import PRICE_FLAGS, hardware_options
from picker.cli.analysis.report_text import show_report
from picker.cli.help import Command
from picker.cli.options import (
    ASSUMPTIONS_SECTION,
    OUTPUT_FILE,
    assumption_options,
    number_option,
    stacked,
)
from picker.cli.output import json_option, progress_bar, write_file
from picker.errors import InputError

_DEFAULTS = Options()


def _when(_: click.Context, option: click.Parameter, text: str | None) -> When | None:
    return None if text is None else parse_when(option.opts[0], text)


REPORT_SECTIONS = {
    "Which requests": "--since --until --model",
    "Output": "--html --csv --by",
    "Prices": f"{PRICE_FLAGS} --router-hourly",
    "The comparison and the forecast": "--baseline --ttft-slo --tpot-slo --profile "
    "--replay-requests",
    "Logs on Kubernetes": "--namespace --release --context --kubeconfig --save-logs",
    "Your assumptions, to check against the log": "--workload --shared-share --gpu-gb --weights "
    "--peak-kv",
    **ASSUMPTIONS_SECTION,
}

report_options = stacked(
    click.option(
        "--since",
        metavar="TIME",
        callback=_when,
        help="Start here: ISO 8601 (UTC if it has no zone), Unix seconds or milliseconds, "
        "or an age such as 24h.",
    ),
    click.option("--until", metavar="TIME", callback=_when, help="Stop before this time."),
    click.option(
        "--model",
        "models",
        metavar="NAME",
        multiple=True,
        help="Only the requests for this model. Can be repeated.",
    ),
    click.option(
        "--baseline",
        type=click.Choice(BASELINES, case_sensitive=False),
        default=_DEFAULTS.baseline,
        show_default=True,
        help="The load balancer that savings are measured against.",
    ),
    click.option(
        "--by",
        type=click.Choice(get_args(Dimension), case_sensitive=False),
        help="Also break the figures down by this, in up to 1,000 rows.",
    ),
    number_option(
        "--ttft-slo",
        POSITIVE,
        "Target for P90 seconds to first token.  [default: the log's, or else 2]",
        "ttft_slo_s",
    ),
    number_option(
        "--tpot-slo",
        POSITIVE,
        "Target for P90 seconds per output token.  [default: the log's, or else 0.06]",
        "tpot_slo_s",
    ),
    click.option(
        "--profile",
        help=f"The pods' speed: {', '.join(PROFILES)} or a YAML file.  "
        "[default: fitted to the log]",
    ),
    click.option(
        "--replay-requests",
        type=click.IntRange(0, 1_000_000),
        metavar="N",
        default=_DEFAULTS.replay_requests,
        show_default=True,
        help="The most requests in one replay. A large fleet needs more; 0 simulates nothing.",
    ),
    hardware_options(),
    number_option(
        "--router-hourly",
        NOT_NEGATIVE,
        "Dollars an hour for one replica of the picker.",
        "router_hourly_usd",
        default=str(_DEFAULTS.router_hourly_usd),
    ),
    click.option("--workload", help="A preset of `picker savings`, to check against the log."),
    number_option("--shared-share", SHARE, "The share of a prompt that you assume is shared."),
    number_option("--gpu-gb", POSITIVE, "GPU memory of one replica, for a KV budget to check."),
    number_option("--weights", POSITIVE, "GB of weights in that budget."),
    number_option("--peak-kv", POSITIVE, "GB of KV per user in that budget."),
    assumption_options(),
)


@click.command(
    cls=Command,
    example="picker report log --html report.html\n"
    "picker report log --hourly 2.50 --gpus-per-replica 4",
    sections=REPORT_SECTIONS,
)
@log_sources
@click.option("--html", "html_file", type=OUTPUT_FILE, help="Also write the report as one page.")
@click.option(
    "--csv", "csv_file", type=OUTPUT_FILE, help="Also write the totals and the breakdown."
)
@json_option
@report_options
def report(
    log_dirs: tuple[Path, ...],
    html_file: Path | None,
    csv_file: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Report what routing saved, why tokens missed, and how many pods can go.

    Give the decision logs of all the pickers of one pool. Each model is sized as its own fleet.
    Dollars need a price or a GPU, and yearly figures need a day of log.
    """
    options = options_from(**flags)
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


def options_from(profile: str | None, **flags: Any) -> Options:
    """The values of `report_options`, checked."""
    del flags["model_size"]  # It is in `hardware` too.
    sizes = [flags.pop(name) for name in ("gpu_gb", "weights", "peak_kv")]
    if any(sizes) and not all(sizes):
        raise InputError("a KV budget takes all of --gpu-gb, --weights and --peak-kv")
    memory = MemoryBudget(*sizes) if all(sizes) else None
    options = Options(
        memory=memory, profile=None if profile is None else _profile(profile), **flags
    )
    options.check()
    return options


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
