"""Every router in turn, round after round, so that a slow spell of the machine falls on all."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median, median_high
from typing import Any

import msgspec

from loadgen.bench.routing.affinity import Affinity
from loadgen.bench.routing.goodput import live_goodput
from loadgen.bench.routing.prediction import AtRate, Prediction, predict
from loadgen.bench.routing.trial import Measurement, Plan, affinity_of
from loadgen.peers import Router

Run = Callable[[Router, Plan], Measurement]


class Trial(msgspec.Struct):
    """All that was found of one router."""

    program: str | None
    affinity: Affinity
    predicted: Prediction | None = None
    measured: Measurement | None = None  # medians; None for a peer whose affinity does not work
    runs: list[Measurement] = []
    goodput_rps: float | None = None  # the median
    goodputs_rps: list[float | None] = []  # of each round


def compare(
    routers: Sequence[Router], plan: Plan, rounds: int, at_rate: AtRate | None, run: Run
) -> dict[str, Trial]:
    """With `at_rate`, each of a router's turns is a search for its goodput."""
    trials, compared = {}, []
    for router in routers:
        affinity = affinity_of(router, len(plan.traffic.pods))
        program = str(router.program) if router.program else None
        trial = trials[router.name] = Trial(program, affinity)
        if affinity.works or not router.program:
            trial.predicted = predict(router, plan, at_rate)
            compared.append(router)
    nearest: dict[str, list[Measurement]] = {router.name: [] for router in compared}
    for number in range(rounds):
        # Each round starts one router later, so that none is always first.
        first = number % max(1, len(compared))
        for router in compared[first:] + compared[:first]:
            trial = trials[router.name]
            if at_rate:
                runs = _search(trial, plan, at_rate, partial(run, router))
            else:
                runs = [run(router, plan)]
            trial.runs += runs
            nearest[router.name].append(min(runs, key=lambda each: abs(each.strain - 1)))
            trial.measured = medians(nearest[router.name])
    return trials


def _search(
    trial: Trial, plan: Plan, at_rate: AtRate, run: Callable[[Plan], Measurement]
) -> list[Measurement]:
    """Starts from the rounds before, or else from the simulator's figure."""
    runs = []

    def strain_at(rate_rps: float) -> float:
        measured = run(replace(plan, traffic=at_rate(rate_rps)))
        runs.append(msgspec.structs.replace(measured, rate_rps=rate_rps))
        return measured.strain

    likely_rps = (
        trial.goodput_rps
        or (trial.runs and trial.runs[-1].rate_rps)
        or (trial.predicted and trial.predicted.goodput_rps)
        or plan.traffic.rate_rps
    )
    trial.goodputs_rps.append(live_goodput(strain_at, likely_rps or 1.0))
    trial.goodput_rps = _median(trial.goodputs_rps)
    return runs


def medians(runs: Sequence[Measurement]) -> Measurement:
    """Each figure's median. Errors are added up, and the machine must have kept up in every run."""
    errors = sum((Counter(run.errors_by_cause) for run in runs), Counter[str]())
    figures: dict[str, Any] = {
        "errors": errors.total(),
        "errors_by_cause": dict(errors),
        "holds_target": 2 * sum(run.holds_target for run in runs) > len(runs),
        "kept_up": all(run.kept_up for run in runs),
        "starved_clients": _median([run.starved_clients for run in runs], median_high),
    }
    for name in set(Measurement.__struct_fields__) - set(figures):
        figures[name] = _median([getattr(run, name) for run in runs])
    return Measurement(**figures)


def _median(
    values: Iterable[float | None], middle: Callable[[list[float]], float] = median
) -> float | None:
    known = [value for value in values if value is not None]
    return middle(known) if known else None
