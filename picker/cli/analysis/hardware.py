"""The flags that say what a replica is and what it costs."""

import functools
from collections.abc import Callable
from typing import Any

import click

from picker.analysis.calculators import COUNT, DEFAULTS, POSITIVE, Hardware
from picker.cli.options import number_option, stacked

_Command = Callable[..., Any]

PRICE_FLAGS = "--gpu --hourly --gpus-per-replica --model-size --replica-hourly"


def hardware_options(model_size: str | None = None) -> Callable[[_Command], _Command]:
    """Gives the command `hardware`. It goes above `assumption_options`."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(changes: tuple[str, ...], **flags: Any) -> Any:
            given = Hardware(**{name: flags.pop(name) for name in Hardware.__struct_fields__})
            # A value for a named row is also an assumption, which --save-assumptions keeps.
            if given.gpu and given.hourly_usd:
                changes += (f"gpu_hourly_usd.{given.gpu}={given.hourly_usd}",)
            if given.model_size and given.gpus_per_replica:
                key = f"model_sizes.{given.model_size}.gpus_per_replica"
                changes += (f"{key}={given.gpus_per_replica}",)
            flags["model_size"] = given.model_size  # Other flags name its row.
            return command(hardware=given, changes=changes, **flags)

        return stacked(
            click.option(
                "--gpu",
                help=f"The GPU's type, for its list price: {', '.join(DEFAULTS.gpu_hourly_usd)}.",
            ),
            number_option("--hourly", POSITIVE, "Dollars for one GPU for an hour.", "hourly_usd"),
            number_option("--gpus-per-replica", COUNT, "GPUs in one replica of the model."),
            click.option(
                "--model-size",
                default=model_size,
                show_default=True,
                help=f"Assume this size's usual GPUs: {', '.join(DEFAULTS.model_sizes)}.",
            ),
            number_option(
                "--replica-hourly",
                POSITIVE,
                "Dollars for a whole replica for an hour, in place of a GPU's price.",
                "replica_hourly_usd",
            ),
        )(run)

    return decorate
