"""What one life of a pod holds, from its start to its crash."""

import time

from loadgen.pod.api.requests import RefusalError
from loadgen.pod.api.sidecar import Sidecar
from loadgen.pod.engine import Adapters, Publisher, Runner
from loadgen.pod.faults import Faults
from loadgen.pod.settings import PodSettings

_BUSY = (
    "The engine is currently busy and cannot accept new requests. "
    "Please try again later or on a different instance."
)
_WAITING_WEIGHT = 4  # vLLM's, against one for a running request


class PodState:
    def __init__(self, settings: PodSettings, endpoint: str, publishers: list[Publisher]) -> None:
        self.settings, self.endpoint, self.publishers = settings, endpoint, publishers
        self.started_s = time.time()
        self.adapters = Adapters(settings)
        self.faults = Faults()
        self.sidecar = Sidecar(settings.prefillers)
        self.runners = [
            Runner(settings, rank, self.adapters, publishers[index] if publishers else None)
            for index, rank in enumerate(settings.rank_numbers)
        ]
        self._turn = 0

    def runner_for(self, rank_header: str | None) -> Runner:
        """The rank that is asked for, or else the least busy, with ties taken in turn."""
        runners = self.runners
        try:
            index = int(rank_header or "")
        except ValueError:
            self._turn = (self._turn + 1) % len(runners)
            return min(
                runners[self._turn :] + runners[: self._turn],
                key=lambda runner: runner.engine.waiting * _WAITING_WEIGHT + runner.engine.running,
            )
        if not 0 <= index < len(runners):
            message = f"data_parallel_rank {index} is out of range [0, {len(runners)})."
            raise RefusalError(400, message)
        return runners[index]

    def check_admission(self, requests: int) -> None:
        """Refuses these new requests if the pod is full. As in vLLM, running ones count too."""
        limit = 0 if self.faults.switches.queue == "full" else self.settings.max_num_queued_reqs
        if limit is not None and sum(len(each.live) for each in self.runners) + requests > limit:
            raise RefusalError(503, _BUSY)

    def switch(self, changes: dict[str, object]) -> None:
        self.faults.switch(changes)
        for publisher in self.publishers:
            publisher.set_fault(self.faults.switches.events)

    async def close(self) -> None:
        for runner in self.runners:
            runner.close()
        await self.sidecar.close()
