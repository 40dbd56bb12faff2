"""The `picker` command, and the helpers that `picker-loadgen` shares with it.

program.py lists the commands and loads each on use. The offline ones are in analysis/.
"""

from picker.cli.help import Command
from picker.cli.output import json_option, print_notes, print_table, progress_bar
from picker.cli.program import lazy_group, main, run_command
