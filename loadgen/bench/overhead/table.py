"""The overhead benchmark's figures, for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Table

from loadgen.bench.overhead.figures import Figures
from loadgen.bench.overhead.fleet import FleetReport
from loadgen.bench.overhead.rounds import CHUNK_GAP_S, ShapeReport
from loadgen.bench.overhead.routers import DIRECT
from loadgen.bench.overhead.targets import Target

# Of what pinning each prefix to a pod gets. Ignoring prefixes gets about 0.6.
_LEAST_HIT_SHARE = 0.85


def shape_table(name: str, shape: ShapeReport, streams: int) -> Table:
    title = f"{name}: {shape.shared_tokens:,} shared + {shape.new_tokens:,} new tokens"
    if shape.chunks:
        title += f", {shape.chunks:,} chunks {1000 * CHUNK_GAP_S:g} ms apart, {streams} streams"
    return _figures_table(title, shape.routers)


def fleet_table(fleet: FleetReport) -> Table:
    title = f"{fleet.pods} pods, streaming shape; `gateway` is the sum of {fleet.replicas} replicas"
    table = _figures_table(title, fleet.routers)
    idle = ", ".join(f"{name} {cores:.3f}" for name, cores in fleet.idle_cores.items())
    table.caption = f"Idle cores of one picker: {idle}"
    return table


def targets_table(targets: Sequence[Target]) -> Table:
    table = _table("Targets", "", "Value", "Net of idle", "At most", "")
    for target in targets:
        table.add_row(
            f"{target.name}\n  {target.sum}" if target.sum else target.name,
            *(_shown(value, ".3f") for value in (target.value, target.net_value)),
            f"{target.limit:g}",
            "met" if target.met else "MISSED",
        )
    return table


def warnings(shapes: Mapping[str, ShapeReport], fleet: FleetReport | None) -> Iterator[str]:
    for shape, report in shapes.items():
        pinned = report.routers[DIRECT].hit_rate or 0
        for name, each in report.routers.items():
            if (each.hit_rate or 0) < _LEAST_HIT_SHARE * pinned:
                yield f"{shape}: {name} hit {each.hit_rate or 0:.0%} where {pinned:.0%} can be had"
    groups = {name: shape.routers for name, shape in shapes.items()}
    for group, routers in (groups | ({"fleet": fleet.routers} if fleet else {})).items():
        for name, each in routers.items():
            if each.errors:
                causes = ", ".join(f"{count} × {cause}" for cause, count in each.errors.items())
                yield f"{group}: {name} failed requests and is in no target: {causes}"


def _figures_table(title: str, routers: Mapping[str, Figures]) -> Table:
    table = _table(
        title,
        *("", "CPU\nms", "Net of\nidle", "Envoy\nms", "Added ms\nP50", "P99"),
        *("MiB", "Envoy\nMiB", "Hit\nrate", "Reads"),
    )
    for name, each in routers.items():
        router, envoy = each.router, each.envoy
        cells = [
            f"{router.cpu_ms:.2f}",
            f"{router.net_cpu_ms:.2f}",
            f"{envoy.cpu_ms:.2f}" if envoy else "",
            _shown(each.added_p50_ms, ".1f"),
            _shown(each.added_p99_ms, ".1f"),
            f"{router.memory_mib:.0f}",
            f"{envoy.memory_mib:.0f}" if envoy else "",
        ]
        if name == DIRECT:
            cells = [""] * len(cells)
        table.add_row(name, *cells, _shown(each.hit_rate, ".0%"), f"{each.reads_per_answer:.0f}")
    return table


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(first, title=title, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for name in others:
        table.add_column(name, justify="right")
    return table


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
