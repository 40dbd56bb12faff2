"""What follows from a report's figures and the user's own inputs: money, verdicts and advice.

Start at conclude.py. Nothing here reads the log, so a page can redo it for each price that is
typed. The terminal and the pages both print statement.py's lines, and so cannot disagree.
"""

from picker.analysis.report.conclusions.conclude import conclude
from picker.analysis.report.conclusions.statement import statement
