"""One run: a balancer in front of modelled pods, on a virtual clock."""

import gc
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple, TypeAlias

from picker.analysis.sim.balancer import Arrival, Balancer
from picker.analysis.sim.engine import Cleared, Engine, Job, Removed, Stored
from picker.analysis.sim.metered_pod import MeteredPod
from picker.analysis.sim.results import P99_FACTOR, Run, Served, Target, summarise
from picker.analysis.sim.setup import Setup
from picker.analysis.traces import Clients, ClosedLoop, Request, Workload, block_keys
from picker.core import PodMetrics
from picker.errors import InputError

_Events: TypeAlias = list[Stored[int] | Removed | Cleared]

_PROGRESS_REQUESTS = 1024
_RUN_END = -1
_REFUSED_PAUSE_S = 1.0
# A run is abandoned at twice the late requests that a target allows. One that misses by less goes
# on to its end, as a search learns from the size of the miss.
_HOPELESS_SHARE = 0.2
_HOPELESS_TAIL_SHARE = 0.05


def simulate(
    workload: Workload,
    setup: Setup,
    *,
    balancer: Balancer | None = None,
    give_up_on: Target | None = None,
) -> Run:
    """Runs a workload, always with the same result. A `balancer` replaces the setup's policy."""
    if setup.profile.cache_tokens < workload.block_size:
        raise InputError(f"a cache must hold at least one block of {workload.block_size} tokens")
    balancer = balancer or setup.balancer(workload.block_size)
    with _no_cycle_collection():
        return _Simulation(workload, setup, balancer, give_up_on).run()


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Pauses the garbage collector, which is slow among the cached blocks and finds little."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Split(NamedTuple):
    """A request that is prefilled on one pod and decoded on another."""

    prefiller: int
    first_half: Job[int]
    decoder: int
    second_half: Job[int]


