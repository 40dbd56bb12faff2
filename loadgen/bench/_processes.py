"""What other processes have used, as Linux reports it."""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from picker._errors import InputError

_PROC = Path("/proc")


def require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("this benchmark reads another process's CPU clock, which needs Linux")


def process_cpu_s(pid: int) -> float:
    """All threads of the process. The clock id is what Linux's clock_getcpuclockid(3) gives."""
    return time.clock_gettime((~pid << 3) | 2)


def cpu_s(pids: Iterable[int]) -> float:
    try:
        return sum(map(process_cpu_s, pids))
    except OSError:
        raise InputError("a process that was being measured has exited") from None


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
