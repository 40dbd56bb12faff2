"""The calculators' --log option."""

from pathlib import Path

from picker.calculators._assumptions import Assumptions
from picker.report._calculator_inputs import Measured, measured_inputs


def measure(log_dir: Path, assumptions: Assumptions, *, replay: bool = False) -> Measured:
    # Imported on use, so that a plain sum does not wait for the simulator to load.
    from picker.cli._report import progress_bars
    from picker.report._build import build_report
    from picker.report._options import Options

    options = Options(assumptions=assumptions) if replay else Options(replay_requests=0)
    with progress_bars() as progress:
        return measured_inputs(build_report([log_dir], options, progress))
