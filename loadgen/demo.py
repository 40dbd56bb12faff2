"""`picker-loadgen demo`."""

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
from picker.cli import json_option
from picker.envoy import find_envoy
from picker.errors import InputError

POLICIES = ("round-robin", "cost")

_TTFT_SLO_S, _TPOT_SLO_S = 2.0, 0.06
# The shortest run that fills the caches, which the report needs before it will name a saving.
_DEMO_TRAFFIC = {"workload": "aws", "duration": 150.0, "warm_up": 0.5}


@click.command()
@traffic_options(EVEN_FLEETS)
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
@json_option
def demo(
    time_scale: float,
    profile: str,
    cache_tokens: int,
    block_size: int,
    page: Path,
    as_json: bool,
    **traffic_flags: Any,
) -> int:
    """Compare round robin with the `cost` rule: real Envoy, the picker and simulated pods.

    With neither --workload nor --trace, it plays 150 s of `aws` and scores the second half.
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
        closing = _write_report(logs / "cost", page, time_scale)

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
    click.echo(closing, err=True)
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
    return f"What the `cost` run saved, and why it missed: {page.resolve()}"
