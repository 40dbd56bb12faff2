"""Turns what happened into records, and hands them to the log and the metrics."""

import os
import secrets
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import asdict

from picker import __version__
from picker.core._decision import Decision
from picker.core._pod import Pod
from picker.core._prompt import TOKEN_BYTES, TokenPrompt
from picker.core._router import Router
from picker.doctor._monitor import Monitor
from picker.extproc._names import REQUEST_ID, TENANT_HEADERS
from picker.prompts._reading import Reading
from picker.records._costs import candidate_records, rule_record
from picker.records._fingerprint import Fingerprinter
from picker.records._schema import (
    FORMAT_VERSION,
    DecisionRecord,
    FleetSnapshot,
    PodSnapshot,
    SpillRecord,
)
from picker.records._usage import Usage
from picker.records._writer import LogWriter
from picker.server._live_savings import LiveSavings
from picker.server._metrics import Metrics
from picker.server._settings import Settings

# Clients choose these names, so their length is ours to bound.
_MAX_NAME_BYTES = 128
_MAX_MODELS = 8


@dataclass(slots=True)
class Outcome:
    """Filled in as a request goes by. Moments are monotonic, but for the arrival's Unix time."""

    arrival_time: float = field(default_factory=time.time)
    arrival_s: float = field(default_factory=time.monotonic)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    reading: Reading = field(default_factory=Reading)
    prompt: TokenPrompt | None = None
    decision: Decision | None = None
    endpoint: str | None = None
    would_pick: str | None = None
    status: int | None = None
    streamed: bool | None = None
    first_token_s: float | None = None
    completed: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def route(self) -> str:
        """One of a few words: the path itself is the client's text."""
        if self.headers.get(":method", "POST") != "POST":
            return "no_body"
        path = self.headers.get(":path", "").partition("?")[0].rstrip("/")
        if path.endswith("/chat/completions"):
            return "chat"
        last = path.rpartition("/")[2]
        return last if last in ("completions", "responses", "messages", "embeddings") else "other"

    @property
    def comparable_hit(self) -> int | None:
        """The reported hit, as far as it speaks of the tokens that we read."""
        reported, reading = self.usage.cached_tokens, self.reading
        if reported is None or reading.source in (None, "text") or reading.prompts > 1:
            return None
        read_tokens = len(reading.content) // TOKEN_BYTES
        if read_tokens < (reading.prompt_tokens or 0) and reported > read_tokens:
            return None  # Past `--max-prefix-tokens`, where we predict nothing.
        return reported


