"""Simulated pods behind the live router, in a pool that can grow and shrink while it serves."""

from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush

from msgspec.structs import replace

from picker.analysis.sim import Arrival, Engine, Job, MeteredPod, Served, Setup
from picker.analysis.traces import Request, block_keys
from picker.core import PodMetrics

BLOCK_TOKENS = 250
# Output tokens are counted when a run of steps ends, so a run must be short beside a scrape.
_MAX_RUN_STEPS = 16


class _Pod(MeteredPod):
    """It also keeps the token counters that the scaling signal reads."""

    def __init__(self, engine: Engine[int]) -> None:
        super().__init__(engine)
        self.jobs: dict[int, Job[int]] = {}
        self.prompt_tokens = self.hit_tokens = self.ended_output_tokens = 0

    def metrics(self) -> PodMetrics:
        open_output_tokens = sum(map(self.engine.generated, self.jobs.values()))
        return replace(
            super().metrics(),
            prompt_tokens_total=self.prompt_tokens,
            cache_hit_tokens_total=self.hit_tokens,
            output_tokens_total=self.ended_output_tokens + open_output_tokens,
        )


class Pool:
    """A pod joins with an empty cache. One that leaves gets no more requests, and drains."""

    def __init__(self, setup: Setup, on_end: Callable[[Request, Served], None]) -> None:
        self.ready: list[int] = []  # Oldest first.
        self.by_minute: defaultdict[int, list[Served]] = defaultdict(list)  # Of their arrival.
        self._profile = setup.profile
        self._router = setup.balancer(BLOCK_TOKENS)
        self._on_end = on_end
        self._pods: dict[int, _Pod] = {}
        self._added = self._sent = 0
        self._open: dict[int, Request] = {}  # Oldest first.
        self._run_ends: list[tuple[float, int]] = []  # A heap. A run cut short leaves a stale one.

    @property
    def alive(self) -> int:
        """The pods that are ready or still draining."""
        return len(self._pods)

    def has_answered_all_before(self, time_s: float) -> bool:
        return not self._open or next(iter(self._open.values())).arrival_s >= time_s

    def add_pod(self, now_s: float) -> None:
        pod = self._pods[self._added] = _Pod(Engine(self._profile, BLOCK_TOKENS))
        self.ready.append(self._added)
        self._router.add_pod(now_s)
        self._router.scraped(self._added, pod.metrics(), now_s)
        self._added += 1

    def remove_newest_pod(self, now_s: float) -> None:
        self._router.remove_pod(self.ready.pop(), now_s)

    def scrape(self, now_s: float) -> dict[int, PodMetrics]:
        for number in [n for n, pod in self._pods.items() if not (pod.jobs or n in self.ready)]:
            del self._pods[number]
        pages = {number: self._pods[number].metrics() for number in self.ready}
        for number, metrics in pages.items():
            self._router.scraped(number, metrics, now_s)
        return pages

    def send(self, request: Request) -> None:
        now_s, tag, tokens = request.arrival_s, self._sent, request.prompt_tokens
        self._sent += 1
        keys = block_keys(request, BLOCK_TOKENS)
        arrival = Arrival(tag, request, tokens, keys[: tokens // BLOCK_TOKENS])
        number = self._router.route(arrival, now_s)
        assert number is not None, "this router holds no request"
        pod = self._pods[number]
        engine, planned_end_s = pod.engine, pod.engine.busy_until_s
        self._open[tag], pod.jobs[tag] = request, Job(tag, tokens, request.output_tokens, keys)
        engine.submit(pod.jobs[tag], now_s)
        if planned_end_s is None:
            engine.start(now_s, _MAX_RUN_STEPS)
        if engine.busy_until_s not in (None, planned_end_s):
            heappush(self._run_ends, (engine.busy_until_s or 0.0, number))

    def advance(self, until_s: float) -> None:
        run_ends, router = self._run_ends, self._router
        while run_ends and run_ends[0][0] <= until_s:
            now_s, number = heappop(run_ends)
            pod = self._pods.get(number)
            if pod is None or pod.engine.busy_until_s != now_s:
                continue
            outcome = pod.engine.finish()
            router.hear(number, outcome.events, now_s)
            for job in outcome.first_tokens:
                pod.prompt_tokens += job.prompt_tokens
                pod.hit_tokens += job.cached_tokens
                router.first_token(job.tag, now_s)
            for job in outcome.finished:
                self._end(number, job, now_s)
            if (end_s := pod.engine.start(now_s, _MAX_RUN_STEPS)) is not None:
                heappush(run_ends, (end_s, number))

    def _end(self, number: int, job: Job[int], now_s: float) -> None:
        assert job.first_token_s is not None
        pod, request = self._pods[number], self._open.pop(job.tag)
        del pod.jobs[job.tag]
        pod.count(job)
        pod.ended_output_tokens += job.output_tokens
        self._router.finish(job.tag, job.cached_tokens, now_s)
        start_s = request.arrival_s
        tokens = job.prompt_tokens, job.cached_tokens, job.output_tokens
        served = Served(
            job.tag, start_s, number, *tokens, job.first_token_s - start_s, now_s - start_s
        )
        self.by_minute[int(start_s // 60)].append(served)
        self._on_end(request, served)
