"""`picker-loadgen bench forecast`."""

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen import options
from loadgen.client import EVEN_FLEETS
from picker.analysis.traces import DEFAULT_DURATION_S, generate
from picker.cli import json_option


@click.command()
@click.option("--workload", type=click.Choice(EVEN_FLEETS), default="long-prefix", help="Traffic.")
@click.option("--duration", type=options.POSITIVE, default=DEFAULT_DURATION_S, help="Seconds.")
@click.option("--time-scale", type=options.POSITIVE, default=4.0, help="Times faster than real.")
@click.option("--seed", type=int, default=0, help="Seeds the traffic.")
@json_option
def forecast(workload: str, duration: float, time_scale: float, seed: int, as_json: bool) -> int:
    """Log round robin, then run the smaller fleet that the report forecasts.

    Exits 1 if the hit rate is over 3 points off, or that fleet misses the latency target.
    """
    from loadgen.bench.forecast.loop import close_the_loop

    loop = close_the_loop(generate(workload, duration_s=duration, seed=seed), time_scale)
    if as_json:
        click.echo(msgspec.json.encode(loop))
    else:
        table = Table(
            *("Policy", "Pods", "Load", "Hit rate", "TTFT P90, s", "TPOT P90, s", "Target"),
            title=f"Simulated pods, `{workload}`",
            caption=f"Forecast: {loop.forecast_hit_rate:.1%} on {loop.forecast_pods} pods.",
        )
        for run in loop.runs:
            figures = ((run.hit_rate, ".1%"), (run.ttft_p90_s, ".2f"), (run.tpot_p90_s, ".3f"))
            cells = ("-" if value is None else format(value, form) for value, form in figures)
            verdict = "holds" if run.holds else "missed"
            table.add_row(run.policy, str(run.pods), f"{run.load:g}×", *cells, verdict)
        Console().print(table)
    smaller = loop.runs[1]
    return int(not smaller.holds or abs((smaller.hit_rate or 0) - loop.forecast_hit_rate) > 0.03)
