"""One run of the benchmark, and the median of several."""

from collections import Counter
from collections.abc import Sequence
from statistics import median, median_low
from typing import Any

import msgspec

from loadgen.bench.overhead.fleet import FleetLoad, FleetReport, measure_fleet
from loadgen.bench.overhead.rounds import SHAPES, Plan, ShapeReport, measure_shape
from loadgen.bench.overhead.saturation import SaturationReport, measure_saturation

FLEET = "fleet"
WORKERS = "workers"
PARTS = [*SHAPES, FLEET, WORKERS]


class Run(msgspec.Struct, frozen=True):
    shapes: dict[str, ShapeReport]
    fleet: FleetReport | None = None
    workers: SaturationReport | None = None


def measure_run(parts: Sequence[str], load: FleetLoad, plan: Plan) -> Run:
    return Run(
        shapes={name: measure_shape(name, plan) for name in parts if name in SHAPES},
        fleet=measure_fleet(load, plan) if FLEET in parts else None,
        workers=measure_saturation(plan) if WORKERS in parts else None,
    )


def median_run(runs: Sequence[Run]) -> Run:
    """Each figure's median. No fault is hidden: errors add up, and `kept_up` means in every run."""
    return msgspec.convert(_merged(msgspec.to_builtins(list(runs))), Run)


def _merged(values: list[Any], name: str = "") -> Any:
    known = [value for value in values if value is not None]
    match known[0] if known else None:
        case dict() if name == "errors":
            return sum(map(Counter, known), Counter[str]())
        case dict(first):
            return {key: _merged([each[key] for each in known], key) for key in first}
        case list():
            return sorted(set().union(*known))
        case bool():
            return all(known)
        case int():
            return median_low(known)
        case float():
            return median(known)
        case first:
            return first
