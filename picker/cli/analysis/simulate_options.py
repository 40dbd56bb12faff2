"""The flags that describe a simulated fleet and its traffic, for `simulate` and `sweep`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from picker._errors import InputError
from picker.analysis.calculators.profiles import DEFAULT_PROFILE, PROFILES
from picker.analysis.sim.results import DEFAULT_TPOT_SLO_S
from picker.analysis.sim.search import MAX_PODS
from picker.analysis.sim.setup import POLICIES_READING, POLICY_NAMES
from picker.analysis.traces.workloads import WORKLOADS
from picker.cli.output import json_option

_Command = TypeVar("_Command", bound=Callable[..., Any])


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

_SCENARIO_OPTIONS = (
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
        type=POSITIVE,
        help="Target P90 seconds to first token; P99 gets three times that. "
        "[default: 2; burst 3; Mooncake 6]",
    ),
    click.option(
        "--tpot-slo",
        type=POSITIVE,
        default=DEFAULT_TPOT_SLO_S,
        show_default=True,
        help="Target P90 seconds per output token.",
    ),
    json_option,
)


def scenario_options(command: _Command) -> _Command:
    """The fields of a `Description`, then the target and `--json`."""
    for option in reversed(_SCENARIO_OPTIONS):
        command = option(command)
    return command


def policy_names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    return list(POLICY_NAMES if names == ["all"] else dict.fromkeys(names))


def ignored_setting_notes(setting: str, policies: Sequence[str]) -> list[str]:
    """A policy that ignores the setting may stand beside one that reads it, but not alone."""
    readers = POLICIES_READING.get(setting, POLICY_NAMES)
    ignoring = [policy for policy in policies if policy not in readers]
    if not ignoring:
        return []
    note = f"{setting} has no effect on {', '.join(ignoring)}"
    if len(ignoring) == len(policies):
        raise InputError(f"{note}: give --policy one of {', '.join(readers)}")
    return [note]
