"""The routing comparison as text."""

from collections.abc import Iterator, Mapping

from rich import box
from rich.table import Table

from loadgen.bench.routing.trial import Plan, Trial

# A client this late, as a share of the 90th percentile, shows in the comparison.
_LATE_SHARE = 0.25


def measured_table(plan: Plan, trials: Mapping[str, Trial]) -> Table:
    traffic = plan.traffic
    table = _table(
        f"Simulated pods: `{traffic.name}`, {len(traffic.requests):,} requests, "
        f"{len(traffic.pods)} pods of {plan.profile}",
        *("Return rate", "Errors", "Hit rate", "TTFT P50, s", "P90, s", "P99, s"),
        *("TPOT P90, ms", "Holds target"),
    )
    for name, trial in trials.items():
        cells = []
        if run := trial.measured:
            waits = map(_seconds, (run.ttft_p50_s, run.ttft_p90_s, run.ttft_p99_s))
            holds = "yes" if run.holds_target else "no"
            cells = [f"{run.errors:,}", _share(run.hit_rate), *waits, _ms(run.tpot_p90_s), holds]
        table.add_row(name, f"{trial.affinity.return_rate:.0%}", *cells)
    return table


def predicted_table(trials: Mapping[str, Trial]) -> Table:
    table = _table(
        "What `picker simulate` predicts", "Hit rate", "TTFT P50, s", "P90, s", "TPOT P90, ms"
    )
    for name, trial in trials.items():
        if run := trial.predicted:
            waits = map(_seconds, (run.ttft_p50_s, run.ttft_p90_s))
            table.add_row(name, _share(run.hit_rate), *waits, _ms(run.tpot_p90_s))
    return table


def warnings(trials: Mapping[str, Trial]) -> Iterator[str]:
    for name, trial in trials.items():
        affinity, run = trial.affinity, trial.measured
        if run is None:
            yield (
                f"{name} was not compared, as its affinity does not work: "
                f"{affinity.return_rate:.0%} of prefixes returned, over {affinity.pods_used} pods, "
                f"with {affinity.errors} errors."
            )
        elif (late_s := run.client_late_p99_s or 0.0) > _LATE_SHARE * run.ttft_p90_s:
            yield (
                f"{name}: the client sent 1% of requests over {late_s:.3f} s late. The machine is "
                "too busy for this run; lower --time-scale."
            )


def _table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("Router", no_wrap=True)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _seconds(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s:.3f}"


def _ms(time_s: float | None) -> str:
    return "-" if time_s is None else f"{1000 * time_s:.0f}"
