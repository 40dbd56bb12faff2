"""Pods and replicas that can each be killed, stopped and started again. All are our children."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from itertools import cycle
from pathlib import Path
from typing import get_args

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadgen.bench.chaos.traffic import Door, Envoy
from loadgen.pod import write_tokenizer
from loadgen.stack import (
    HOST,
    ReplicaSlots,
    Slot,
    family,
    free_ports,
    http_status,
    picking_pids,
    running_envoy,
    running_gateway,
    running_module,
    wait_until,
)
from picker.envoy import EnvoyFolder, render_envoy_config
from picker.server import Settings

TIME_SCALE = 5
CHUNK_TOKENS = 64

# Each is zero in a sound stack that has no request open.
_REPLICA_COUNTS = (
    "picker_requests_in_flight",
    "picker_peer_requests_in_flight",
    "picker_queue_size",
    "picker_pod_sick",
    "picker_pod_unreachable",
    "picker_faults_total",
    "picker_log_dropped_lines_total",
)
_EJECTED = ("picker_pod_sick",)
_POD_COUNTS = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_SETTLE_S = 30
_POLL_S = 0.25


class Child:
    process: subprocess.Popen[bytes]

    def __init__(self) -> None:
        self._life = ExitStack()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._life.close()

    @asynccontextmanager
    async def stalled(self) -> AsyncIterator[None]:
        (pid,) = picking_pids(self.process.pid)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)


class Pod(Child):
    def __init__(self, folder: Path, port: int, events_port: int, cache_tokens: int) -> None:
        super().__init__()
        self.port, self.endpoint = port, f"{HOST}:{port}"
        self._output = folder / f"pod-{port}.out"
        self._flags = [
            *(f"--port={port}", f"--events-port={events_port}", f"--hash-seed={port}"),
            *(f"--cache-tokens={cache_tokens}", f"--time-scale={TIME_SCALE}"),
            *(f"--chunk-tokens={CHUNK_TOKENS}", "--digests"),
        ]

    def start(self) -> None:
        pod = running_module(["loadgen", "pod", *self._flags], self._output)
        self.process = self._life.enter_context(pod)

    def wait_until_ready(self) -> None:
        def answers() -> bool:
            return http_status(self.port, "/health") == 200

        wait_until(answers, self.process, "a simulated pod", self._output)


class Replica(Child):
    def __init__(
        self, slots: ReplicaSlots, slot: Slot, door: Door, envoy_flags: list[str] | None = None
    ) -> None:
        super().__init__()
        self.slot, self.door = slot, door
        self._slots, self._envoy_flags = slots, envoy_flags

    def start(self) -> None:
        self.process = self._life.enter_context(self._slots.running(self.slot, self._envoy_flags))

    def wait_until_ready(self) -> None:
        self._slots.wait_until_ready(self.slot, self.process)

    def last_words(self) -> str:
        return self._slots.output(self.slot).read_text(errors="replace").strip().rpartition("\n")[2]

    def kill_envoy(self) -> None:
        for pid, name in family(self.process.pid).items():
            if name == "envoy":
                os.kill(pid, signal.SIGKILL)


class Stack:
    def __init__(
        self, folder: Path, pods: int, replicas: int, cache_tokens: int, running: ExitStack
    ) -> None:
        """The replicas take the kinds of Envoy in turn."""
        ports = free_ports(2 * pods)
        self.pods = [
            Pod(folder, ports[i], ports[i + 1], cache_tokens) for i in range(0, 2 * pods, 2)
        ]
        _start_all(self.pods, running)
        flags = [
            f"--endpoints={','.join(pod.endpoint for pod in self.pods)}",
            f"--tokenizer={write_tokenizer(folder / 'tokenizer')}",
        ]
        slots = ReplicaSlots(folder, replicas, flags, linked=True)
        self.log_dir = slots.log_dir
        self.replicas = [
            _replica(slots, slot, envoy, folder, running)
            for slot, envoy in zip(slots.slots, cycle(get_args(Envoy)))
        ]
        _start_all(self.replicas, running)
        for replica in self.replicas:
            if replica.door.envoy == "sidecar":
                running.enter_context(_running_sidecar(replica.slot, folder))

    async def ejections(self, session: aiohttp.ClientSession) -> set[str]:
        """A line for each replica that has a pod ejected now, or does not say."""
        return {
            f"{name} is {value:g} behind the {replica.door.envoy} Envoy"
            for replica in self.replicas
            for name, value in (await read_counts(session, replica.slot.metrics, _EJECTED)).items()
            if value
        }

    async def leftovers(self, session: aiohttp.ClientSession) -> list[str]:
        """The counts that do not come back to zero, or else the replicas that have crashed."""
        if crashed := [each for each in self.replicas if each.process.poll() is not None]:
            return [f"a replica exited: {each.last_words()}" for each in crashed]
        pages = [(each.slot.metrics, _REPLICA_COUNTS) for each in self.replicas]
        deadline_s = time.monotonic() + _SETTLE_S
        while True:
            left = [
                f"{name} is {value:g} on port {port}"
                for port, names in [*pages, *((pod.port, _POD_COUNTS) for pod in self.pods)]
                for name, value in (await read_counts(session, port, names)).items()
                if value
            ]
            if not left or time.monotonic() > deadline_s:
                return left
            await asyncio.sleep(_POLL_S)


async def read_counts(
    session: aiohttp.ClientSession, port: int, names: tuple[str, ...]
) -> dict[str, float]:
    """Each name's series, added up. A page or a name that is missing gives NaN."""
    try:
        async with session.get(f"http://{HOST}:{port}/metrics") as response:
            lines = (await response.text()).splitlines(keepends=True)
    except (aiohttp.ClientError, TimeoutError):
        lines = []
    families = text_string_to_metric_families("".join(x for x in lines if x.startswith(names)))
    samples = [sample for each in families for sample in each.samples]
    values = {name: [abs(s.value) for s in samples if s.name == name] for name in names}
    return {name: sum(found) if found else float("nan") for name, found in values.items()}


def _replica(
    slots: ReplicaSlots, slot: Slot, envoy: Envoy, folder: Path, running: ExitStack
) -> Replica:
    if envoy == "gateway":
        gateway = running.enter_context(running_gateway([slot.grpc], folder))
        return Replica(slots, slot, Door(gateway.port, envoy), [])
    flags = [f"--envoy-dir={folder / str(slot.listen)}"] if envoy == "sidecar" else None
    return Replica(slots, slot, Door(slot.listen, envoy), flags)


def _running_sidecar(slot: Slot, folder: Path) -> AbstractContextManager[int]:
    shared = EnvoyFolder(folder / str(slot.listen), Settings().for_envoy())
    config = render_envoy_config(Settings().for_envoy(), (HOST, slot.listen), (), shared)
    name, ready = f"sidecar-{slot.listen}", (slot.listen, "/health")
    return running_envoy(name, config, folder, ready=ready, settle_s=1)


def _start_all(children: list[Pod] | list[Replica], running: ExitStack) -> None:
    for child in children:
        child.start()
        running.callback(child.kill)
    for child in children:
        child.wait_until_ready()
