"""`picker-loadgen demo`."""

import shutil
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource
from rich.console import Console

from loadgen import options
from loadgen.client import (
    EVEN_FLEETS,
    ClientSettings,
    choose_traffic,
    play_and_summarise,
    summary_table,
    timing_notes,
    traffic_options,
    workload_ceilings,
)
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import running_stack, scaled_pod_flags, scratch_folder
from picker.cli import Command, json_option
from picker.envoy import find_envoy
from picker.errors import InputError
from picker.records import DECISION_SUFFIX, SNAPSHOT_SUFFIX

POLICIES = ("round-robin", "cost")

_TTFT_SLO_S, _TPOT_SLO_S = 2.0, 0.06
# The shortest run that fills the caches, which the report needs before it will name a saving.
_DEMO_TRAFFIC = {"workload": "aws", "duration": 150.0, "warm_up": 0.5}


@click.command(
    cls=Command,
    example="picker-loadgen demo\npicker-loadgen demo --workload agents --pods 4",
    sections=options.TRAFFIC_SECTIONS | {"Output": "--html --decision-log --json"},
)
@traffic_options(EVEN_FLEETS, default=str(_DEMO_TRAFFIC["workload"]))
@click.option(
    "--time-scale", type=options.POSITIVE, default=10.0, help="Times faster than real time."
)
@options.profile_option
@options.cache_option
@options.block_option
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="demo-report.html",
    help="Where to write the report on the `cost` run.",
)
@click.option(
    "--decision-log",
    "log_dir",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    default="demo-log",
    help="Where to keep the decision log of the `cost` run. It replaces the last demo's.",
)
@json_option
def demo(
    time_scale: float,
    profile: str,
    cache_tokens: int,
    block_size: int,
    page: Path,
    log_dir: Path,
    as_json: bool,
    **traffic_flags: Any,
) -> int:
    """Compare the picker with round robin, through real Envoy to simulated pods.

    By default it sends 150 s of the workload `aws`, and scores the second half. The defaults shown
    for --duration and --warm-up apply once you give --workload or --trace. Exits 1 if any request
    fails.
    """
    traffic = choose_traffic(**_with_demo_defaults(traffic_flags))
    find_envoy()  # say that it is missing before starting anything
    pod_flags = [
        *scaled_pod_flags(time_scale),
        f"--profile={profile}",
        f"--cache-tokens={cache_tokens}",
        f"--block-size={block_size}",
    ]
    client = ClientSettings(model=DEFAULT_MODEL, time_scale=time_scale, seed=traffic_flags["seed"])

    pods, summaries = len(traffic.pods), {}
    with scratch_folder() as logs:
        for policy in POLICIES:
            flags = [f"--policy={policy}", f"--decision-log={logs}/{policy}"]
            with running_stack(pods, pod_flags, flags) as (_, picker):
                took_s = traffic.requests[-1].arrival_s / time_scale
                click.echo(
                    f"{policy}: {len(traffic.requests):,} requests through Envoy to {pods} "
                    f"simulated pods with empty caches, for {took_s:.0f} s",
                    err=True,
                )
                summaries[policy] = play_and_summarise(picker.url, traffic, client, policy)
        report_note = _write_report(logs / "cost", page, time_scale)
        log_note = _keep_log(logs / "cost", log_dir)

    ceiling = workload_ceilings(traffic, cache_tokens=cache_tokens, block_size=block_size)
    if as_json:
        head = {"workload": traffic.name, "simulated": True, "pods": pods, "time_scale": time_scale}
        click.echo(
            msgspec.json.encode(head | {"ceiling": ceiling._asdict(), "policies": summaries})
        )
    else:
        console = Console(highlight=False)
        title = f"\nSimulated: `{traffic.name}` on {pods} pods of {profile}"
        console.print(summary_table(title, summaries, ceiling))
        console.print("Pod speeds are estimates, not GPU measurements.")
        for note in timing_notes(time_scale, summaries.values()):
            console.print(note)
    click.echo(f"{report_note}\n{log_note}", err=True)
    return 1 if any(summary.errors for summary in summaries.values()) else 0


def _with_demo_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    if flags["workload"] or flags["trace"]:
        return flags
    source_of = click.get_current_context().get_parameter_source
    unset = {name for name in flags if source_of(name) is ParameterSource.DEFAULT}
    return flags | {name: value for name, value in _DEMO_TRAFFIC.items() if name in unset}


def _write_report(log_dir: Path, page: Path, time_scale: float) -> str:
    """Returns what to tell the user. A report that cannot be made does not fail the demo."""
    from picker.analysis.pages import render_report
    from picker.analysis.report import Options, build_report

    # The log's clock ran faster, so its latency targets must too.
    targets = Options(ttft_slo_s=_TTFT_SLO_S / time_scale, tpot_slo_s=_TPOT_SLO_S / time_scale)
    try:
        report = build_report([log_dir], targets)
        page.write_text(render_report(report, simulated_pods=True), encoding="utf-8")
    except (InputError, OSError) as error:
        return f"No report was written: {error}"
    return f"What the `cost` run saved, and why it missed: {page}"


def _keep_log(written: Path, kept: Path) -> str:
    """Returns what to tell the user. The fixed names replace the last demo's log, and no other."""
    try:
        kept.mkdir(parents=True, exist_ok=True)
        for suffix in (DECISION_SUFFIX, SNAPSHOT_SUFFIX):
            with (kept / f"demo{suffix}").open("wb") as whole:
                for path in sorted(written.rglob(f"*{suffix}")):
                    with path.open("rb") as part:
                        shutil.copyfileobj(part, whole)
    except OSError as error:
        return f"The decision log was not kept: {error}"
    return f"Its decision log, for `picker explain` and `picker report`: {kept}"
