"""The simulated part of a report: the same requests under other policies and on other fleets.

Start at what_if.py. It picks windows of the log, replays them, compares the policies (gain.py)
and searches for the smallest fleet (sizing.py). levers.py tries pacing and admission.
"""

from picker.analysis.report.replay.gain import Gain
from picker.analysis.report.replay.levers import (
    ADMISSION_WAIT_S,
    AdmissionCase,
    PacingCase,
    admission_case,
    pacing_case,
)
from picker.analysis.report.replay.what_if import Facts, WhatIf, run_what_if
from picker.analysis.report.replay.windows import UNKNOWN_POD
