from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from picker._errors import InputError
from picker.analysis.calculators.assumptions import Assumptions
from picker.analysis.calculators.numbers import NOT_NEGATIVE, POSITIVE, SHARE
from picker.analysis.calculators.profiles import PROFILES, Profile, read_profile
from picker.analysis.report.build import Progress, build_report
from picker.analysis.report.csv_export import render_csv
from picker.analysis.report.options import BASELINES, MemoryBudget, Options
from picker.analysis.report.schema import Dimension
from picker.cli.analysis.report_output import show_report
from picker.cli.options import PATH, assumption_options, number_option
from picker.cli.output import json_option, progress_bar

_DEFAULTS = Options()
_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("log_dirs", metavar="LOG_DIR...", nargs=-1, required=True, type=PATH)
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
@click.option("--html", "html_file", type=_OUTPUT, help="Also write the report as one page.")
@click.option("--csv", "csv_file", type=_OUTPUT, help="Also write the totals and the breakdown.")
@json_option
@number_option("--ttft-slo", POSITIVE, "Target for P90 seconds to first token.  [default: 2]")
@number_option("--tpot-slo", POSITIVE, "Target for P90 seconds per output token.  [default: 0.06]")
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
    assumptions: Assumptions,
    **flags: Any,
) -> None:
    """What routing saved, why the other tokens missed, and which replicas can go.

    Give the decision logs of all replicas of one pool.
    """
    options = _options(assumptions, **flags)
    for path in filter(None, (html_file, csv_file)):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    with progress_bars() as progress:
        result = build_report(log_dirs, options, progress)
    if html_file:
        from picker.analysis.pages.report_page import render_report

        _write(html_file, render_report(result))
    if csv_file:
        _write(csv_file, render_csv(result))
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        show_report(result)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    with progress_bar() as bars:
        bar = bars.add_task("Reading the log", total=None)
        yield lambda stage, done: bars.update(bar, description=stage, completed=done, total=1.001)


def _options(
    assumptions: Assumptions,
    *,
    ttft_slo: float | None,
    tpot_slo: float | None,
    profile: str | None,
    router_hourly: float,
    gpu_gb: float | None,
    weights: float | None,
    peak_kv: float | None,
    **same_names: Any,
) -> Options:
    memory = MemoryBudget(gpu_gb, weights, peak_kv) if gpu_gb and weights and peak_kv else None
    if memory is None and (gpu_gb or weights or peak_kv):
        raise InputError("a KV budget takes all of --gpu-gb, --weights and --peak-kv")
    return Options(
        assumptions=assumptions,
        ttft_slo_s=ttft_slo,
        tpot_slo_s=tpot_slo,
        profile=None if profile is None else _profile(profile),
        router_hourly_usd=router_hourly,
        memory=memory,
        **same_names,
    )


def _profile(name: str) -> Profile:
    if name.lower() in PROFILES:
        return PROFILES[name.lower()]
    if not Path(name).is_file():
        raise InputError(f"unknown profile {name!r}; give {', '.join(PROFILES)} or a YAML file")
    return read_profile(Path(name))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote {path}", err=True)
