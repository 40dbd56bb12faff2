"""."""

from picker.analysis.report.replay.gain import Gain
from picker.analysis.report.replay.what_if import Facts, WhatIf, run_what_if
from picker.analysis.report.replay.windows import UNKNOWN_POD

__all__ = ["UNKNOWN_POD", "Facts", "Gain", "WhatIf", "run_what_if"]
