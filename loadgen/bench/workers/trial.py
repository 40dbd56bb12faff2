"""One `picker serve --workers N` under steady load, on new pods with empty caches."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec
import uvloop

from loadgen.bench.routing import Measurement, Plan, measure
from loadgen.client import Result, play
from loadgen.stack import (
    HOST,
    ReplicaSlots,
    own_cpu_s,
    picking_pids,
    running_module,
    running_pods,
    scratch_folder,
    wait_until,
)

_EXIT_S = 120


class Arrangement(msgspec.Struct, frozen=True):
    title: str
    workers: int
    disturbed: bool = False  # A worker is killed, and then the service is restarted.


class Trial(msgspec.Struct, frozen=True):
    measured: Measurement
    # From the kill to the old service's exit. None unless requests were still being sent then.
    disturbed_s: float | None


class _Service:
    def __init__(self, folder: Path, flags: list[str], running: ExitStack) -> None:
        self._slots = ReplicaSlots(folder, 1, flags, linked=False)
        (self._slot,) = self._slots.slots
        self._folder, self._running = folder, running
        self._process = running.enter_context(self._slots.running(self._slot))
        self._slots.wait_until_ready(self._slot, self._process)
        self.url = f"http://{HOST}:{self._slot.listen}"

    def kill_a_worker_and_restart(self) -> None:
        old, output = self._process, self._slots.output(self._slot)
        workers = picking_pids(old.pid)
        os.kill(workers[0], signal.SIGKILL)
        wait_until(lambda: set(picking_pids(old.pid)) - set(workers), old, "a new worker", output)
        command, output = [*self._slots.command(self._slot), "--replace"], self._folder / "new.out"
        self._process = self._running.enter_context(running_module(command, output))
        wait_until(lambda: "ready:" in output.read_text(), self._process, "the new picker", output)
        old.wait(_EXIT_S)


def run_trial(arrangement: Arrangement, plan: Plan, on_result: Callable[[Result], None]) -> Trial:
    async def play_and_disturb() -> tuple[list[Result], float | None]:
        traffic, scale = plan.traffic, plan.time_scale
        last_request_s = time.monotonic() + traffic.requests[-1].arrival_s / scale
        playing = asyncio.create_task(play(service.url, traffic.requests, plan.client, on_result))
        disturbed_s = None
        if arrangement.disturbed:
            await asyncio.sleep(traffic.scored_from_s / scale)
            killed_s = time.monotonic()
            await asyncio.to_thread(service.kill_a_worker_and_restart)
            if time.monotonic() < last_request_s:
                disturbed_s = time.monotonic() - killed_s
        return await playing, disturbed_s

    start_s, start_cpu_s = time.monotonic(), own_cpu_s()
    with scratch_folder() as folder, ExitStack() as running:
        pods = running.enter_context(running_pods(folder, len(plan.traffic.pods), plan.pod_flags))
        flags = [*pods.picker_flags, f"--workers={arrangement.workers}"]
        service = _Service(folder, flags, running)
        results, disturbed_s = uvloop.run(play_and_disturb())
    cores_used = (own_cpu_s() - start_cpu_s) / (time.monotonic() - start_s)
    return Trial(measure(results, plan, cores_used), disturbed_s)
