"""The overhead benchmark's figures, for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Table

from loadgen.bench.overhead.figures import Figures, Use
from loadgen.bench.overhead.fleet import FleetReport
from loadgen.bench.overhead.rounds import CHUNK_GAP_S, ShapeReport
from loadgen.bench.overhead.routers import DIRECT, GATEWAY
from loadgen.bench.overhead.runs import FLEET, WORKERS, Run
from loadgen.bench.overhead.saturation import SaturationReport
from loadgen.bench.overhead.targets import Target

# Of what pinning each prefix to a pod gets. Ignoring prefixes gets about 0.6.
_LEAST_HIT_SHARE = 0.85


def tables(run: Run, targets: Sequence[Target], streams: int) -> Iterator[Table]:
    for name, shape in run.shapes.items():
        yield _shape_table(name, shape, streams)
    if run.fleet and run.fleet.routers:
        yield _fleet_table(run.fleet)
    if run.workers:
        yield _workers_table(run.workers)
    if targets:
        yield _targets_table(targets)


def _shape_table(name: str, shape: ShapeReport, streams: int) -> Table:
    title = f"{name}: {shape.shared_tokens:,} shared + {shape.new_tokens:,} new tokens"
    if shape.chunks:
        title += f", {shape.chunks:,} chunks {1000 * CHUNK_GAP_S:g} ms apart, {streams} streams"
    return _figures_table(title, shape.routers)


def _fleet_table(fleet: FleetReport) -> Table:
    """A column for each router, as there are many figures and few routers."""
    title = (
        f"fleet: {fleet.pods} pods, {fleet.streams:,} streams, "
        f"the clock {fleet.slowdown:g} times slower"
    )
    columns = {}
    for name, each in fleet.routers.items():
        window = fleet.windows[name]
        columns[name] = {
            "Pickers, added up": str(fleet.replicas if name == GATEWAY else 1),
            "Seconds measured": f"{window.seconds:.0f}",
            "Open streams": f"{window.open_streams:,.0f}",
            "Pods in use": str(window.pods_used),
            "Requests a second": f"{window.requests_per_s:.2f}",
            "Chunks a second": f"{window.chunks_per_s:,.0f}",
            "Kept up": "yes" if window.kept_up else "NO",
            "Errors": f"{sum(each.errors.values()):,}",
            "Hit rate": _shown(each.hit_rate, ".0%"),
            **_use_rows(window.use, fleet.machine_cores, ".1f"),
            "Picker, ms net of idle": f"{each.router.net_cpu_ms:.1f}",
            "Picker, peak MiB": f"{each.router.memory_mib:.0f}",
            "Envoy, peak MiB": f"{each.envoy.memory_mib:.0f}" if each.envoy else "",
            "Idle cores of one picker, unslowed": f"{fleet.idle_cores[name]:.3f}",
        }
    return _by_column(title, columns)


def _workers_table(report: SaturationReport) -> Table:
    columns = {
        name: {
            "Requests a second": f"{each.requests_per_s:,.0f}",
            "Errors": f"{sum(each.errors.values()):,}",
            "Hit rate": _shown(each.hit_rate, ".0%"),
            **_use_rows(each.use, report.machine_cores, ".2f"),
        }
        for name, each in report.routers.items()
    }
    return _by_column(f"workers: `short` from {report.clients} clients, no pause", columns)


def _use_rows(use: Mapping[str, Use], machine_cores: int, form: str) -> dict[str, str]:
    labels = {
        "router": "Picker",
        "envoy": "Envoy",
        "pods": "Pods",
        "client": "Client",
        "total": f"All, on {machine_cores} cores",
    }
    return {
        f"{label}, ms (cores)": f"{use[part].cpu_ms:{form}} ({use[part].cores:.2f})"
        for part, label in labels.items()
    }


def _by_column(title: str, columns: Mapping[str, Mapping[str, str]]) -> Table:
    table = _table(title, "", *columns)
    for label in next(iter(columns.values()), ()):
        table.add_row(label, *(column[label] for column in columns.values()))
    return table


def _targets_table(targets: Sequence[Target]) -> Table:
    table = _table("Targets", "", "Value", "Net of\nidle", "Bare\nEnvoy", "At most", "")
    for target in targets:
        table.add_row(
            f"{target.name}\n  {target.sum}" if target.sum else target.name,
            *(_shown(value, ".3f") for value in (target.value, target.net_value, target.floor)),
            f"{target.limit:g}",
            "met" if target.met else "MISSED",
        )
    return table


def warnings(run: Run) -> Iterator[str]:
    for shape, report in run.shapes.items():
        pinned = report.routers[DIRECT].hit_rate or 0
        for name, each in report.routers.items():
            if (each.hit_rate or 0) < _LEAST_HIT_SHARE * pinned:
                yield f"{shape}: {name} hit {each.hit_rate or 0:.0%} where {pinned:.0%} can be had"
            if skipped := [source for source in each.token_sources if source != "local"]:
                yield f"{shape}: {name} did not tokenise every prompt itself: {', '.join(skipped)}"
    for part, measured in {**run.shapes, FLEET: run.fleet, WORKERS: run.workers}.items():
        for name in measured.routers if measured else ():
            if measured and (errors := measured.routers[name].errors):
                causes = ", ".join(f"{count} × {cause}" for cause, count in errors.items())
                yield f"{part}: {name} failed requests and is in no target: {causes}"
    for name, window in run.fleet.windows.items() if run.fleet else ():
        if not window.kept_up:
            yield f"{FLEET}: {name} did not keep up and is in no ratio: raise --slowdown"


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
