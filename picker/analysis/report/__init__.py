"""What a decision log says: hits, misses, savings and fleet size.

Start at build.py. It loads the log into DuckDB (store.py), splits it by model (fleets.py), counts
what was measured (overview.py, hits.py, snapshots.py), simulates what was not (replay/), prices and
words the result (conclusions/), and returns the `Report` of schema.py.
"""

from picker.analysis.report.build import build_report
from picker.analysis.report.calculator_inputs import Measured
from picker.analysis.report.conclusions import (
    LIVE_NOTE,
    LIVE_TITLE,
    conclude,
    live_statement,
    statement,
)
from picker.analysis.report.csv_export import render_csv
from picker.analysis.report.options import BASELINES, MemoryBudget, Options
from picker.analysis.report.period import When, parse_when
from picker.analysis.report.schema import Check, Dimension, Need, Report, Sizing
from picker.analysis.report.store import EmptyLogError, find_files