class _Simulation:
    def __init__(
        self, workload: Workload, setup: Setup, balancer: Balancer, target: Target | None
    ) -> None:
        self._workload = workload
        self._setup = setup
        self._balancer = balancer
        self._target = target
        self._event_lag_s = setup.event_lag_s if balancer.reads_events else None
        self._joining = deque(sorted(workload.pods, key=lambda plan: plan.joins_s))
        self._pods: list[MeteredPod] = []
        self._requests: dict[int, Request] = {}  # Those that have arrived and not ended.
        self._held: dict[int, Job[int]] = {}
        self._samples: deque[tuple[float, list[PodMetrics]]] = deque()
        # In a closed loop: the clients, a heap of their coming turns, and who sent each request.
        self._clients: Clients | None = None
        self._turns: list[tuple[float, int, Request]] = []
        self._sender: dict[int, int] = {}
        self._numbers = count()
        # In an open loop: each conversation's requests that have yet to end.
        self._turns_left = Counter(request.conversation for request in workload.requests)
        # A heap of time, pod, and the request whose transfer ends then, or _RUN_END. A run that is
        # cut short leaves a stale entry.
        self._due: list[tuple[float, int, int]] = []
        self._splits: dict[int, _Split] = {}
        self._events: deque[tuple[float, int, _Events]] = deque()
        self._served: list[Served] = []
        self._too_large = self._scored_too_large = 0
        self._slow_starts = self._very_slow_starts = self._slow_streams = 0

    def run(self) -> Run:
        workload, abandoned = self._workload, False
        if workload.closed_loop:
            self._play_closed_loop(workload.closed_loop)
        else:
            abandoned = self._play_arrivals()
        if not abandoned:
            self._advance(inf)
        self._served.sort()
        counted = [each for each in self._served if each.arrival_s >= workload.scored_from_s]
        summary = summarise(counted, self._setup.profile, self._scored_too_large)
        return Run(self._served, counted, self._too_large, summary, abandoned)

    def _play_arrivals(self) -> bool:
        """Sends each request at its own time. True if the run is given up as hopeless."""
        interval_s, scored = self._balancer.scrape_interval_s, self._workload.scored_requests
        scrapes = self._scrape_times_s(interval_s) if interval_s else iter(())
        next_scrape_s = next(scrapes, inf)
        for request in self._workload.requests:
            while next_scrape_s <= request.arrival_s:
                self._scrape(next_scrape_s)
                next_scrape_s = next(scrapes, inf)
            self._deliver_samples(request.arrival_s)
            self._advance(request.arrival_s)
            self._arrive(next(self._numbers), request)
            if self._hopeless(scored):
                return True
        return False

    def _play_closed_loop(self, loop: ClosedLoop) -> None:
        """Starts the clients and keeps the scrapes going. `_advance` sends each turn."""
        self._clients = Clients(self._workload, loop)
        for client in range(loop.clients):
            self._plan_turn(client, 0.0)
        if interval_s := self._balancer.scrape_interval_s:
            for tick in range(1, int(loop.duration_s / interval_s)):
                self._deliver_samples(tick * interval_s)
                self._scrape(tick * interval_s)

    def _plan_turn(self, client: int, now_s: float) -> Request | None:
        assert self._clients is not None
        if request := self._clients.next_turn(client, now_s):
            heappush(self._turns, (request.arrival_s, client, request))
        return request

    def _scrape(self, now_s: float) -> None:
        self._advance(now_s)
        seen_s = now_s + self._setup.metrics_lag_s
        self._samples.append((seen_s, [pod.metrics() for pod in self._pods]))

    def _deliver_samples(self, until_s: float) -> None:
        while self._samples and self._samples[0][0] <= until_s:
            seen_s, sample = self._samples.popleft()
            self._advance(seen_s)
            for pod, metrics in enumerate(sample):
                self._balancer.scraped(pod, metrics, seen_s)

    def _scrape_times_s(self, interval_s: float) -> Iterator[float]:
        """Only the scrapes that some pick will see as the latest."""
        last = 0
        for request in self._workload.requests:
            tick = int((request.arrival_s - self._setup.metrics_lag_s) / interval_s)
            if tick > last:
                last = tick
                yield tick * interval_s

    def _hopeless(self, scored: int) -> bool:
        return (
            max(self._slow_starts, self._slow_streams) > _HOPELESS_SHARE * scored + 1
            or self._very_slow_starts > _HOPELESS_TAIL_SHARE * scored + 1
        )

    def _join(self, now_s: float) -> None:
        slowdown = self._joining.popleft().slowdown
        pod = MeteredPod(Engine(self._setup.profile, self._workload.block_size, slowdown))
        self._pods.append(pod)
        self._balancer.add_pod(now_s)
        self._balancer.scraped(len(self._pods) - 1, pod.metrics(), now_s)

    def _arrive(self, number: int, request: Request) -> None:
        now_s, block_size = request.arrival_s, self._workload.block_size
        while self._joining and (self._joining[0].joins_s <= now_s or not self._pods):
            self._join(now_s)
        tokens = request.prompt_tokens
        keys = block_keys(request, block_size)
        prompt_keys = keys if request.reply_id is None else keys[: tokens // block_size]
        self._requests[number] = request
        job = Job(number, tokens, request.output_tokens, keys)
        pod = self._balancer.route(Arrival(number, request, tokens, prompt_keys), now_s)
        if pod is None:
            self._held[number] = job
        else:
            self._send(job, pod, now_s)
        progress = self._setup.on_progress
        if progress and number % _PROGRESS_REQUESTS == _PROGRESS_REQUESTS - 1:
            progress(_PROGRESS_REQUESTS)

    def _send(self, job: Job[int], pod: int, now_s: float) -> None:
        number = job.tag
        if not self._pods[pod].engine.fits(job):
            self._too_large += 1
            arrival_s = self._end(number, None, now_s).arrival_s
            self._scored_too_large += arrival_s >= self._workload.scored_from_s
        elif (prefiller := self._balancer.prefiller(number)) is None:
            self._submit(pod, job, now_s)
        else:
            job.prefilled_elsewhere = True
            first_half = Job(number, job.prompt_tokens, 1, job.keys)
            self._splits[number] = _Split(prefiller, first_half, pod, job)
            self._submit(prefiller, first_half, now_s)

    def _submit(self, pod: int, job: Job[int], now_s: float) -> None:
        engine = self._pods[pod].engine
        planned_end_s = engine.busy_until_s
        engine.submit(job, now_s)
        end_s = engine.start(now_s) if planned_end_s is None else engine.busy_until_s
        if end_s is not None and end_s != planned_end_s:
            heappush(self._due, (end_s, pod, _RUN_END))

    def _advance(self, until_s: float) -> None:
        """Lets all happen that is due by then, in order: on pods, to held requests, at clients."""
        due, turns, balancer = self._due, self._turns, self._balancer
        while True:
            pod_s, turn_s = due[0][0] if due else inf, turns[0][0] if turns else inf
            now_s = min(pod_s, balancer.wake_s, turn_s)
            if now_s > until_s or now_s == inf:
                break
            if self._events and self._events[0][0] <= now_s:
                self._deliver_events(now_s)
            if now_s == pod_s:
                self._pod_is_due(*heappop(due))
            elif now_s == turn_s:
                _, client, request = heappop(turns)
                self._sender[number := next(self._numbers)] = client
                self._arrive(number, request)
            else:
                for number, pod in balancer.release(now_s):
                    self._send(self._held.pop(number), pod, now_s)
        if self._events and self._events[0][0] <= until_s:
            self._deliver_events(until_s)

    def _pod_is_due(self, now_s: float, pod: int, transferred: int) -> None:
        if transferred != _RUN_END:
            self._submit(pod, self._splits[transferred].second_half, now_s)
            return
        engine = self._pods[pod].engine
        if engine.busy_until_s != now_s:
            return
        first_tokens, finished, new_events = engine.finish()
        for job in first_tokens:
            reaches_client = job.prefilled_elsewhere or job.tag not in self._splits
            if reaches_client and self._requests[job.tag].streamed:
                self._balancer.first_token(job.tag, now_s)
        for job in finished:
            self._finish(pod, job, now_s)
        if new_events and self._event_lag_s is not None:
            self._events.append((now_s + self._event_lag_s, pod, new_events))
        if (end_s := engine.start(now_s)) is not None:
            heappush(self._due, (end_s, pod, _RUN_END))

    def _deliver_events(self, until_s: float) -> None:
        while self._events and self._events[0][0] <= until_s:
            now_s, pod, events = self._events.popleft()
            self._balancer.hear(pod, events, now_s)

    def _finish(self, pod: int, job: Job[int], now_s: float) -> None:
        assert job.first_token_s is not None
        self._pods[pod].count(job)
        prefiller, cached_tokens = None, job.cached_tokens
        if split := self._splits.get(job.tag):
            if job is split.first_half:
                transfer_s = self._pods[split.decoder].engine.transfer_s(split.second_half)
                heappush(self._due, (now_s + transfer_s, split.decoder, job.tag))
                return
            del self._splits[job.tag]
            prefiller, cached_tokens = split.prefiller, split.first_half.cached_tokens
        arrival_s = self._end(job.tag, cached_tokens, now_s).arrival_s
        ttft_s = job.first_token_s - arrival_s + self._setup.profile.overhead_s
        decode_s = now_s - job.first_token_s
        tokens = (job.prompt_tokens, cached_tokens, job.output_tokens)
        times_s = (ttft_s, ttft_s + decode_s)
        self._served.append(Served(job.tag, arrival_s, pod, *tokens, *times_s, prefiller))
        if (target := self._target) and arrival_s >= self._workload.scored_from_s:
            self._slow_starts += ttft_s > target.ttft_s
            self._very_slow_starts += ttft_s > P99_FACTOR * target.ttft_s
            self._slow_streams += decode_s > target.tpot_s * (job.output_tokens - 1)

    def _end(self, number: int, cached_tokens: int | None, now_s: float) -> Request:
        """Tells the balancer and the client. `cached_tokens` is None if the pod refused it."""
        self._balancer.finish(number, cached_tokens, now_s)
        request = self._requests.pop(number)
        if self._clients:
            # Without a pause, a client whose every request is refused would stop the clock.
            pause_s = _REFUSED_PAUSE_S if cached_tokens is None else 0.0
            turn = self._plan_turn(self._sender.pop(number), now_s + pause_s)
            was_last = turn is None or turn.conversation != request.conversation
        else:
            self._turns_left[request.conversation] -= 1
            was_last = not self._turns_left[request.conversation]
        if was_last and request.conversation is not None:
            self._balancer.conversation_ended(request.conversation, now_s)
        return request