class Recorder:
    def __init__(
        self,
        settings: Settings,
        fingerprinter: Fingerprinter,
        metrics: Metrics,
        log: LogWriter | None,
        savings: LiveSavings | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        header = settings.tenant_header
        self._tenant_headers = (header.lower(),) if header else TENANT_HEADERS
        self._policy = "shadow" if settings.shadow else settings.policy
        self._replica = f"{socket.gethostname()}/{os.getpid()}"
        self._fingerprinter = fingerprinter
        self._metrics = metrics
        self._settings = settings
        self._log = log
        self._savings = savings
        self._monitor = monitor

    def record(self, outcome: Outcome, now_s: float) -> None:
        record = self._decision_record(outcome, now_s)
        if self._log:
            self._log.write_decision(record)
        self._metrics.ended(record, outcome.comparable_hit)
        if self._monitor:
            self._monitor.count(record)
        if self._savings and outcome.prompt and outcome.status == 200:
            self._savings.add(record, outcome.prompt, outcome.comparable_hit, now_s)

    def snapshot(self, router: Router, now_s: float, cordoned: Collection[str] = ()) -> None:
        if self._log:
            pods = [_pod_snapshot(pod, pod.name in cordoned, now_s) for pod in router.pods.values()]
            snapshot = FleetSnapshot(
                version=FORMAT_VERSION,
                time=round(time.time(), 3),
                replica=self._replica,
                picker_version=__version__,
                overload_threshold=self._settings.overload_threshold,
                max_prefix_tokens=self._settings.max_prefix_tokens,
                cpu_s_total=round(time.process_time(), 3),
                pods=pods,
            )
            self._log.write_snapshot(snapshot)

    def _decision_record(self, outcome: Outcome, now_s: float) -> DecisionRecord:
        reading, decision, usage = outcome.reading, outcome.decision, outcome.usage
        headers, first_token_s = outcome.headers, outcome.first_token_s
        # The metrics have no use for the two costly parts.
        logged = decision if self._log else None
        prompt = outcome.prompt if self._log else None
        spill = decision.spill if decision else None
        unpicked = "rejected" if outcome.status else "cancelled"
        return DecisionRecord(
            version=FORMAT_VERSION,
            id=secrets.token_hex(8),
            request_id=_name(headers.get(REQUEST_ID)),
            time=round(outcome.arrival_time, 6),
            replica=self._replica,
            tenant=_name(next(filter(None, map(headers.get, self._tenant_headers)), None)),
            route=outcome.route,
            model=_name(reading.model),
            policy=self._policy,
            status=outcome.status,
            completed=outcome.completed,
            streamed=outcome.streamed,
            endpoint=outcome.endpoint,
            would_pick=outcome.would_pick,
            reason=decision.reason if decision else unpicked,
            spill=SpillRecord(endpoint=spill.pod, lost_tokens=spill.lost_tokens) if spill else None,
            token_source=reading.source,
            token_fallback=reading.fallback,
            prompts=reading.prompts if reading.source else None,
            prompt_tokens=usage.prompt_tokens or _counted_tokens(reading),
            output_tokens=usage.output_tokens,
            best_cached_tokens=decision.best_cached_tokens if decision and outcome.prompt else None,
            predicted_cached_tokens=_predicted_tokens(outcome),
            cached_tokens=usage.cached_tokens,
            ttft_s=None if first_token_s is None else round(first_token_s - outcome.arrival_s, 6),
            duration_s=round(now_s - outcome.arrival_s, 6),
            pool_size=decision.pool_size if decision else None,
            rule=rule_record(logged) if logged else None,
            candidates=candidate_records(logged) if logged else [],
            key_id=self._fingerprinter.key_id,
            prefix=self._fingerprinter.prefix(prompt) if prompt else None,
        )


def _name(text: str | None) -> str | None:
    if not text:
        return None
    head = text[:_MAX_NAME_BYTES].encode(errors="replace")[:_MAX_NAME_BYTES]
    name = head.decode(errors="ignore")
    return name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)


def _counted_tokens(reading: Reading) -> int | None:
    """The prompt's length where we counted it. An estimate stays in the rule's inputs."""
    counted = len(reading.content) // TOKEN_BYTES
    exact = reading.source == "client" or (
        reading.source in ("local", "pod") and counted == reading.prompt_tokens
    )
    return reading.prompt_tokens if exact else None


def _predicted_tokens(outcome: Outcome) -> int | None:
    if outcome.decision and outcome.prompt:
        for candidate in outcome.decision.candidates:
            if candidate.pod == outcome.endpoint:
                return candidate.inputs.cached_tokens
    return None


def _pod_snapshot(pod: Pod, cordoned: bool, now_s: float) -> PodSnapshot:
    age_s = pod.load.metrics_age_s(now_s)
    return PodSnapshot(
        endpoint=pod.name,
        cordoned=cordoned,
        models=pod.models[:_MAX_MODELS],
        in_flight=pod.load.in_flight,
        indexed_blocks=pod.cache.blocks,
        hears_events=pod.cache.hears_events,
        s_per_token=pod.load.speed.s_per_token,
        metrics_age_s=None if age_s is None else round(age_s, 3),
        **(asdict(pod.load.metrics) if pod.load.metrics else {}),
    )
