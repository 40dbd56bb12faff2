"""What other processes have used, as Linux reports it, and a limit on their CPU."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from picker.errors import InputError

THROTTLED_CORES = 0.05

_PROC = Path("/proc")
_PERIOD_S = 0.1  # Kubernetes' default for a CPU limit.
_POLL_S = 0.001


def require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("this benchmark reads another process's CPU clock, which needs Linux")


def own_cpu_s() -> float:
    """This process's CPU time, and that of its children that have ended."""
    return sum(os.times()[:4])


def process_cpu_s(pid: int) -> float:
    """All threads of the process. The clock id is what Linux's clock_getcpuclockid(3) gives."""
    return time.clock_gettime((~pid << 3) | 2)


def cpu_s(pids: Iterable[int]) -> float:
    try:
        return sum(map(process_cpu_s, pids))
    except OSError:
        raise InputError("a process that was being measured has exited") from None


@contextmanager
def throttled(pid: int) -> Iterator[None]:
    """Stops a process whenever it has used its share of a period, as a CPU limit does.

    Its own children run freely. What it overdraws comes out of the next periods.
    """
    ended, quota_s = threading.Event(), THROTTLED_CORES * _PERIOD_S

    def enforce() -> None:
        with suppress(OSError):  # It has exited.
            limit_s = process_cpu_s(pid)
            while not ended.is_set():
                period_end_s = time.monotonic() + _PERIOD_S
                limit_s = min(limit_s, process_cpu_s(pid)) + quota_s
                while process_cpu_s(pid) < limit_s and time.monotonic() < period_end_s:
                    os.kill(pid, signal.SIGCONT)
                    time.sleep(_POLL_S)
                os.kill(pid, signal.SIGSTOP)
                ended.wait(period_end_s - time.monotonic())

    thread = threading.Thread(target=enforce, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def peak_memory_mib(pids: Iterable[int]) -> float:
    """The most that each has had resident, added up."""
    statuses = [(_PROC / str(pid) / "status").read_text() for pid in pids]
    peaks_kib = [re.search(r"^VmHWM:\s*(\d+)", status, re.MULTILINE) for status in statuses]
    return sum(int(peak[1]) for peak in peaks_kib if peak) / 1024


def heap_mib(pid: int) -> float:
    """Without mapped files, whose pages the kernel can drop at any time and so hide a leak."""
    with suppress(OSError):
        status = (_PROC / str(pid) / "status").read_text()
        if found := re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", status):
            return sum(map(int, found)) / 1024
    raise InputError("a process that was being measured has exited")


def picking_pids(pid: int) -> list[int]:
    """The processes that pick, oldest first: a picker's workers, or else the process itself."""
    return sorted(each for each, name in family(pid).items() if name == "picker-worker") or [pid]


def family(pid: int) -> dict[int, str]:
    """The process and all that descend from it, with their names."""
    names, children = {}, dict[int, list[int]]()
    for stat in _PROC.glob("[0-9]*/stat"):
        with suppress(OSError):
            head, _, tail = stat.read_text(errors="replace").rpartition(") ")
            number, _, name = head.partition(" (")
            names[int(number)] = name
            children.setdefault(int(tail.split()[1]), []).append(int(number))
    members = [pid]
    for member in members:
        members.extend(children.get(member, ()))
    return {member: names.get(member, "") for member in members}
