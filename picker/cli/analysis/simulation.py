"""The flags that describe a simulated fleet and its traffic, for `simulate` and `sweep`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, MAX_PODS, POLICY_NAMES
from picker.analysis.traces import WORKLOADS
from picker.cli.options import stacked
from picker.cli.output import json_option, progress_bar


class Number(click.FloatRange):
    """A range that also refuses NaN, which passes every comparison."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


POSITIVE = Number(1e-6, 1e9)
COUNT = click.IntRange(1, 1 << 40)

# The fields of a `Description`, and --json.
scenario_options = stacked(
    click.option("--workload", metavar="NAME", help=f"One of {', '.join(WORKLOADS)}."),
    click.option(
        "--trace",
        type=click.Path(exists=True, path_type=Path),
        help="A decision log, a Mooncake trace, or OpenAI requests as JSON Lines.",
    ),
    click.option("--pods", type=click.IntRange(1, MAX_PODS), help="[default: the traffic's own]"),
    click.option("--rate", "rate_rps", type=POSITIVE, help="Requests a second."),
    click.option("--duration", "duration_s", type=POSITIVE, help="Seconds of traffic."),
    click.option(
        "--warm-up",
        "warm_up_share",
        type=Number(0, 0.9),
        help="Share of the run that is not scored. [default: 0.2 of a workload, none of a trace]",
    ),
    click.option(
        "--profile",
        metavar="NAME_OR_PATH",
        help=f"Pod constants: {', '.join(PROFILES)}, a YAML file, or a log folder to fit them to. "
        f"[default: fitted if the trace is a log, else {DEFAULT_PROFILE}]",
    ),
    click.option("--cache-tokens", type=COUNT, help="Each pod's KV cache."),
    click.option("--block-size", type=COUNT, help="Tokens in a cache block."),
    click.option("--tokenizer", metavar="NAME_OR_DIR", help="Counts a request file's tokens."),
    click.option("--unstreamed", is_flag=True, help="Hide first tokens from the router."),
    click.option("--seed", type=int, default=0, show_default=True),
    click.option(
        "--ttft-slo",
        "ttft_slo_s",
        type=POSITIVE,
        help="Target P90 seconds to first token; P99 gets three times that. "
        "[default: 2; burst 3; Mooncake 6]",
    ),
    click.option(
        "--tpot-slo",
        "tpot_slo_s",
        type=POSITIVE,
        default=DEFAULT_TPOT_SLO_S,
        show_default=True,
        help="Target P90 seconds per output token.",
    ),
    json_option,
)


def policy_names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    return list(POLICY_NAMES if names == ["all"] else dict.fromkeys(names))


FIGURE_HEADINGS = (
    "hits",
    "first token, s\nP50 / P90 / P99",
    "ms/token\nP90",
    "whole, s\nP50 / P90",
)


@contextmanager
def simulation_progress() -> Iterator[tuple[Callable[[int], None], Callable[[str, int], None]]]:
    """Yields one function that counts simulated requests, and one that starts the next step."""
    with progress_bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[requests]:,} requests simulated"),
        TimeElapsedColumn(),
    ) as bar:
        task = bar.add_task("reading the traffic", total=None, completed=-1, requests=0)

        def count(requests: int) -> None:
            bar.update(task, requests=bar.tasks[task].fields["requests"] + requests)

        yield count, lambda name, steps: bar.update(task, description=name, total=steps, advance=1)


def goodput_cell(rate_rps: float | None, *, bounded: bool | None) -> str:
    return three_digits(rate_rps) if bounded else f">{three_digits(rate_rps)}"


def figure_cells(summary: Mapping[str, Any]) -> list[str]:
    tpot_s = summary["tpot_p90_s"]
    return [
        percent(summary["hit_rate"]),
        " / ".join(three_digits(summary[f"ttft_p{rank}_s"]) for rank in (50, 90, 99)),
        three_digits(None if tpot_s is None else tpot_s * 1000),
        " / ".join(three_digits(summary[f"e2e_p{rank}_s"]) for rank in (50, 90)),
    ]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def three_digits(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
