"""Decision logs in no time: the real router and recorder, with modelled pods on a virtual clock."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import msgspec
import numpy as np
from msgspec.structs import replace

from picker.analysis.sim import Arrival, Balancer, Setup, Summary, simulate
from picker.analysis.traces import Workload, block_keys, with_reply
from picker.core import (
    POLICIES,
    TOKEN_BYTES,
    BlocksRemoved,
    KeysStored,
    MetricsScraped,
    PodAdded,
    PodMetrics,
    Request,
    Reservation,
    Router,
)
from picker.prompts import ParsedRequest
from picker.records import (
    DECISION_SUFFIX,
    SNAPSHOT_SUFFIX,
    DecisionRecord,
    Fingerprinter,
    FleetSnapshot,
    LogWriter,
    Usage,
)
from picker.server import LiveConfig, Metrics, Recorder, RequestResult, Settings

_START_TIME = 1_780_000_000.0
_SNAPSHOT_INTERVAL_S = 15.0


@dataclass(slots=True)
class VirtualLog:
    decisions: list[DecisionRecord] = field(default_factory=list)
    snapshots: list[FleetSnapshot] = field(default_factory=list)

    def write(self, folder: Path, name: str = "log") -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        encode = msgspec.json.Encoder().encode_lines
        (folder / f"{name}{DECISION_SUFFIX}").write_bytes(encode(self.decisions))
        (folder / f"{name}{SNAPSHOT_SUFFIX}").write_bytes(encode(self.snapshots))
        return folder


def virtual_log(
    workload: Workload, setup: Setup, *, tenants: Sequence[str] = (), secret: bytes = b"virtual"
) -> tuple[VirtualLog, Summary]:
    server = _Server(workload, setup, tenants, secret)
    summary = simulate(workload, setup, balancer=server).summary
    server.snapshot(server.last_end_s)
    return server.log, summary


class _KeptLines(LogWriter):
    def __init__(self, log: VirtualLog) -> None:
        self._log = log
        self.now_s = 0.0

    def write_decision(self, record: DecisionRecord) -> None:
        self._log.decisions.append(record)

    def write_snapshot(self, snapshot: FleetSnapshot) -> None:
        self._log.snapshots.append(replace(snapshot, time=_START_TIME + self.now_s))


class _Server(Balancer):
    scrape_interval_s = 1.0
    reads_events = True

    def __init__(
        self, workload: Workload, setup: Setup, tenants: Sequence[str], secret: bytes
    ) -> None:
        self.log = VirtualLog()
        self.last_end_s = 0.0
        self._requests = workload.requests
        self._block_size = workload.block_size
        self._tenants = tenants
        self._router = Router(
            Random(setup.seed),
            policy=POLICIES[setup.policy],
            overload_threshold=setup.overload_threshold,
        )
        self._lines = _KeptLines(self.log)
        settings = Settings(endpoints="127.0.0.1:8000", policy=setup.policy)
        self._policy = setup.policy
        self._recorder = Recorder(
            LiveConfig(settings), Fingerprinter(secret), Metrics(), self._lines
        )
        self._names: list[str] = []
        self._gauges: dict[str, PodMetrics] = {}
        self._totals: dict[str, Counter[str]] = {}
        self._open: dict[int, tuple[Reservation, RequestResult]] = {}
        self._our_key: dict[int, int] = {}
        self._next_snapshot_s = 0.0

    def add_pod(self, now_s: float) -> None:
        name = f"127.0.0.1:{8000 + len(self._names)}"
        self._names.append(name)
        self._totals[name] = Counter(dict.fromkeys(_totals(0, 0, 0), 0))
        self._router.observe(PodAdded(name), now_s)

    def route(self, arrival: Arrival, now_s: float) -> int:
        if now_s >= self._next_snapshot_s:
            self.snapshot(now_s)
        request, router = arrival.request, self._router
        whole = b"".join(_tokens(*segment) for segment in with_reply(request))
        ours = router.prompt(whole).keys(self._block_size)
        self._our_key.update(zip(block_keys(request, self._block_size), ours, strict=True))
        content = whole[: arrival.prompt_tokens * TOKEN_BYTES]
        prompt = router.prompt(content)
        reservation = router.route(Request(prompt, request.streamed), now_s)
        assert reservation is not None, "a workload starts with a pod"
        tenant = self._tenants[arrival.number % len(self._tenants)] if self._tenants else ""
        outcome = RequestResult(
            arrival_time=_START_TIME + now_s,
            arrival_s=now_s,
            tenant=tenant,
            parsed=ParsedRequest(
                source="local", content=content, prompt_tokens=prompt.tokens, model="simulated"
            ),
            prompt=prompt,
            decision=reservation.decision,
            route="chat",
            policy=self._policy,
            pod=reservation.pod.name,
            candidate=reservation.candidate,
            streamed=request.streamed,
        )
        self._open[arrival.number] = reservation, outcome
        return self._names.index(reservation.pod.name)

    def first_token(self, number: int, now_s: float) -> None:
        reservation, outcome = self._open[number]
        outcome.first_token_s = now_s
        self._router.first_token(reservation, now_s)

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        reservation, outcome = self._open.pop(number)
        request = self._requests[number]
        self._router.finish(
            reservation, served=cached_tokens is not None, cached_tokens=cached_tokens
        )
        outcome.status, outcome.completed = 400 if cached_tokens is None else 200, True
        if cached_tokens is not None:
            tokens = request.prompt_tokens, request.output_tokens, cached_tokens
            outcome.usage = Usage(*tokens)
            self._totals[reservation.pod.name].update(_totals(*tokens))
        self._recorder.record(outcome, now_s)
        self.last_end_s = now_s

    def scraped(self, pod: int, metrics: PodMetrics, now_s: float) -> None:
        self._gauges[self._names[pod]] = metrics
        self._router.observe(MetricsScraped(self._names[pod], metrics), now_s)

    def stored(self, pod: int, keys: list[int], parent: int | None, now_s: float) -> None:
        ours = [self._our_key[key] for key in keys]
        after = None if parent is None else self._our_key[parent]
        self._router.observe(KeysStored(self._names[pod], ours, self._block_size, after), now_s)

    def removed(self, pod: int, keys: list[int], now_s: float) -> None:
        ours = [self._our_key[key] for key in keys]
        self._router.observe(BlocksRemoved(self._names[pod], ours), now_s)

    def snapshot(self, now_s: float) -> None:
        for name, gauges in self._gauges.items():
            metrics = replace(gauges, **self._totals[name])
            self._router.observe(MetricsScraped(name, metrics), now_s)
        self._lines.now_s = now_s
        self._recorder.snapshot(self._router, now_s, {})
        self._next_snapshot_s = now_s + _SNAPSHOT_INTERVAL_S


def _tokens(content: int, count: int) -> bytes:
    first = hash((content,)) & 0x7FFF_FFFF
    return np.arange(first, first + count, dtype=np.uint32).tobytes()


def _totals(prompt_tokens: int, output_tokens: int, cached_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens_total": prompt_tokens,
        "output_tokens_total": output_tokens,
        "cache_query_tokens_total": prompt_tokens,
        "cache_hit_tokens_total": cached_tokens,
        "prefill_requests_total": int(prompt_tokens > 0),
    }
