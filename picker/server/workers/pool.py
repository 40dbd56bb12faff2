"""The workers' processes: starting them, starting them again, and asking them things.

Only a worker that has exited is started again. A stuck one is left running, and Envoy passes it
over. The requests that a worker had open when it died get no record in the decision log.
"""

import asyncio
import contextlib
import dataclasses
import logging
import multiprocessing
import os
import pickle
import time
from typing import Any, Literal

from picker.errors import InputError
from picker.server.config import LiveConfig
from picker.server.workers.worker import Assignment, Question, run_worker

_log = logging.getLogger(__name__)

_POLL_S = 0.1
_MAX_BACKOFF_S = 5.0
_STABLE_S = 30.0  # A worker that lived this long did not die of its start.
_ANSWER_S = 5.0
_STOP_S = 10.0


class NoAnswerError(Exception):
    """The worker is starting, dead or stuck."""


class WorkerProcess:
    """One worker's place, which a new process takes when the last has died."""

    def __init__(self, assignment: Assignment, number: int) -> None:
        """Forks, which costs no second round of imports. So no event loop or thread may run yet."""
        self.number, self.restarts = number, 0
        self._assignment = assignment
        self._start("fork")

    def _start(self, method: Literal["fork", "spawn"]) -> None:
        self._errors, errors = multiprocessing.Pipe(duplex=False)
        arguments = self._assignment, self.number, os.getpid(), errors, method == "spawn"
        context: Any = multiprocessing.get_context(method)
        with errors:
            process = context.Process(target=run_worker, args=arguments)
            process.start()
        self._process: multiprocessing.Process = process

    def require_running(self) -> None:
        if not self._process.is_alive():
            raise InputError(self._last_words() or f"worker {self.number} {self._fate()}")

    async def keep_running(self, config: LiveConfig) -> None:
        backoff_s = 0.0
        while True:
            started_s = time.monotonic()
            while self._process.is_alive():
                await asyncio.sleep(2 * _POLL_S)
            cause = self._last_words()
            fate = f"could not start: {cause}" if cause else self._fate()
            _log.warning("worker %d %s; starting it again", self.number, fate)
            await asyncio.sleep(0 if time.monotonic() - started_s > _STABLE_S else backoff_s)
            backoff_s = min(2 * backoff_s or _POLL_S, _MAX_BACKOFF_S)
            self._assignment = dataclasses.replace(self._assignment, settings=config.settings)
            self.restarts += 1
            self._start("spawn")

    async def ask(self, question: Question) -> Any:
        path = self._assignment.socket("ask", self.number)
        try:
            async with asyncio.timeout(_ANSWER_S):
                reader, writer = await asyncio.open_unix_connection(path)
                with contextlib.closing(writer):
                    writer.write(f"{question}\n".encode())
                    return pickle.loads(await reader.read())  # Only our own user can write there.
        except (OSError, EOFError, pickle.UnpicklingError):
            raise NoAnswerError from None

    def signal(self, number: int) -> None:
        if self._process.is_alive() and self._process.pid:
            os.kill(self._process.pid, number)

    async def stop(self) -> None:
        """Gives it time to write its last records, if it still answers."""
        with contextlib.suppress(NoAnswerError, TimeoutError):
            await self.ask("stop")
            async with asyncio.timeout(_STOP_S):
                while self._process.is_alive():
                    await asyncio.sleep(_POLL_S / 5)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def _last_words(self) -> str | None:
        with contextlib.suppress(EOFError):
            return self._errors.recv() if self._errors.poll() else None
        return None

    def _fate(self) -> str:
        status = self._process.exitcode or 0
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def ask_all(workers: list[WorkerProcess], question: Question) -> dict[WorkerProcess, Any]:
    """The answers of those that give one."""
    answers = {}

    async def ask(worker: WorkerProcess) -> None:
        with contextlib.suppress(NoAnswerError):
            answers[worker] = await worker.ask(question)

    await asyncio.gather(*map(ask, workers))
    return {worker: answers[worker] for worker in workers if worker in answers}


async def why_none_is_ready(workers: list[WorkerProcess]) -> str | None:
    """None as soon as one says that it is ready, so that a stuck one delays no probe."""
    cause = "no worker answers"
    asking = [asyncio.create_task(ask_all([worker], "why_not_ready")) for worker in workers]
    try:
        for answered in asyncio.as_completed(asking):
            for cause in (await answered).values():
                if cause is None:
                    return None
        return cause
    finally:
        for task in asking:
            task.cancel()
