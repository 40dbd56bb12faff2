"""The layout of `--help`: an example first, and a long list of flags under headings."""

from collections.abc import Mapping
from typing import Any

import click

# A larger bound only guards against nonsense, and the error names it to anyone who passes it.
_LARGEST_SHOWN_BOUND = 10_000
_LONGEST_SUMMARY = 200


class Command(click.Command):
    """A command whose help opens with `example`, which has one command on each line.

    `sections` maps each heading to the flags under it, as in `{"Output": "--json --csv"}`.
    Commands can share headings, since a flag that a command lacks or hides is passed over.
    """

    def __init__(
        self, *args: Any, example: str, sections: Mapping[str, str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.example = example
        self.sections = sections or {}

    def options_by_heading(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        """The flags that help shows. Those that no section names come last."""
        left = {
            max(option.opts, key=len): option
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and not option.hidden
        }
        grouped = {
            heading: [left.pop(flag) for flag in flags.split() if flag in left]
            for heading, flags in self.sections.items()
        }
        grouped["Other options" if self.sections else "Options"] = list(left.values())
        return {heading: options for heading, options in grouped.items() if options}

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which a list of commands wraps and does not cut off."""
        return super().get_short_help_str(_LONGEST_SUMMARY)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            # Never wrapped, so that a line can be copied whole.
            formatter.write("".join(f"  {line}\n" for line in self.example.splitlines()))
        super().format_help_text(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self.options_by_heading(ctx).items():
            with formatter.section(heading):
                formatter.write_dl([_row(option, ctx) for option in options])


class Group(click.Group, Command):
    """A group of commands, with the same help as each of them."""

    command_class = Command


def _row(option: click.Option, ctx: click.Context) -> tuple[str, str]:
    """Click's line for a flag, without its jargon or any bound that a user will not meet."""
    flag, text = option.get_help_record(ctx) or ("", "")
    largest = option.type.max if isinstance(option.type, click.IntRange) else None
    if largest is None or largest > _LARGEST_SHOWN_BOUND:
        bounds = option.get_help_extra(ctx).get("range")
        text = text.replace(f"  [{bounds}]", "").replace(f"; {bounds}]", "]")
    return flag.replace("INTEGER RANGE", "N").replace("FLOAT RANGE", "NUMBER"), text
