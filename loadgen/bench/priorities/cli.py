"""`picker-loadgen bench priorities`."""

from typing import Any

import click
import msgspec

from loadgen.bench.priorities.measure import (
    MAX_SLOWDOWN,
    MIN_FAIR_SHARE,
    TRIALS,
    Measured,
    Plan,
    measure,
)
from loadgen.options import POSITIVE
from picker.cli import json_option, print_notes, print_table, progress_bar

_NOTICEABLY_LATE_S = 0.05


@click.command()
@click.option("--pods", type=click.IntRange(1, 64), default=4, help="Simulated pods.")
@click.option(
    "--duration",
    "duration_s",
    type=click.IntRange(10, 3600),
    default=120,
    help="Seconds of traffic in each of the three runs.",
)
@click.option("--budget", "budget_s", type=POSITIVE, default=0.02, help="The --queue-budget.")
@click.option("--time-scale", type=POSITIVE, default=2.0, help="Run this many times faster.")
@click.option("--seed", type=int, default=0, help="Seeds arrivals and text.")
@json_option
def priorities(as_json: bool, **plan: Any) -> int:
    """High-priority latency and tenants' shares at twice the fleet's capacity."""
    with progress_bar() as progress:
        task = progress.add_task("Measuring", total=len(TRIALS))
        measured = measure(Plan(**plan), lambda: progress.advance(task))
    if as_json:
        click.echo(msgspec.json.encode(measured))
    else:
        _print(measured)
    return int(not measured.holds)


def _print(measured: Measured) -> None:
    click.echo(f"Simulated pods that finish {measured.capacity_rps:.1f} requests a second in all.")
    rates = [f"{kind}\ntokens/s" for kind in ("asked", "served", "fair")]
    rows = [
        [
            *(trial, tenant, str(row.requests), str(row.shed), str(row.failed)),
            f"{row.asked_tokens_per_s:,.0f}",
            f"{row.served_tokens_per_s:,.0f}",
            f"{row.fair_tokens_per_s:,.0f}",
            "cut off" if row.ttft_p90_s is None else f"{row.ttft_p90_s:.2f}",
        ]
        for trial, tenants in measured.trials.items()
        for tenant, row in tenants.items()
    ]
    print_table(["load", "tenant", "requests", "shed", "failed", *rates, "TTFT\nP90, s"], rows)
    slowdown = "unknown" if measured.slowdown is None else f"{measured.slowdown:.2f} times"
    click.echo(
        f"High-priority slowdown: {slowdown} (limit {MAX_SLOWDOWN}). Worst share: "
        f"{measured.worst_fair_share:.0%} of fair (limit {MIN_FAIR_SHARE:.0%}). "
        + ("Held." if measured.holds else "Missed.")
    )
    if (late_s := measured.client_late_p99_s) > _NOTICEABLY_LATE_S:
        print_notes([f"requests left {late_s:.2f} s late at P99; try a lower --time-scale"])
