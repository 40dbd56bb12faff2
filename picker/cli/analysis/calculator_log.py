"""The calculators' --log option."""

from pathlib import Path

from picker.analysis.calculators.assumptions import Assumptions
from picker.analysis.report.calculator_inputs import Measured, measured_inputs


def measure(log_dir: Path, assumptions: Assumptions, *, replay: bool = False) -> Measured:
    # Imported on use, so that a plain sum does not wait for the simulator to load.
    from picker.analysis.report.build import build_report
    from picker.analysis.report.options import Options
    from picker.cli.analysis.report import progress_bars

    options = Options(assumptions=assumptions) if replay else Options(replay_requests=0)
    with progress_bars() as progress:
        return measured_inputs(build_report([log_dir], options, progress))
