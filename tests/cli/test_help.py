"""Every command's help opens with an example that parses, and groups a long list of flags."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from loadgen.cli import loadgen
from picker.cli.program import picker

PROGRAMS = {"picker": picker, "picker-loadgen": loadgen}
MOST_UNDER_A_HEADING = 10


def commands(path, command):
    yield path, command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            if name != "bench":
                yield from commands(f"{path} {name}", command.get_command(None, name))


COMMANDS = {path: each for program in PROGRAMS.items() for path, each in commands(*program)}


@pytest.mark.parametrize("path", COMMANDS)
def test_help_opens_with_an_example_and_shows_each_flag_once(path):
    command = COMMANDS[path]

    text = CliRunner().invoke(command, ["--help"], catch_exceptions=False).output

    _usage, example, *rest = text.split("\n\n")
    assert example.startswith(f"Example:\n  {path}")
    first_words = [line.split()[0] for line in "\n".join(rest).splitlines() if line[:3] == "  -"]
    shown = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    assert all(option.help for option in shown)
    assert all(first_words.count(each.opts[0] + "," * (len(each.opts) > 1)) == 1 for each in shown)


@pytest.mark.parametrize("path", COMMANDS)
def test_no_heading_holds_a_long_list(path):
    command = COMMANDS[path]

    headings = command.options_by_heading(click.Context(command))

    assert max(map(len, headings.values())) <= MOST_UNDER_A_HEADING
    assert len(headings.get("Other options", ())) <= 3


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_list_of_commands_cuts_no_summary_short(program):
    text = CliRunner().invoke(PROGRAMS[program], ["--help"]).output

    assert "..." not in text.split("Commands:")[1]


def test_help_shows_only_the_bounds_that_a_user_can_meet():
    text = CliRunner().invoke(picker, ["simulate", "--help"], terminal_width=200).output

    assert re.findall(r"\S+<=x\S+", text) == ["[1<=x<=10000]", "[1<=x<=1024]"]
    assert "[default: 0.06]" in text
    assert "RANGE" not in text


def test_every_flag_that_a_heading_names_exists():
    named = {
        flag
        for each in COMMANDS.values()
        for flags in each.sections.values()
        for flag in flags.split()
    }

    assert named <= {flag for each in COMMANDS.values() for p in each.params for flag in p.opts}


@pytest.mark.parametrize(
    "line", sorted({line for each in COMMANDS.values() for line in each.example.splitlines()})
)
def test_an_example_is_accepted_by_its_command(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").mkdir()
    (tmp_path / "picker.yaml").write_text("endpoints: 127.0.0.1:8000\n")
    words = shlex.split(line.partition(" > ")[0])
    path = max((path for path in COMMANDS if words[: path.count(" ") + 1] == path.split()), key=len)

    # Parses and checks the flags, and runs nothing.
    with COMMANDS[path].make_context(path, words[path.count(" ") + 1 :]) as context:
        assert not context.args
