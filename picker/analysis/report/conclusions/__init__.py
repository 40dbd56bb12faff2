"""What follows from a report's figures and the user's own inputs: money, verdicts and advice.

Start at steps.py. Nothing here reads the log, so a page can redo it for each price that is
typed. The terminal and the pages both print what lines.py words, and so cannot disagree.
"""

from picker.analysis.report.conclusions.dashboards import LIVE_NOTE, LIVE_TITLE, live_statement
from picker.analysis.report.conclusions.lines import statement
from picker.analysis.report.conclusions.steps import conclude
