"""What the picker's overhead is held to."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import msgspec

from loadgen.bench.overhead.figures import Cost, Figures
from loadgen.bench.overhead.fleet import FleetReport
from loadgen.bench.overhead.routers import BASELINE, ENVOY, GATEWAY, GRPCIO, PROXIES, STANDALONE
from loadgen.bench.overhead.runs import FLEET, Run
from loadgen.peers import SETUPS

_SGLANG = "sglang"
_OF_LLM_D = {"short": 0.55, "long": 0.25, "stream": 0.33, FLEET: 0.33}
_OF_SGLANG = {"short": 5.0, "long": 2.2, "stream": 1.35}
_OF_GRPCIO = 1.0
_OF_BASELINE = 1.05
_IDLE_CORES = 0.1
_IDLE_OF_LLM_D = 0.1


class Target(msgspec.Struct, frozen=True):
    """A figure and its limit. With several runs, each value is the median of the runs' own."""

    name: str
    value: float
    limit: float
    met: bool
    net_value: float | None  # With idle CPU taken out of both sides. It must hold too.
    sum: str | None  # How the value comes from the runs, if there were several.
    floor: float | None  # The value for bare Envoy.
    runs: list[float]
    net_runs: list[float]


class _Reading(msgspec.Struct, frozen=True):
    """A target's figures in one run."""

    name: str
    value: float
    limit: float
    net_value: float | None = None
    floor: float | None = None


def targets(runs: Sequence[Run]) -> list[Target]:
    """Those that could be measured in every run."""
    readings = [{each.name: each for each in _readings(run)} for run in runs]
    names = [name for name in readings[0] if all(name in run for run in readings)]
    return [_judged([run[name] for run in readings]) for name in names]


def _judged(readings: list[_Reading]) -> Target:
    values, limit = [each.value for each in readings], readings[0].limit
    nets = [each.net_value for each in readings if each.net_value is not None]
    floors = [each.floor for each in readings if each.floor is not None]
    listed = ", ".join(f"{value:.3f}" for value in values)
    return Target(
        name=readings[0].name,
        value=median(values),
        limit=limit,
        met=all(median(each) <= limit for each in (values, nets) if each),
        net_value=median(nets) if nets else None,
        sum=f"median of {listed}" if len(values) > 1 else None,
        floor=median(floors) if floors else None,
        runs=values,
        net_runs=nets,
    )


def _readings(run: Run) -> Iterator[_Reading]:
    for name, shape in run.shapes.items():
        yield from _of_shape(name, shape.routers)
    if run.fleet:
        yield from _of_fleet(run.fleet)


def _of_shape(shape: str, routers: Mapping[str, Figures]) -> Iterator[_Reading]:
    # A router that failed requests did less work than the others.
    sound = {name: each for name, each in routers.items() if not each.errors}

    def cheapest(names: list[str]) -> str | None:
        measured = [name for name in names if name in sound]
        return min(measured, key=lambda name: sound[name].router.cpu_ms, default=None)

    # Where the peer that a target names was not run, another stands in, under its own name.
    ran_llm_d = not SETUPS.keys().isdisjoint(routers)
    if (peer := cheapest(list(SETUPS) if ran_llm_d else [GRPCIO])) and (ours := sound.get(GATEWAY)):
        title, limit = f"{shape}: {GATEWAY} picker ÷ {peer}", _OF_LLM_D[shape]
        yield _ratio(title, [ours.router], sound[peer].router, limit if ran_llm_d else _OF_GRPCIO)
        if ran_llm_d and shape == "short":
            yield from _latencies(shape, ours, peer, sound[peer])
    peer = cheapest([_SGLANG] if _SGLANG in routers else PROXIES)
    if peer and (ours := sound.get(STANDALONE)):
        costs, theirs = [ours.router, *([ours.envoy] if ours.envoy else [])], sound[peer].router
        title = f"{shape}: {STANDALONE} picker + Envoy ÷ {peer}"
        floor = sound[ENVOY].router.cpu_ms / theirs.cpu_ms if ENVOY in sound else None
        yield _ratio(title, costs, theirs, _OF_SGLANG[shape], floor)
    if GRPCIO in sound and BASELINE in sound:
        title = f"{shape}: {GRPCIO} picker ÷ {BASELINE}"
        yield _ratio(title, [sound[GRPCIO].router], sound[BASELINE].router, _OF_BASELINE)


def _ratio(
    name: str, ours: list[Cost], theirs: Cost, limit: float, floor: float | None = None
) -> _Reading:
    value = sum(cost.cpu_ms for cost in ours) / theirs.cpu_ms
    net = sum(cost.net_cpu_ms for cost in ours) / theirs.net_cpu_ms if theirs.net_cpu_ms else None
    return _Reading(name, value, limit, net, floor)


def _latencies(shape: str, ours: Figures, peer: str, theirs: Figures) -> Iterator[_Reading]:
    """Differences, as noise can make an added latency zero or less."""
    for percentile, our_ms, their_ms in (
        ("P50", ours.added_p50_ms, theirs.added_p50_ms),
        ("P99", ours.added_p99_ms, theirs.added_p99_ms),
    ):
        if our_ms is not None and their_ms is not None:
            title = f"{shape}: added {percentile} ms, {GATEWAY} less {peer}"
            yield _Reading(title, our_ms - their_ms, 0.0)


def _of_fleet(fleet: FleetReport) -> Iterator[_Reading]:
    # Where the machine fell behind, the router did not meet the load that the others met.
    sound = {
        name: each.router
        for name, each in fleet.routers.items()
        if not each.errors and fleet.windows[name].kept_up
    }
    for peer in SETUPS:
        if GATEWAY in sound and peer in sound:
            title = f"{fleet.pods} pods, {fleet.streams} streams: {GATEWAY} pickers ÷ {peer}"
            yield _ratio(title, [sound[GATEWAY]], sound[peer], _OF_LLM_D[FLEET])
    if ours := [cores for name, cores in fleet.idle_cores.items() if name not in SETUPS]:
        yield _Reading(f"{fleet.pods} pods: idle cores", max(ours), _IDLE_CORES)
        for peer in filter(fleet.idle_cores.get, SETUPS):
            share = max(ours) / fleet.idle_cores[peer]
            yield _Reading(f"{fleet.pods} pods: idle ÷ {peer}", share, _IDLE_OF_LLM_D)
