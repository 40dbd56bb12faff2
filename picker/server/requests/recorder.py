"""Turns what happened into records, and hands them to the log and the metrics."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from picker import __version__
from picker.core import TOKEN_BYTES, Pod, Router, address_of
from picker.extproc import REQUEST_ID
from picker.prompts import ParsedRequest
from picker.records import (
    FORMAT_VERSION,
    DecisionRecord,
    Fingerprinter,
    FleetSnapshot,
    LogWriter,
    PodSnapshot,
    SpillRecord,
    candidate_record,
    candidate_records,
    rule_record,
)
from picker.server.config import LiveConfig
from picker.server.metrics import Metrics
from picker.server.requests.result import RequestResult

# Clients choose these names, so their length is ours to bound.
_MAX_NAME_BYTES = 128
_MAX_MODELS = 8

_Value = TypeVar("_Value")


class Recorder:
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
        self.listeners: list[Callable[[DecisionRecord, RequestResult], None]] = []

    def record(self, outcome: RequestResult, now_s: float) -> None:
        record = self._decision_record(outcome, now_s)
        if self._log:
            self._log.write_decision(record)
        prefiller = outcome.decision.prefill if outcome.decision else None
        self._metrics.ended(record, outcome.comparable_hit, prefiller.pod if prefiller else None)
        for listener in self.listeners:
            listener(record, outcome)

    def snapshot(self, router: Router, now_s: float, cordoned: Collection[str] = ()) -> None:
        if self._log:
            settings = self._config.settings
            pods = [
                _pod_snapshot(pod, address_of(pod.name) in cordoned, now_s)
                for pod in router.pods.values()
            ]
            snapshot = FleetSnapshot(
                version=FORMAT_VERSION,
                time=round(time.time(), 3),
                replica=self._replica,
                picker_version=__version__,
                overload_threshold=settings.overload_threshold,
                max_prefix_tokens=settings.max_prefix_tokens,
                cpu_s_total=round(time.process_time(), 3),
                pods=pods,
            )
            self._log.write_snapshot(snapshot)

    def _decision_record(self, outcome: RequestResult, now_s: float) -> DecisionRecord:
        reading, decision, usage = outcome.reading, outcome.decision, outcome.usage
        headers, first_token_s = outcome.headers, outcome.first_token_s
        # The metrics have no use for the two costly parts.
        logged = decision if self._log else None
        prompt = outcome.prompt if self._log else None
        prefiller, queued_s = logged.prefill if logged else None, outcome.queued_s
        spill = decision.spill if decision else None
        unpicked = "rejected" if outcome.status else "cancelled"
        return DecisionRecord(
            version=FORMAT_VERSION,
            id=secrets.token_hex(8),
            request_id=_name(headers.get(REQUEST_ID)),
            time=round(outcome.arrival_time, 6),
            replica=self._replica,
            tenant=_name(outcome.tenant),
            route=outcome.route,
            model=_name(reading.model),
            policy=outcome.policy,
            status=outcome.status,
            completed=outcome.completed,
            streamed=outcome.streamed,
            endpoint=outcome.pod and address_of(outcome.pod),
            would_pick=outcome.would_pick,
            reason=decision.reason if decision else unpicked,
            spill=SpillRecord(endpoint=spill.pod, lost_tokens=spill.lost_tokens) if spill else None,
            token_source=reading.source,
            token_fallback=reading.fallback,
            prompts=reading.prompts if reading.source else None,
            prompt_tokens=usage.prompt_tokens or _counted_tokens(reading),
            output_tokens=usage.output_tokens,
            best_cached_tokens=decision.best_cached_tokens if decision and outcome.prompt else None,
            predicted_cached_tokens=outcome.predicted_hit,
            cached_tokens=usage.cached_tokens,
            ttft_s=None if first_token_s is None else round(first_token_s - outcome.arrival_s, 6),
            duration_s=round(now_s - outcome.arrival_s, 6),
            pool_size=decision.pool_size if decision else None,
            rule=rule_record(logged) if logged else None,
            candidates=candidate_records(logged) if logged else [],
            key_id=self._fingerprinter.key_id,
            prefix=self._fingerprinter.prefix(prompt) if prompt else None,
            rank=_given(outcome.rank),
            tier=_given(outcome.priced.tier if outcome.priced else None),
            estimate=_given(outcome.estimate),
            prefill=candidate_record(prefiller) if prefiller else UNSET,
            requested_model=_given(_name(outcome.requested_model)),
            priority=_given(outcome.priority),
            queued_s=UNSET if queued_s is None else round(queued_s, 6),
            refusal=_given(outcome.refusal),
            error=outcome.error.kind if outcome.error else UNSET,
        )


def _name(text: str | None) -> str | None:
    if not text:
        return None
    head = text[:_MAX_NAME_BYTES].encode(errors="replace")[:_MAX_NAME_BYTES]
    name = head.decode(errors="ignore")
    return name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)


def _counted_tokens(reading: ParsedRequest) -> int | None:
    """The prompt's length where we counted it. An estimate stays in the rule's inputs."""
    counted = len(reading.content) // TOKEN_BYTES
    exact = reading.source == "client" or (
        reading.source in ("local", "pod") and counted == reading.prompt_tokens
    )
    return reading.prompt_tokens if exact else None


def _given(value: _Value | None) -> _Value | UnsetType:
    return UNSET if value is None else value


def _pod_snapshot(pod: Pod, cordoned: bool, now_s: float) -> PodSnapshot:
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
        **(asdict(pod.metrics) if pod.metrics else {}),
    )
