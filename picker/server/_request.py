"""One request's life: read it, pick a pod, watch the response, release and record."""

import contextlib
import logging
import time
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from picker.core._decision import Request
from picker.core._pod import Flight
from picker.core._router import Router
from picker.extproc._events import RequestRead, RequestTooLarge, ResponseStarted
from picker.extproc._verdicts import Refusal, Route
from picker.prompts._reader import PromptReader
from picker.records._usage import ResponseScanner, Usage
from picker.server._backlog import Backlog
from picker.server._eligibility import Eligibility
from picker.server._metrics import Metrics
from picker.server._recorder import Outcome, Recorder

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Routing:
    """What all requests share."""

    router: Router
    eligibility: Eligibility
    reader: PromptReader
    recorder: Recorder
    metrics: Metrics
    max_body_mb: int
    backlog: Backlog = field(default_factory=Backlog)
    _logged_faults: set[tuple[str, type]] = field(default_factory=set)

    @contextlib.contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """A fault of ours costs a cache hit or a log line, never the request."""
        try:
            yield
        except Exception as error:
            self.metrics.faults.inc()
            if (step, type(error)) not in self._logged_faults:
                self._logged_faults.add((step, type(error)))
                # The exception's own message could quote the prompt.
                where = "".join(traceback.format_tb(error.__traceback__))
                _log.error("%s while %s\n%s", type(error).__name__, step, where)


class RoutedRequest:
    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._outcome = Outcome()
        self._request = Request()
        self._flight: Flight | None = None
        self._scanner: ResponseScanner | None = None
        self._closed = False

    async def pick(self, request: RequestRead) -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        started_s = time.monotonic()
        await self._read(request)
        pods = routing.router.pods
        eligible = routing.eligibility.pods_for(outcome.reading, request.subset)
        if not eligible:
            cause = "each is cordoned or outside the subset" if pods else "the pool is empty"
            return self._refuse(503, "no_endpoints", f"No pod can take this request: {cause}.")
        with routing.surviving("picking a pod"):
            self._request = self._core_request(eligible)
            self._flight = routing.router.route(self._request, time.monotonic())
        if self._flight:
            outcome.decision = self._flight.decision
            outcome.endpoint = self._flight.pod.name
        else:
            outcome.endpoint = min(eligible, key=lambda pod: pods[pod].load.in_flight)
        routing.metrics.sent(outcome.endpoint)
        routing.metrics.pick.observe(time.monotonic() - started_s)
        return Route(outcome.endpoint)

    def too_large(self, request: RequestTooLarge) -> Refusal:
        self._outcome.headers = request.headers
        message = f"The request body is over the limit of {self._routing.max_body_mb} MiB."
        return self._refuse(413, "request_too_large", message)

    def response_started(self, response: ResponseStarted) -> None:
        outcome, headers = self._outcome, response.headers
        outcome.status = response.status
        if response.served_by and response.served_by != outcome.endpoint:
            with self._routing.surviving("following a fallback"):
                self._follow(response.served_by)
        if response.status == 200:
            outcome.streamed = headers.get("content-type", "").startswith("text/event-stream")
            # Fetching or cancelling a stored response repeats usage that is not this request's.
            responses_api = outcome.route == "responses"
            if outcome.reading.response_id is None or responses_api:
                encoding = headers.get("content-encoding")
                self._scanner = ResponseScanner(encoding, responses_api=responses_api)

    def response_data(self, data: bytes) -> None:
        scanner, outcome, router = self._scanner, self._outcome, self._routing.router
        if scanner is None or not data:
            return
        known_id = scanner.response_id
        try:
            scanner.feed(data)
            if known_id is None and scanner.response_id and outcome.endpoint:
                router.response_stored(scanner.response_id, outcome.endpoint)
            if outcome.first_token_s is None and outcome.streamed and scanner.saw_output:
                self._on_first_token(time.monotonic())
        except Exception:
            # Entered only on a fault, as this runs for every chunk.
            self._scanner = None
            with self._routing.surviving("reading a response"):
                raise

    def close(self, *, completed: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self._outcome.completed |= completed
        if self._scanner:
            # Some clients hang up on a stream's last event, just before the response ends.
            self._outcome.completed |= self._scanner.saw_end
            self._outcome.usage = self._with_full_miss(self._scanner.usage)
        self._finish(time.monotonic())

    def _with_full_miss(self, usage: Usage) -> Usage:
        """Older vLLM leaves the cached count out when it is zero, even if set to report it."""
        pod = self._routing.router.pods.get(self._outcome.endpoint or "")
        if pod is None or self._outcome.prompt is None or usage.prompt_tokens is None:
            return usage
        if usage.cached_tokens is not None:
            pod.reports_hits.add(self._outcome.route)
        elif self._outcome.route in pod.reports_hits:
            return replace(usage, cached_tokens=0)
        return usage

    async def _read(self, request: RequestRead) -> None:
        outcome, headers = self._outcome, request.headers
        outcome.headers = headers
        with self._routing.surviving("reading a request"):
            outcome.reading = await self._routing.reader.read(
                headers.get(":method", "POST"),
                headers.get(":path", ""),
                headers.get("content-encoding"),
                request.body,
            )
        outcome.streamed = outcome.reading.streamed

    def _core_request(self, allowed: Collection[str]) -> Request:
        outcome, reading = self._outcome, self._outcome.reading
        if reading.source is not None:
            outcome.prompt = self._routing.router.prompt(
                reading.content,
                tokens=reading.prompt_tokens,
                model=reading.model,
                salt=reading.salt,
                exact=reading.source != "text",
            )
        return Request(outcome.prompt, bool(reading.streamed), allowed, reading.response_id)

    def _on_first_token(self, now_s: float) -> None:
        self._outcome.first_token_s = now_s
        if self._flight:
            self._routing.router.first_token(self._flight, now_s)

    def _finish(self, ended_s: float) -> None:
        routing, outcome = self._routing, self._outcome
        if self._flight:
            # A stream's headers come before its prefill; a plain response's come after.
            served = outcome.status == 200 and (outcome.completed or not outcome.streamed)
            with routing.surviving("releasing a request"):
                routing.router.finish(
                    self._flight, served=served, cached_tokens=outcome.usage.cached_tokens
                )
        if outcome.headers:
            routing.backlog.add(partial(self._record, ended_s))

    def _record(self, ended_s: float) -> None:
        with self._routing.surviving("recording a request"):
            self._routing.recorder.record(self._outcome, ended_s)

    def _follow(self, served_by: str) -> None:
        self._outcome.endpoint = served_by[:64]
        if self._flight:
            router = self._routing.router
            self._flight = router.move(self._flight, self._request, served_by, time.monotonic())

    def _refuse(self, status: int, kind: str, message: str) -> Refusal:
        self._outcome.status = status
        self._outcome.completed = True
        return Refusal(status, kind, message)
