"""The simulator's engine, with what only a served pod has: adapter slots and further caches."""

from collections import Counter, OrderedDict
from dataclasses import replace

from loadgen.pod.engine.adapters import Adapters
from loadgen.pod.engine.generation import Generation
from loadgen.pod.engine.tiers import CpuTier, WindowGroup
from loadgen.pod.settings import PodSettings
from picker.analysis.sim import Block, Engine, Job


class PodEngine(Engine[Generation]):
    def __init__(self, settings: PodSettings, adapters: Adapters) -> None:
        profile = settings.profile
        if settings.cache_tokens is not None:
            profile = replace(profile, cache_tokens=settings.cache_tokens)
        super().__init__(profile, settings.block_size, 1 / settings.time_scale)
        self.cpu = CpuTier(settings) if settings.offload_tokens else None
        self.window = WindowGroup(settings) if settings.sliding_window else None
        self.tiers = [tier for tier in (self.window, self.cpu) if tier]
        self.adapter_loads = 0
        self._slots = adapters.slots
        self._adapter_load_s = settings.adapter_load_s
        # Adapters by id: those on the GPU, least recently used first, and those in use.
        self._resident = OrderedDict.fromkeys(list(adapters.ids.values())[: self._slots])
        self._in_use = Counter[int]()
        self._stall_s = 0.0

    def reset(self, *, announced: bool = True) -> bool:
        if not super().reset():
            return False
        for tier in self.tiers:
            tier.blocks.clear()
        if not announced:
            self._events.clear()
        return True

    def submit(self, job: Job[Generation], now_s: float) -> None:
        if self._slots:
            self._out_of_room = False  # this job may pass others that wait for a slot
        super().submit(job, now_s)

    def _schedule_prefill(self, budget: int, now_s: float) -> float:
        self._stall_s = 0.0
        return super()._schedule_prefill(budget, now_s) + self._stall_s

    def _match(self, job: Job[Generation]) -> list[Block]:
        hits = super()._match(job)
        if self.window:
            job.tag.shared_blocks = len(hits)
            del hits[self.window.usable(job.keys, len(hits)) :]
        return hits

    def _admit(self, now_s: float) -> Job[Generation] | None:
        if self._in_use and self._can_admit() and not self._pass_jobs_without_a_slot():
            self._out_of_room = True
        job = super()._admit(now_s)
        if job and job.tag.sampling.adapter_id is not None:
            self._take_slot(job.tag.sampling.adapter_id)
        if (
            job
            and self.cpu
            and job.reads_cache
            and (job.preemptions or not job.prefilled_elsewhere)
        ):
            wanted = job.keys[len(job.blocks) : (job.prefill_tokens - 1) // self.block_size]
            tokens = self.cpu.count_leading(wanted) * self.block_size
            self._receive(job, tokens)
            self._stall_s += tokens * self.profile.transfer_token_s
        return job

    def _release(self, job: Job[Generation]) -> None:
        super()._release(job)
        if (adapter := job.tag.sampling.adapter_id) is not None:
            self._in_use -= Counter([adapter])

    def _pass_jobs_without_a_slot(self) -> bool:
        """Bring the first job that can run to the head of the queue, if there is one."""
        for job in self._waiting:
            adapter = job.tag.sampling.adapter_id
            if adapter is None or adapter in self._in_use or len(self._in_use) < self._slots:
                self._waiting.remove(job)
                self._waiting.appendleft(job)
                return True
        return False

    def _take_slot(self, adapter: int) -> None:
        self._in_use[adapter] += 1
        if adapter not in self._resident:
            if len(self._resident) == self._slots:
                del self._resident[next(a for a in self._resident if a not in self._in_use)]
            self._resident[adapter] = None
            self._stall_s += self._adapter_load_s
            self.adapter_loads += 1
        self._resident.move_to_end(adapter)
