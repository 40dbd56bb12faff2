"""What the picker's overhead is held to."""

from collections.abc import Iterator, Mapping

import msgspec

from loadgen.bench.overhead.figures import Cost, Figures
from loadgen.bench.overhead.fleet import FleetReport
from loadgen.bench.overhead.rounds import ShapeReport
from loadgen.bench.overhead.routers import BASELINE, GATEWAY, GRPCIO, PROXIES, STANDALONE
from loadgen.peers import SETUPS

PUBLISHED_REQUESTS_PER_S = 99

_OF_LLM_D = {"short": 1.0, "long": 1.0, "stream": 0.2}
_OF_CHEAPEST_PROXY = {"short": 2.5, "long": 1.5, "stream": 1.5}
_OF_BASELINE = 1.05
_PUBLISHED_CORES = {GATEWAY: 3.0, STANDALONE: 1.0}
_IDLE_CORES = 0.1
_IDLE_OF_LLM_D = 0.1


class Target(msgspec.Struct, frozen=True):
    name: str
    value: float
    limit: float
    met: bool
    net_value: float | None = None  # With idle CPU taken out of both sides. It must hold too.
    sum: str | None = None


def targets(shapes: Mapping[str, ShapeReport], fleet: FleetReport | None) -> list[Target]:
    found = [each for name, shape in shapes.items() for each in _of_shape(name, shape.routers)]
    return [*found, *(_of_fleet(fleet) if fleet else ())]


def _of_shape(shape: str, routers: Mapping[str, Figures]) -> Iterator[Target]:
    # A router that failed requests did less work than the others.
    sound = {name: each for name, each in routers.items() if not each.errors}

    def cheapest(names: list[str]) -> str | None:
        measured = [name for name in names if name in sound]
        return min(measured, key=lambda name: sound[name].router.cpu_ms, default=None)

    # Where llm-d's picker was not run, our own grpcio transport stands in, under its own name.
    ran_llm_d = not SETUPS.keys().isdisjoint(routers)
    if (peer := cheapest(list(SETUPS) if ran_llm_d else [GRPCIO])) and GATEWAY in sound:
        title = f"{shape}: {GATEWAY} picker ÷ {peer}"
        yield _ratio(title, [sound[GATEWAY].router], sound[peer].router, _OF_LLM_D[shape])
    if (peer := cheapest(PROXIES)) and (ours := sound.get(STANDALONE)):
        costs = [ours.router, *([ours.envoy] if ours.envoy else [])]
        title = f"{shape}: {STANDALONE} picker + Envoy ÷ {peer}"
        yield _ratio(title, costs, sound[peer].router, _OF_CHEAPEST_PROXY[shape])
    if GRPCIO in sound and BASELINE in sound:
        title = f"{shape}: {GRPCIO} picker ÷ {BASELINE}"
        yield _ratio(title, [sound[GRPCIO].router], sound[BASELINE].router, _OF_BASELINE)


def _ratio(name: str, ours: list[Cost], theirs: Cost, limit: float) -> Target:
    value = sum(cost.cpu_ms for cost in ours) / theirs.cpu_ms
    net = sum(cost.net_cpu_ms for cost in ours) / theirs.net_cpu_ms if theirs.net_cpu_ms else None
    return Target(name, value, limit, max(value, net or 0) <= limit, net)


def _of_fleet(fleet: FleetReport) -> Iterator[Target]:
    for name, measured in fleet.routers.items():
        if measured.errors:
            continue
        replicas = fleet.replicas if name == GATEWAY else 1
        net_ms, idle, limit = (
            measured.router.net_cpu_ms,
            fleet.idle_cores[name],
            _PUBLISHED_CORES[name],
        )
        cores = PUBLISHED_REQUESTS_PER_S * net_ms / 1000 + replicas * idle
        shown = (
            f"{PUBLISHED_REQUESTS_PER_S}/s × {net_ms:.2f} ms + {replicas} × {idle:.3f} idle "
            f"= {cores:.2f} cores"
        )
        title = f"{fleet.pods} pods: {name} picker cores at llm-d's published load"
        yield Target(title, cores, limit, cores <= limit, sum=shown)
    if ours := [fleet.idle_cores[name] for name in fleet.routers]:
        idle = max(ours)
        yield Target(f"{fleet.pods} pods: idle cores", idle, _IDLE_CORES, idle <= _IDLE_CORES)
        for peer in filter(fleet.idle_cores.get, SETUPS):
            share = idle / fleet.idle_cores[peer]
            title = f"{fleet.pods} pods: idle ÷ {peer}"
            yield Target(title, share, _IDLE_OF_LLM_D, share <= _IDLE_OF_LLM_D)
