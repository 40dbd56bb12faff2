"""Rewrites the generated part of docs/reference/settings.md from `picker serve --help`."""

import re
from pathlib import Path

import click

from picker.cli.serve import serve
from picker.server.config import RELOADED

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "settings.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"

# Flags, variables, paths and other names in a help text, unless they are in backticks already.
_NAME = re.compile(
    r"`[^`]*`|((?<![\w-])(?:--?[a-z]|\$|/|x-|PICKER_|kv@)[\w@:/*-]*(?<!:)"
    r"|\btls\.\w+|cache_salt|KEY \[.*\])"
)


def current_page():
    by_hand, mark, _ = PAGE.read_text().partition(MARK)
    assert mark, f"{PAGE} has lost the line {MARK}"
    lines = []
    for heading, options in serve.options_by_heading(click.Context(serve)).items():
        if rows := [_row(option) for option in options if "--help" not in option.opts]:
            lines += ["", f"### {heading}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
            lines += rows
    return by_hand + mark + "\n".join(lines) + "\n"


def _row(option):
    takes_value = option.metavar not in (None, "[BOOL]")
    flag = f"`{option.opts[0]}{f' {option.metavar}' * takes_value}`"
    meaning = _NAME.sub(lambda name: f"`{name[1]}`" if name[1] else name[0], option.help)
    meaning, _, default = meaning.partition("Default: ")
    if not takes_value:
        default = "on" if option.default is True else "off"
    elif option.show_default:
        default = f"`{str(option.default).removesuffix('.0')}`"
    cells = (flag + "†" * (option.name in RELOADED), default.removesuffix("."), meaning.strip())
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(current_page())
