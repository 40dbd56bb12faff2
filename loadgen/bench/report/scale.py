"""`picker report` on a log of a million decisions: seconds and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loadgen.bench.report.log import virtual_log
from picker.analysis.sim import Setup
from picker.analysis.traces import generate
from picker.errors import InputError
from picker.records import DECISION_SUFFIX, SNAPSHOT_SUFFIX

_TILE_REQUESTS = 20_000
_RATE_RPS = 10.0


class Timing(msgspec.Struct, frozen=True):
    decisions: int
    log_mib: float
    wall_s: float
    cpu_s: float
    peak_mib: float


def write_long_log(folder: Path, decisions: int, on_written: Callable[[int], None]) -> None:
    """One simulated run of `zipf` over and over, each time later and with new content."""
    count = min(decisions, _TILE_REQUESTS)
    workload = generate("zipf", rate_rps=_RATE_RPS, duration_s=1.2 * count / _RATE_RPS + 30)
    tile, _ = virtual_log(workload.first(count), Setup())
    span_s = tile.snapshots[-1].time - tile.snapshots[0].time + 1
    encode = msgspec.json.Encoder().encode_lines
    for number, first in enumerate(range(0, decisions, count)):
        shift_s, mark = number * span_s, f"{number:03x}"
        records = [
            replace(
                each,
                id=mark + each.id[3:],
                time=each.time + shift_s,
                prefix=[mark + h[3:] for h in each.prefix or ()],
            )
            for each in tile.decisions[: decisions - first]
        ]
        snapshots = [replace(each, time=each.time + shift_s) for each in tile.snapshots]
        (folder / f"{mark}{DECISION_SUFFIX}").write_bytes(encode(records))
        (folder / f"{mark}{SNAPSHOT_SUFFIX}").write_bytes(encode(snapshots))
        on_written(len(records))


def time_report(folder: Path) -> Timing:
    command = [sys.executable, "-P", "-m", "picker", "report", str(folder), "--json"]
    started_s = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise InputError("picker report failed")
    return Timing(
        decisions=msgspec.json.decode(output)["requests"],
        log_mib=sum(path.stat().st_size for path in folder.iterdir()) / 2**20,
        wall_s=time.monotonic() - started_s,
        cpu_s=usage.ru_utime + usage.ru_stime,
        peak_mib=usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )
