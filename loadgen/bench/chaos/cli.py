"""`picker-loadgen bench chaos`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen import options
from loadgen.bench.chaos.faults import FAULTS
from loadgen.bench.chaos.run import ChaosResult, Plan, run_chaos
from loadgen.bench.chaos.verdicts import MAX_FIRST_BYTE_S, MAX_POINTS_LOST, MAX_RECOVERY_S
from loadgen.stack import require_linux, scratch_folder
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy

_CLAIMS = {
    "no_other_failure": "No failure that a router could prevent",
    "no_body_altered": "No body altered",
    "counts_at_zero": "Every count back at zero",
    "one_record_each": "One record for each request that a surviving replica handled",
    "hit_rate_recovers": (
        f"Hit rate back within {100 * MAX_POINTS_LOST:g} points in {MAX_RECOVERY_S:g} s"
    ),
    "no_healthy_pod_ejected": "No pod ejected for a bad client, or for being full",
    "no_wait_for_slow_picker": (
        f"Behind our Envoy, no first byte over {MAX_FIRST_BYTE_S:g} s under a slow picker"
    ),
    "none_logged_as_cut": "No finished request logged as cut by a slow picker",
}


@click.command()
@click.option(
    "--requests", type=click.IntRange(1, 2_000_000), default=100_000, help="At least this many."
)
@click.option("--rate", "rate_rps", type=click.IntRange(10, 5000), default=160, help="Per second.")
@click.option("--chats", type=click.IntRange(16, 10_000), default=320, help="Open at a time.")
@click.option("--pods", type=click.IntRange(2, 16), default=4, help="A process each.")
@click.option(
    "--replicas", type=click.IntRange(2, 9), default=3, help="In turn: --listen, sidecar, gateway."
)
@click.option(
    "--fault",
    "faults",
    type=click.Choice(list(FAULTS)),
    multiple=True,
    help="Only this fault. Repeatable. Each happens at least once.",
)
@click.option(
    "--fault-seconds", "fault_s", type=options.POSITIVE, default=6.0, help="Mean length of a fault."
)
@click.option("--seed", type=int, default=0, help="Of the faults, their targets and the text.")
@click.option("--keep", is_flag=True, help="Keep the logs and each process's output.")
@json_option
def chaos(faults: tuple[str, ...], keep: bool, as_json: bool, **flags: Any) -> None:
    """Break simulated pods and picker replicas under load. Exits 1 unless every verdict holds."""
    if flags["fault_s"] > MAX_RECOVERY_S:
        raise click.BadParameter(f"at most {MAX_RECOVERY_S:g}", param_hint="--fault-seconds")
    require_linux()
    find_envoy()  # say that it is missing before starting anything
    plan = Plan(faults=faults or tuple(FAULTS), **flags)
    with _folder(keep) as folder, progress_bar() as progress:
        bar = progress.add_task("Breaking things", total=plan.requests)
        result = run_chaos(plan, folder, lambda sent: progress.update(bar, completed=sent))
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    click.get_current_context().exit(0 if result.ok else 1)


@contextmanager
def _folder(keep: bool) -> Iterator[Path]:
    if keep:
        click.echo(f"Keeping files in {(name := mkdtemp(prefix='picker-'))}", err=True)
        yield Path(name)
    else:
        with scratch_folder() as folder:
            yield folder


def _show(result: ChaosResult) -> None:
    plan, console = result.plan, Console(highlight=False, markup=False)
    table = Table(
        title=f"{result.requests:,} requests, {plan.replicas} replicas, {plan.pods} simulated pods",
        caption=f"Calm hit rate {result.calm_hit_rate:.1%}; {result.repeated_share:.1%} of tokens "
        f"repeat. {sum(result.aborted.values()):,} clients hung up. "
        f"{result.duration_s:.0f} s on {result.cores_used:.2f} cores.",
    )
    table.add_column("Fault")
    for title in ("Times", "Failed", "Over 2 s", "Slowest recovery"):
        table.add_column(title, justify="right")
    for name in FAULTS:
        if not (times := [each for each in result.faults if each.fault == name]):
            continue
        recoveries = [each.recovery_s for each in times if each.recovery_s is not None]
        table.add_row(
            name,
            str(len(times)),
            f"{sum(each.failed for each in times):,}",
            f"{sum(each.slow for each in times):,}",
            f"{max(recoveries):.1f} s" if len(recoveries) == len(times) else "none",
        )
    console.print(table)
    for name, verdict in (result.verdicts | result.checks).items():
        console.print(f"{_CLAIMS[name]}: {'holds' if verdict.holds else 'FAILS'}")
        for example in verdict.examples:
            console.print(f"  {example}")
        if unshown := verdict.breaches - len(verdict.examples):
            console.print(f"  and {unshown:,} more")
