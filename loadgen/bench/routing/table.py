"""The routing comparison as text."""

from collections.abc import Iterator, Mapping

from rich import box
from rich.table import Table

from loadgen.bench.routing.rounds import Trial
from loadgen.bench.routing.trial import Measurement, Plan


def measured_table(plan: Plan, trials: Mapping[str, Trial]) -> Table:
    traffic = plan.traffic
    table = _table(
        f"Simulated pods: `{traffic.name}`, {load_of(plan)}, "
        f"{len(traffic.pods)} pods of {plan.profile}",
        *("Return rate", "Errors", "Hit rate", "TTFT P50, s", "P90, s", "P99, s"),
        *("TPOT P90, ms", "Holds target"),
    )
    for name, trial in trials.items():
        cells = []
        if run := trial.measured:
            waits = map(_figure, (run.ttft_p50_s, run.ttft_p90_s, run.ttft_p99_s))
            holds = "yes" if run.holds_target else "no"
            cells = [f"{run.errors:,}", _share(run.hit_rate), *waits, _ms(run.tpot_p90_s), holds]
        table.add_row(name, f"{trial.affinity.return_rate:.0%}", *cells)
    return table


def load_of(plan: Plan) -> str:
    if loop := plan.traffic.closed_loop:
        return f"{loop.clients:,} conversations at once"
    return f"{len(plan.traffic.requests):,} requests"


def turns_table(trials: Mapping[str, Trial]) -> Table:
    columns = ("Median", "Each run", "Predicted", "Longest wait, s", "Starved clients")
    table = _table("Turns a second", *columns)
    for name, trial in trials.items():
        if run := trial.measured:
            table.add_row(
                name,
                _figure(run.delivered_rps),
                " ".join(_figure(each.delivered_rps) for each in trial.runs),
                _figure(trial.predicted.delivered_rps if trial.predicted else None),
                _figure(run.ttft_max_s),
                str(run.starved_clients),
            )
    return table


def goodput_table(trials: Mapping[str, Trial]) -> Table:
    table = _table("Goodput, requests a second", "Median", "Each run", "Predicted")
    for name, trial in trials.items():
        if trial.measured:
            each = " ".join(map(_figure, trial.goodputs_rps))
            predicted = _figure(trial.predicted.goodput_rps if trial.predicted else None)
            table.add_row(name, _figure(trial.goodput_rps), each, predicted)
    return table


def predicted_table(trials: Mapping[str, Trial]) -> Table:
    table = _table(
        "What `picker simulate` predicts", "Hit rate", "TTFT P50, s", "P90, s", "TPOT P90, ms"
    )
    for name, trial in trials.items():
        if run := trial.predicted:
            waits = map(_figure, (run.ttft_p50_s, run.ttft_p90_s))
            table.add_row(name, _share(run.hit_rate), *waits, _ms(run.tpot_p90_s))
    return table


def warnings(trials: Mapping[str, Trial]) -> Iterator[str]:
    for name, trial in trials.items():
        if trial.measured is None:
            affinity = trial.affinity
            yield (
                f"{name} was not compared, as its affinity does not work: "
                f"{affinity.return_rate:.0%} of prefixes returned, over {affinity.pods_used} pods, "
                f"with {affinity.errors} errors."
            )
        if behind := sum(not run.kept_up for run in trial.runs):
            yield (
                f"{name}: the machine did not keep up in {behind} of {len(trial.runs)} runs. "
                "Lower --time-scale, raise --block-size, or stop other work."
            )
        if missing := trial.goodputs_rps.count(None):
            yield f"{name}: in {missing} of its searches, every rate held the target or none did."


def run_line(run: Measurement) -> str:
    return (
        f"  {_figure(run.delivered_rps)} a second finished, at {run.strain:.2f} times the target, "
        f"with {run.errors} errors. Late at P99: client {_figure(run.client_late_p99_s)} s, pods "
        f"{_figure(run.pods_late_p99_s)} s. Machine {_share(run.machine_busy)} busy"
        f"{'' if run.kept_up else ': it did not keep up'}."
    )


def _table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("Router", no_wrap=True)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if value < 10 else f"{value:.1f}"


def _ms(time_s: float | None) -> str:
    return "-" if time_s is None else f"{1000 * time_s:.0f}"
