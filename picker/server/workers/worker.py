"""One worker: the service with no port of its own, which answers its supervisor's questions."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, TypeAlias

import aiohttp
import uvloop
from prometheus_client.core import Metric

from picker.analysis.calculators import Assumptions
from picker.die_with_parent import die_with_parent
from picker.envoy import EnvoyFolder, reports_cluster
from picker.errors import InputError
from picker.extproc import PROCESS_FIELDS
from picker.replicas import PeerSettings
from picker.server.config import ConfigFile, LiveConfig
from picker.server.drain import ServingPicker
from picker.server.pod_client import pod_session
from picker.server.service import Service, start_logging
from picker.server.settings import Settings

Question: TypeAlias = Literal[
    "why_not_ready", "metrics", "status", "pods", "activity", "turn_unready", "close_port", "stop"
]
SocketKind: TypeAlias = Literal["ask", "grpc", "health", "door"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assignment:
    """All that a worker is started with."""

    settings: Settings
    file: ConfigFile | None
    assumptions: Assumptions
    secret: bytes = dataclasses.field(repr=False)
    home: Path  # A private folder, which holds the sockets.
    replica: str
    predecessors: tuple[Path, ...]  # The doors of the workers that these replace.

    def socket(self, kind: SocketKind, number: int) -> Path:
        return self.home / f"{kind}{number}"

    @property
    def doors(self) -> list[Path]:
        return [self.socket("door", number) for number in range(self.settings.workers)]


def run_worker(
    assignment: Assignment, number: int, parent_pid: int, errors: Connection, is_restart: bool
) -> None:
    """A worker's process. If it cannot start, it sends the reason on `errors`."""
    if not die_with_parent(parent_pid):
        return
    os.setsid()  # Ctrl-C reaches only the supervisor, which drains first.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until it can reload.
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("picker-worker")
    start_logging(f"worker {number}: " if assignment.settings.workers > 1 else "")
    if number:  # It would only repeat the first one's news.
        logging.getLogger("picker").setLevel(logging.WARNING)
    if assignment.settings.workers > 1:
        PROCESS_FIELDS["reports"] = reports_cluster(number)

    async def serve() -> None:
        config = LiveConfig(assignment.settings, assignment.file)
        if is_restart:  # So that it, too, knows of a file that is not in force.
            config.ask_to_reload()
        async with pod_session(config.settings) as session, AsyncExitStack() as cleanup:
            await Worker(assignment, number, config, session, cleanup).run()

    try:
        uvloop.run(serve())
    except InputError as error:
        errors.send(str(error)[:4000])
        raise SystemExit(2) from None


class Worker(Service):
    def __init__(
        self,
        assignment: Assignment,
        number: int,
        config: LiveConfig,
        session: aiohttp.ClientSession,
        cleanup: AsyncExitStack,
    ) -> None:
        self._assignment, self._worker_number = assignment, number
        self._is_dismissed = False
        super().__init__(config, assignment.assumptions, session, cleanup)

    @cached_property
    def _serving(self) -> ServingPicker:
        return ServingPicker(self._transport)

    def _claim_ports_and_folder(self) -> EnvoyFolder:
        return EnvoyFolder(self._settings.envoy_dir or self._assignment.home, None)

    def _secret(self) -> bytes:
        return self._assignment.secret

    def _peer_settings(self) -> PeerSettings:
        siblings = self._assignment.doors
        return dataclasses.replace(
            super()._peer_settings(),
            replica=self._assignment.replica,
            workers=self._settings.workers,
            door=siblings.pop(self._worker_number),
            other_doors=(*siblings, *self._assignment.predecessors),
        )

    async def _listen(self) -> None:
        def path(kind: SocketKind) -> Path:
            found = self._assignment.socket(kind, self._worker_number)
            found.unlink(missing_ok=True)
            return found

        await self._start_transport(f"unix:{path('grpc')}", f"unix:{path('health')}")
        server = await asyncio.start_unix_server(self._answer, path("ask"))
        self._cleanup.callback(server.close)

    def _announce_ready(self) -> None:
        """The supervisor does, once Envoy listens."""

    async def _drain(self) -> bool:
        """A SIGTERM to this worker alone drains it. Its supervisor has done so for the service."""
        if not self._is_dismissed:
            return await super()._drain()
        await self._serving.stop()
        return True

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers: dict[str, Callable[[], Awaitable[object]]] = {
            "why_not_ready": self._why_not_ready,
            "metrics": self._metric_families,
            "status": self._status,
            "pods": self._count_pods,
            "activity": self._serving.activity,
            "turn_unready": self._turn_unready,
            "close_port": self._close_port,
            "stop": self._dismiss,
        }
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if answer := answers.get((await reader.readline()).decode().strip()):
                writer.write(pickle.dumps(await answer()))
                await writer.drain()

    async def _metric_families(self) -> list[bytes]:
        """Pickled one at a time, so that a large pool's hold up no request."""
        self._recorder.flush()
        families = []
        for family in self._metrics.registry.collect():
            samples = [tuple(sample[:3]) for sample in family.samples]
            families.append(pickle.dumps((family.name, family.documentation, family.type, samples)))
            await asyncio.sleep(0)
        return families

    async def _count_pods(self) -> int:
        return len(self._router.pods)

    async def _turn_unready(self) -> None:
        self._queue.drain()
        await self._serving.turn_unready()

    async def _close_port(self) -> None:
        self._serving.close_port(self._settings.drain_timeout)

    async def _dismiss(self) -> None:
        self._is_dismissed = True
        self._ask_to_stop()


def read_family(pickled: bytes) -> Metric:
    """One item of a worker's answer to `metrics`."""
    name, documentation, kind, samples = pickle.loads(pickled)
    family = Metric(name, documentation, kind)
    for sample in samples:
        family.add_sample(*sample)
    return family
