"""One vLLM pod without clock or I/O: continuous batching, first come first served.

The driver owns time:

    engine.submit(job, now_s)     # may bring `busy_until_s` forward, as may `abort`
    engine.start(now_s)           # when `busy_until_s` is None; sets it if there is work
    outcome = engine.finish()     # at `busy_until_s`; then start again

What lies between `start` and `finish` is a run: one step with prefill in it, or any number of plain
decode steps, summed in closed form.

As in vLLM, a job is admitted if its prompt fits in the blocks that are free now, and it takes them
only as it computes. When a running job finds none free, the job admitted last is pre-empted: its
blocks are freed, though they stay cached, and it goes to the head of the queue. It later prefills
its prompt and its output so far, less what is still cached. Its client sees only a pause.
"""

from collections import deque
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import ceil, sqrt
from typing import Generic, NamedTuple, TypeVar

from picker.analysis.calculators import Profile
from picker.analysis.sim.block_pool import Block, BlockPool

Tag = TypeVar("Tag")

HANDOVER_S = 0.01  # from a prefill pod to a decode pod, before any token moves
_KEY_MASK = (1 << 62) - 1


class TooLargeError(ValueError):
    """The request would not fit even in an empty cache."""


@dataclass(slots=True, eq=False)
class Job(Generic[Tag]):
    tag: Tag  # the driver's own handle
    prompt_tokens: int
    output_tokens: int
    keys: list[int]  # one per full block; any beyond the prompt name blocks that the output fills
    reads_cache: bool = True
    prefilled_elsewhere: bool = False  # the driver waits for `transfer_s` before submitting it

    # These four describe its first admission, and a pre-emption leaves them as they are.
    cached_tokens: int = field(default=0, init=False)
    received_tokens: int = field(default=0, init=False)  # those of them from outside this cache
    admitted_s: float | None = field(default=None, init=False)
    first_token_s: float | None = field(default=None, init=False)

    running: bool = field(default=False, init=False)
    preemptions: int = field(default=0, init=False)
    ended: bool = field(default=False, init=False)

    # The engine's bookkeeping.
    computed: int = field(default=0, init=False)  # while decoding, as of the last milestone
    allocated: int = field(default=0, init=False)
    blocks: list[Block] = field(default_factory=list, init=False)
    prefill_tokens: int = field(init=False)  # the prompt, and any output from before a pre-emption
    decoding: bool = field(default=False, init=False)
    first_token_step: int = field(default=0, init=False)  # as if it had never been pre-empted

    def __post_init__(self) -> None:
        self.prefill_tokens = self.prompt_tokens


class Stored(NamedTuple, Generic[Tag]):
    job: Job[Tag]
    first_block: int
    keys: list[int]


class Removed(NamedTuple):
    keys: list[int]


class Cleared(NamedTuple):
    pass


class Outcome(NamedTuple, Generic[Tag]):
    first_tokens: list[Job[Tag]]
    finished: list[Job[Tag]]  # aborted jobs are not listed
    events: list[Stored[Tag] | Removed | Cleared]


