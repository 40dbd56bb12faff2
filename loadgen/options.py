"""Flags that several commands share."""

import math
from typing import Any

import click

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES


class Finite(click.FloatRange):
    """A range that also refuses NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


POSITIVE = Finite(min=0, min_open=True)
COUNT = click.IntRange(min=1)
POD_COUNT = click.IntRange(1, 256)

# Headings in the help of the commands that send traffic.
TRAFFIC_SECTIONS = {
    "Traffic": "--workload --trace --limit --rate --concurrency --duration --warm-up --seed "
    "--time-scale",
    "Pods": "--pods --profile --cache-tokens --block-size",
}

profile_option = click.option(
    "--profile",
    type=click.Choice(list(PROFILES)),
    default=DEFAULT_PROFILE,
    help="The model and GPUs whose estimated speed each pod has.",
)
cache_option = click.option(
    "--cache-tokens",
    type=COUNT,
    default=PROFILES[DEFAULT_PROFILE].cache_tokens,
    help="Tokens that each pod can cache.",
)
block_option = click.option("--block-size", type=COUNT, default=16, help="Tokens per cache block.")
tokenizer_option = click.option(
    "--tokenizer", metavar="NAME_OR_DIR", help="A real vocabulary in place of the built-in one."
)
