"""The pages of settings and of commands say what the program takes."""

import re

from picker.cli.program import picker
from picker.server.settings import Settings
from tests.docs.settings_page import PAGE, current_page


def test_the_settings_page_is_up_to_date():
    assert PAGE.read_text() == current_page(), "run `make docs`"


def test_every_setting_has_a_row():
    rows = re.findall(r"^\| `--([a-z-]+)", current_page(), re.MULTILINE)

    assert {row.replace("-", "_") for row in rows} >= set(Settings.__struct_fields__)


def test_every_command_has_a_row():
    page = PAGE.with_name("commands.md").read_text()

    assert re.findall(r"^\| `picker ([a-z-]+)`", page, re.MULTILINE) == picker.list_commands(None)