class Engine(Generic[Tag]):
    def __init__(self, profile: Profile, block_size: int, slowdown: float = 1.0) -> None:
        self.profile = profile
        self.block_size = block_size
        self.slowdown = slowdown
        self.pool = BlockPool(profile.cache_tokens // block_size)
        self.busy_until_s: float | None = None
        self.running = 0
        self.preemptions = 0
        self.decoded_tokens = 0  # in all; a prefill yields each request's first token

        self._waiting: deque[Job[Tag]] = deque()
        self._out_of_room = False  # the head of the queue need not try again until that changes
        self._prefilling: list[Job[Tag]] = []
        self._aborted: list[Job[Tag]] = []
        self._events: list[Stored[Tag] | Removed | Cleared] = []

        # Decoding jobs advance together, so a step counter and two sums describe them all. Each
        # is looked at only at its milestones: taking a block, filling one, and ending.
        self._step = 0
        self._decoding = 0
        self._decode_context = 0
        self._milestones: list[tuple[int, int, Job[Tag]]] = []  # heap of step, seniority, job
        self._seniority = 0
        self._ending: list[Job[Tag]] = []

        self._run_start_s = 0.0
        self._run_steps = 0
        self._first_step_s = 0.0
        self._step_growth_s = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def kv_usage(self) -> float:
        """The share of blocks that live requests hold: zero on an idle pod with a full cache."""
        return 1 - self.pool.free / self.pool.capacity

    def generated(self, job: Job[Tag]) -> int:
        """Output tokens that a job, unless aborted, had at the end of the last run."""
        if not job.decoding:
            return job.prefill_tokens - job.prompt_tokens
        return min(job.output_tokens, self._step - job.first_token_step + 1)

    def fits(self, job: Job[Tag]) -> bool:
        # The last output token is never fed back, so it takes no room.
        return self._blocks_for(job.prompt_tokens + job.output_tokens - 1) <= self.pool.capacity

    def transfer_s(self, job: Job[Tag]) -> float:
        """How long it takes to fetch, from a prefill pod, the part of a prompt that is not here."""
        missing = job.prompt_tokens - len(self._match(job)) * self.block_size
        return (HANDOVER_S + missing * self.profile.transfer_token_s) * self.slowdown

    def submit(self, job: Job[Tag], now_s: float) -> None:
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise ValueError("a job needs at least one prompt token and one output token")
        if not self.fits(job):
            raise TooLargeError(
                f"a request of {job.prompt_tokens + job.output_tokens} tokens does not fit in a "
                f"cache of {self.pool.capacity * self.block_size}"
            )
        self._waiting.append(job)
        if self._can_admit():
            self._cut_run(now_s)

    def abort(self, job: Job[Tag], now_s: float) -> None:
        """A queued job leaves at once; a running one at the end of the current step."""
        if job.ended:
            return
        if not job.running:
            self._waiting.remove(job)
            job.ended = True
            self._out_of_room = False
        else:
            self._aborted.append(job)
        if self.busy_until_s is None:
            self._drop_aborted()
        else:
            self._cut_run(now_s)

    def reset(self) -> bool:
        """Empty the cache unless it is in use. As in vLLM, the event waits for the next step."""
        if not self.pool.reset():
            return False
        self._events = [Cleared()]
        return True

    def start(self, now_s: float, max_steps: int | None = None) -> float | None:
        """Begin the next run and return when it ends, or None if there is nothing to do."""
        profile, steps, prefill_s = self.profile, 0, 0.0
        if not (self._prefilling or self._can_admit()):
            if not self._decoding:
                return None
            steps = self._milestones[0][0] - self._step
            if self.pool.free < self._decoding and self._next_milestone_preempts():
                steps -= 1  # that step has a smaller batch, so it is a run of its own
            if max_steps is not None and max_steps < steps:
                steps = max_steps
        if not steps:
            steps, preemptions = 1, self.preemptions
            self._pass_milestones(self._step + 1)  # running jobs take their blocks first
            if self.preemptions == preemptions:  # a step that pre-empts admits nothing
                prefill_s = self._schedule_prefill(profile.step_tokens - self._decoding, now_s)
        decoding = self._decoding
        step_s = (
            profile.step_s
            + profile.token_s * decoding
            + profile.decode_context_s * (self._decode_context + decoding)
            + prefill_s
        )
        self._run_start_s = now_s
        self._first_step_s = step_s * self.slowdown
        self._step_growth_s = profile.decode_context_s * decoding * self.slowdown
        self._set_run_steps(steps)
        return self.busy_until_s

    def finish(self) -> Outcome[Tag]:
        end_s = self.busy_until_s
        assert end_s is not None, "no run has been started"
        self.busy_until_s = None
        self._step += self._run_steps
        self.decoded_tokens += self._decoding * self._run_steps
        self._decode_context += self._decoding * self._run_steps
        self._pass_milestones(self._step)

        first_tokens = []
        if self._prefilling:
            prefilled = [job for job in self._prefilling if job.computed == job.prefill_tokens]
            del self._prefilling[: len(prefilled)]  # only the last can be unfinished
            for job in prefilled:
                self._begin_decoding(job)
                if job.first_token_s is None:
                    job.first_token_s = end_s
                    first_tokens.append(job)

        finished, self._ending = self._ending, []
        for job in finished:
            self._end(job)
        if self._aborted:
            first_tokens = [job for job in first_tokens if job not in self._aborted]
            finished = [job for job in finished if job not in self._aborted]
            self._drop_aborted()
        events, self._events = self._events, []
        return Outcome(first_tokens, finished, events)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _can_admit(self) -> bool:
        return (
            bool(self._waiting)
            and not self._out_of_room
            and self.running < self.profile.max_sequences
        )

    def _schedule_prefill(self, budget: int, now_s: float) -> float:
        profile = self.profile
        cost_s = 0.0
        job = self._prefilling[0] if self._prefilling else None
        while budget > 0 and (job := job or self._admit(now_s)):
            chunk = min(budget, job.prefill_tokens - job.computed)
            if self._blocks_for(job.computed + chunk) - job.allocated > self.pool.free:
                self._preempt_newest()  # this job: others took the room that it was admitted to
                break
            context = job.computed + chunk / 2
            cost_s += chunk * (profile.token_s + profile.prefill_context_s * context)
            self._grow(job, job.computed + chunk)
            budget -= chunk
            job = None
        return cost_s

    def _admit(self, now_s: float) -> Job[Tag] | None:
        if not self._can_admit():
            return None
        job = self._waiting[0]
        hits = self._match(job)
        spare = self.pool.free - (self._blocks_for(job.prefill_tokens) - len(hits))
        if spare < len(hits) and spare < sum(not block.users for block in hits):
            self._out_of_room = True
            return None
        self._waiting.popleft()
        self.pool.touch(hits)
        self.running += 1
        self._prefilling.append(job)
        job.running = True
        job.blocks = hits
        job.allocated = len(hits)
        job.computed = len(hits) * self.block_size
        if not job.preemptions:
            job.cached_tokens = job.computed
            job.admitted_s = now_s
            if job.prefilled_elsewhere:
                self._receive(job, job.prompt_tokens - 1 - job.computed)
        return job

    def _match(self, job: Job[Tag]) -> list[Block]:
        # One token is always computed, so a block that ends the prefill cannot be a hit.
        usable = (job.prefill_tokens - 1) // self.block_size if job.reads_cache else 0
        return self.pool.match(job.keys[:usable])

    def _receive(self, job: Job[Tag], tokens: int) -> None:
        if not job.preemptions:
            job.received_tokens = tokens
            job.cached_tokens += tokens
        self._grow(job, job.computed + tokens)

    def _grow(self, job: Job[Tag], computed: int) -> None:
        job.computed = computed
        missing = -(-computed // self.block_size) - job.allocated
        if missing:
            job.allocated += missing
            if evicted := self.pool.allocate(missing):
                self._events.append(Removed(evicted))
        named = len(job.blocks)
        if keys := job.keys[named : computed // self.block_size]:
            job.blocks += self.pool.store(keys)
            self._events.append(Stored(job, named, keys))
            if self._out_of_room and self._waiting[0].keys[named : named + 1] == keys[:1]:
                self._out_of_room = False  # the head of the queue can share these blocks

    def _begin_decoding(self, job: Job[Tag]) -> None:
        job.decoding = True
        job.first_token_step = self._step - (job.prefill_tokens - job.prompt_tokens)
        self._decoding += 1
        self._decode_context += job.prefill_tokens
        self._seniority += 1
        self._plan_milestone(job, self._seniority)

    def _plan_milestone(self, job: Job[Tag], seniority: int) -> None:
        last = job.prompt_tokens + job.output_tokens - 1
        if job.computed == last:
            self._ending.append(job)
            return
        computed = job.allocated * self.block_size
        if len(job.blocks) == job.allocated or len(job.keys) < job.allocated:
            computed += 1  # nothing to store when this block fills, so wait until one is needed
        step = job.first_token_step + min(computed, last) - job.prompt_tokens
        heappush(self._milestones, (step, seniority, job))

    def _pass_milestones(self, until_step: int) -> None:
        milestones = self._milestones
        while milestones and milestones[0][0] <= until_step:
            step, seniority, job = milestones[0]
            computed = job.prompt_tokens + step - job.first_token_step
            if computed > job.allocated * self.block_size and not self.pool.free:
                self._preempt_newest()
                continue
            heappop(milestones)
            self._grow(job, computed)
            self._plan_milestone(job, seniority)

    def _next_milestone_preempts(self) -> bool:
        due, size = self._milestones[0][0], self.block_size
        return self.pool.free < sum(
            job.prompt_tokens + due - job.first_token_step > job.allocated * size
            for step, _, job in self._milestones
            if step == due
        )

    def _preempt_newest(self) -> None:
        if self._prefilling:
            job = self._prefilling[-1]
        else:
            newest = max(self._milestones, key=lambda entry: entry[1])
            self._milestones.remove(newest)
            heapify(self._milestones)
            job = newest[2]
            job.prefill_tokens = job.prompt_tokens + self.generated(job)
            self._store_output(job)
        self._release(job)
        job.decoding = False
        job.preemptions += 1
        self.preemptions += 1
        self._waiting.appendleft(job)

    def _store_output(self, job: Job[Tag]) -> None:
        """Give keys to the output blocks that came with none, so that the job can hit them."""
        computed = job.prefill_tokens - 1
        own = hash((*job.keys[-1:], self._step, self.preemptions)) & _KEY_MASK
        job.keys = [*job.keys, *range(own + len(job.keys), own + computed // self.block_size)]
        self._grow(job, computed)

    def _release(self, job: Job[Tag]) -> None:
        """Take a job out of the batch, and free its blocks."""
        if job.decoding:
            self._decoding -= 1
            self._decode_context -= job.prompt_tokens + self._step - job.first_token_step
        else:
            self._prefilling.remove(job)
        self.pool.release(job.blocks, unnamed=job.allocated - len(job.blocks))
        job.blocks = []
        job.running = False
        self.running -= 1
        self._out_of_room = False

    def _end(self, job: Job[Tag]) -> None:
        self._release(job)
        job.ended = True

    def _drop_aborted(self) -> None:
        for job in self._aborted:
            if not job.ended:
                self._end(job)
        self._aborted.clear()
        self._milestones = [entry for entry in self._milestones if not entry[2].ended]
        heapify(self._milestones)

    def _set_run_steps(self, steps: int) -> None:
        self._run_steps = steps
        mean_step_s = self._first_step_s + self._step_growth_s * (steps - 1) / 2
        self.busy_until_s = self._run_start_s + steps * mean_step_s

    def _cut_run(self, now_s: float) -> None:
        """End the run with the step that is under way at `now_s`."""
        if self.busy_until_s is None or self._run_steps == 1 or now_s >= self.busy_until_s:
            return
        # The run's length is quadratic in its steps. This form of the root is stable at no growth.
        elapsed_s = max(0.0, now_s - self._run_start_s)
        linear_s = self._first_step_s - self._step_growth_s / 2
        root = sqrt(linear_s * linear_s + 2 * self._step_growth_s * elapsed_s)
        self._set_run_steps(min(self._run_steps, max(1, ceil(2 * elapsed_s / (linear_s + root)))))
        self.busy_until_s = max(self.busy_until_s, now_s)  # rounding must not turn time back
