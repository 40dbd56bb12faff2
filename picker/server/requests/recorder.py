"""Turns what happened into records, and hands them to the log and the metrics."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from picker import __version__
from picker.core import TOKEN_BYTES, Pod, Router, address_of
from picker.discovery import PoolMember
from picker.extproc import DEBUG_HEADERS, REQUEST_ID
from picker.faults import surviving
from picker.prompts import ParsedRequest
from picker.records import (
    FORMAT_VERSION,
    DecisionRecord,
    Fingerprinter,
    FleetSnapshot,
    LiveRecord,
    LogWriter,
    PodSnapshot,
    SnapshotPace,
    SpillRecord,
    candidate_record,
    candidate_records,
    request_id_in,
    response_digest,
    rule_record,
)
from picker.server.config import LiveConfig
from picker.server.gpus import gpus_by_rank
from picker.server.metrics import Metrics
from picker.server.requests.result import RequestResult

# Clients choose these names, so their length is ours to bound.
_MAX_NAME_BYTES = 128
_MAX_MODELS = 8
_BATCH_DELAY_S = 0.05
# Small, as the picker does nothing else while it records a batch, whose prompts wait in memory.
_BATCH_REQUESTS = 4

_Value = TypeVar("_Value")


class Recorder:
    """Makes a `DecisionRecord` of each ended request, for the log, the metrics and `listeners`."""

    def __init__(
        self,
        config: LiveConfig,
        fingerprinter: Fingerprinter,
        metrics: Metrics,
        log: LogWriter | None,
    ) -> None:
        self._replica = f"{socket.gethostname()}/{os.getpid()}"
        self._fingerprinter = fingerprinter
        self._metrics = metrics
        self._config = config
        self._log = log
        self._waiting: list[tuple[RequestResult, float]] = []
        self._timer: asyncio.TimerHandle | None = None
        # Asked before a record is written, for its `live` field.
        self.estimate: Callable[[DecisionRecord, RequestResult], LiveRecord | None] | None = None
        self.listeners: list[Callable[[DecisionRecord, RequestResult], None]] = []

    def picked(self, result: RequestResult) -> None:
        spent_s = (result.picked_s or 0) - (result.pick_started_s or 0)
        self._metrics.pick.observe(spent_s - (result.queued_s or 0))

    def debug_headers(self, result: RequestResult) -> dict[str, str] | None:
        """What `--debug-headers` tells a client of its own record."""
        if not self._config.settings.debug_headers:
            return None
        values = result.id, result.reason, result.predicted_hit
        return {
            name: str(v) for name, v in zip(DEBUG_HEADERS, values, strict=True) if v is not None
        }

    def sent(self, pod: str, *, is_retry: bool = False) -> None:
        self._metrics.sent(pod)
        if is_retry:
            self._metrics.retries.inc()

    def ended(self, result: RequestResult, now_s: float) -> None:
        """Queues the request to be recorded in a batch, which costs less and delays no client."""
        self._waiting.append((result, now_s))
        if len(self._waiting) == _BATCH_REQUESTS:
            asyncio.get_running_loop().call_soon(self.flush)  # After this request's last reply.
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_DELAY_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for result, ended_s in waiting:
            with surviving("recording a request"):
                self.record(result, ended_s)

    def record(self, result: RequestResult, now_s: float) -> None:
        record = self._decision_record(result, now_s)
        with surviving("estimating a request's saving"):
            if self.estimate and (live := self.estimate(record, result)):
                record = replace(record, live=live)
        if self._log:
            self._log.write_decision(record)
        prefiller = result.decision.prefill if result.decision else None
        self._metrics.ended(record, result.comparable_hit, prefiller.pod if prefiller else None)
        for listener in self.listeners:
            listener(record, result)

    def wants_snapshot(self, pace: SnapshotPace, router: Router, cordoned: Collection[str]) -> bool:
        """Asked once a tick."""
        return self._log is not None and pace.tick(
            {_standing(pod, address_of(pod.name) in cordoned) for pod in router.pods.values()}
        )

    def snapshot(self, router: Router, now_s: float, members: Mapping[str, PoolMember]) -> None:
        if self._log:
            settings = self._config.settings
            cordoned = {name for name, member in members.items() if member.cordoned}
            gpus = gpus_by_rank(router.pods, members)
            pods = [
                _pod_snapshot(pod, address_of(name) in cordoned, now_s, *gpus.get(name, ()))
                for name, pod in router.pods.items()
            ]
            snapshot = FleetSnapshot(
                version=FORMAT_VERSION,
                time=round(time.time(), 3),
                replica=self._replica,
                picker_version=__version__,
                overload_threshold=settings.overload_threshold,
                max_prefix_tokens=settings.max_prefix_tokens,
                ttft_slo_s=settings.ttft_slo or UNSET,
                tpot_slo_s=settings.tpot_slo or UNSET,
                admission_wait_s=settings.admission_wait or UNSET,
                cpu_s_total=round(time.process_time(), 3),
                pods=pods,
            )
            self._log.write_snapshot(snapshot)

    def _decision_record(self, result: RequestResult, now_s: float) -> DecisionRecord:
        parsed, decision, usage = result.parsed, result.decision, result.usage
        headers, first_token_s = result.headers, result.first_token_s
        # The metrics have no use for the two costly parts.
        logged = decision if self._log else None
        prompt = result.prompt if self._log else None
        prefiller, queued_s = logged.prefill if logged else None, result.queued_s
        spill = decision.spill if decision else None
        demand, work = parsed.demand, result.engine_work
        return DecisionRecord(
            version=FORMAT_VERSION,
            id=result.id,
            request_id=_name(headers.get(REQUEST_ID)),
            time=round(result.arrival_time, 6),
            replica=self._replica,
            tenant=_name(result.tenant),
            route=result.route,
            model=_name(parsed.model),
            policy=result.policy,
            status=result.status,
            completed=None if result.is_unwatched else result.completed,
            streamed=result.streamed,
            endpoint=result.pod and address_of(result.pod),
            would_pick=result.would_pick,
            reason=result.reason,
            spill=SpillRecord(endpoint=spill.pod, lost_tokens=spill.lost_tokens) if spill else None,
            token_source=parsed.source,
            token_fallback=parsed.fallback,
            prompts=demand.prompts if parsed.source else None,
            prompt_tokens=usage.prompt_tokens or _counted_tokens(parsed),
            output_tokens=usage.output_tokens,
            best_cached_tokens=decision.best_cached_tokens if decision and result.prompt else None,
            predicted_cached_tokens=result.predicted_hit,
            cached_tokens=usage.cached_tokens,
            ttft_s=None if first_token_s is None else round(first_token_s - result.arrival_s, 6),
            duration_s=None if result.is_unwatched else round(now_s - result.arrival_s, 6),
            pool_size=decision.pool_size if decision else None,
            rule=rule_record(logged) if logged else None,
            candidates=candidate_records(logged) if logged else [],
            key_id=self._fingerprinter.key_id,
            prefix=self._fingerprinter.prefix(prompt) if prompt else None,
            response_id=_response_id(result) if self._log else UNSET,
            rank=_given(result.rank),
            tier=_given(result.candidate.tier if result.candidate else None),
            estimate=_given(result.estimate),
            prefill=candidate_record(prefiller) if prefiller else UNSET,
            requested_model=_given(_name(result.requested_model)),
            priority=_given(result.priority),
            queued_s=UNSET if queued_s is None else round(queued_s, 6),
            cache_wait_s=round(result.cache_wait_s, 6) or UNSET,
            paced_s=round(result.paced_s, 6) or UNSET,
            refusal=_given(result.refusal),
            error=result.error.kind if result.error else UNSET,
            samples=demand.samples if demand.samples > 1 else UNSET,
            skips_cache=True if demand.skips_cache else UNSET,
            engine_prompt_tokens=work.prompt_tokens if work else UNSET,
            engine_cached_tokens=_given(work.cached_tokens) if work else UNSET,
        )


def _name(text: str | None) -> str | None:
    if not text:
        return None
    head = text[:_MAX_NAME_BYTES].encode(errors="replace")[:_MAX_NAME_BYTES]
    name = head.decode(errors="ignore")
    return name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)


def _response_id(result: RequestResult) -> str | UnsetType:
    """Left out where the request id in the record gives it."""
    own, request_id = result.response_id, _name(result.headers.get(REQUEST_ID))
    if not own or result.route == "no_body" or (request_id and request_id_in(own) == request_id):
        return UNSET
    return response_digest(own)


def _counted_tokens(parsed: ParsedRequest) -> int | None:
    """The prompt's length where we counted it. An estimate stays in the rule's inputs."""
    counted = len(parsed.content) // TOKEN_BYTES
    exact = parsed.source == "client" or (
        parsed.source in ("local", "pod") and counted == parsed.prompt_tokens
    )
    return parsed.prompt_tokens if exact else None


def _given(value: _Value | None) -> _Value | UnsetType:
    return UNSET if value is None else value


def _standing(pod: Pod, cordoned: bool) -> object:
    """What changes when a pod joins, is cordoned, first gives its counters, or restarts."""
    started = pod.metrics.process_start_time if pod.metrics else None
    return pod.name, cordoned, pod.metrics is not None, started


def _pod_snapshot(
    pod: Pod, cordoned: bool, now_s: float, gpu: str | None = None, gpus: float | None = None
) -> PodSnapshot:
    age_s = pod.load.metrics_age_s(now_s)
    return PodSnapshot(
        endpoint=pod.name,
        cordoned=cordoned,
        models=pod.models[:_MAX_MODELS],
        in_flight=pod.own_in_flight,
        indexed_blocks=pod.indexed_blocks,
        hears_events=pod.cache.hears_events,
        s_per_token=pod.s_per_token,
        metrics_age_s=None if age_s is None else round(age_s, 3),
        gpu=_given(gpu),
        gpus=_given(gpus),
        **(asdict(pod.metrics) if pod.metrics else {}),
    )
