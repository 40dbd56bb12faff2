"""One request's life: read it, pick a pod, watch the response, release and record."""

import time
from functools import partial

from picker.core._decision import Request, cost_order
from picker.core._names import address_of, rank_name
from picker.core._pod import Flight
from picker.extproc._events import RequestRead, RequestTooLarge, ResponseStarted
from picker.extproc._fields import integer
from picker.extproc._names import OBJECTIVE_HEADERS, PREFILLER, RANK, REWRITE_HEADERS, first_of
from picker.extproc._verdicts import Refusal, Route
from picker.records._usage import ResponseScanner
from picker.server._answers import judge_health, true_usage
from picker.server._edits import Edited, NameRestorer, takes_salt
from picker.server._eligibility import Subset
from picker.server._gate import refusal
from picker.server._outcome import Outcome
from picker.server._routing import Routing

_RUNNERS_UP = 2
_SPLIT_ROUTES = ("chat", "completions")


class RoutedRequest:
    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._outcome = Outcome()
        self._request = Request()
        self._flight: Flight | None = None
        self._runners_up: tuple[str, ...] = ()
        self._scanner: ResponseScanner | None = None
        self._declared_bytes: int | None = None
        self._response_bytes = 0
        self._closed = False

    async def pick(self, request: RequestRead) -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        self._arrived(request.headers)
        outcome.pick_started_s = started_s = time.monotonic()
        edited = None
        with routing.surviving("editing a request"):
            edited = self._edit(request.body)
        if isinstance(edited, Refusal):
            return self._refuse(edited)
        await self._read(edited.body if edited else request.body)
        send = partial(self._send, request.subset, edited)
        verdict = await self._admit(request.subset, send) if routing.gate.is_on else send()
        outcome.picked_s = time.monotonic()
        if isinstance(verdict, Refusal):
            return self._refuse(verdict)
        routing.metrics.pick.observe(outcome.picked_s - started_s - (outcome.queued_s or 0))
        return verdict

    def too_large(self, request: RequestTooLarge) -> Refusal:
        self._arrived(request.headers)
        if request.for_now:
            message = "Too many bytes of other requests are waiting. Try again."
            return self._refuse(Refusal(503, "buffers_full", message, {"retry-after": "1"}))
        limit_mb = self._routing.config.settings.max_body_mb
        message = f"The request body is over the limit of {limit_mb} MiB."
        return self._refuse(Refusal(413, "request_too_large", message))

    def response_started(self, response: ResponseStarted) -> None:
        outcome, headers = self._outcome, response.headers
        outcome.status, outcome.refusal = response.status, response.failure
        self._declared_bytes = integer(headers.get("content-length"))
        with self._routing.surviving("following a response"):
            if response.served_by and response.served_by != address_of(outcome.pod or ""):
                self._follow(response.served_by)
            self._judge_health(response)
        if response.status == 200:
            outcome.streamed = headers.get("content-type", "").startswith("text/event-stream")
            if outcome.streamed and self._flight and self._flight.prefill:
                # A sidecar sends no headers until the prefill pod has answered.
                self._routing.router.prefilled_remotely(self._flight, time.monotonic())
            # Fetching or cancelling a stored response repeats usage that is not this request's.
            responses_api = outcome.route == "responses"
            if outcome.reading.response_id is None or responses_api:
                encoding = headers.get("content-encoding")
                self._scanner = ResponseScanner(encoding, responses_api=responses_api)

    def response_data(self, data: bytes) -> None:
        self._response_bytes += len(data)
        scanner, outcome = self._scanner, self._outcome
        if scanner is None or not data:
            return
        known_id = scanner.response_id
        try:
            scanner.feed(data)
            if known_id is None and scanner.response_id and outcome.pod:
                self._routing.router.response_stored(scanner.response_id, outcome.pod)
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
        # A client that has the declared length can hang up before the proxy reports the end.
        self._outcome.completed |= completed or self._response_bytes == self._declared_bytes
        if self._scanner:
            # Some clients hang up on a stream's last event, just before the response ends.
            self._outcome.completed |= self._scanner.saw_end
            pod = self._routing.router.pods.get(self._outcome.pod or "")
            self._outcome.usage = true_usage(self._scanner.usage, pod, self._flight, self._outcome)
        self._finish(time.monotonic())

    def _arrived(self, headers: dict[str, str]) -> None:
        self._outcome.arrived(headers, self._routing.config)

    def _edit(self, body: bytes) -> Edited | Refusal | None:
        routing, outcome = self._routing, self._outcome
        rewrites, forced = routing.rules().rewrites, first_of(outcome.headers, REWRITE_HEADERS)
        isolates = routing.config.settings.isolate_tenants
        tenant = (
            outcome.tenant if isolates and takes_salt(outcome.headers.get(":path", "")) else None
        )
        if not (rewrites or forced or tenant):
            return None
        edited = routing.editor.edit(body, rewrites, forced, tenant)
        if isinstance(edited, Edited) and edited.renamed:
            outcome.requested_model = edited.renamed[0]
        return edited

    async def _read(self, body: bytes) -> None:
        outcome, headers = self._outcome, self._outcome.headers
        with self._routing.surviving("reading a request"):
            outcome.reading = await self._routing.reader.read(
                headers.get(":method", "POST"),
                headers.get(":path", ""),
                headers.get("content-encoding"),
                body,
            )
        outcome.streamed = outcome.reading.streamed

    async def _admit(self, subset: Subset, send: "partial[Route | Refusal]") -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        objective = first_of(outcome.headers, OBJECTIVE_HEADERS) or ""
        given = routing.config.priorities.get(objective, 0)
        outcome.priority = routing.rules().priorities.get(objective, given)
        if outcome.route == "no_body":
            return send()  # It costs a pod nothing, and a health check must not wait.

        def has_room(budget_s: float) -> bool | None:
            with routing.surviving("predicting the wait"):
                eligible = routing.eligibility.pods_for(outcome.reading, subset)
                return routing.router.has_room(eligible, budget_s, time.monotonic())
            return True

        since_s = time.monotonic()
        try:
            return await routing.gate.admit(
                has_room,
                send,
                priority=outcome.priority,
                tenant=outcome.tenant,
                # By pods and not by model, as a client can make up any number of names.
                lane=(routing.eligibility.pods_for(outcome.reading, subset), subset),
                tokens=outcome.reading.prompt_tokens or 0,
            )
        finally:
            outcome.queued_s = time.monotonic() - since_s

    def _send(self, subset: Subset, edited: Edited | None) -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        pods = routing.router.pods
        eligible = routing.eligibility.pods_for(outcome.reading, subset)
        if not eligible:
            cause = "each is cordoned or outside the subset" if pods else "the pool is empty"
            return refusal("no_endpoints", 1, f"No pod can take this request: {cause}.")
        with routing.surviving("picking a pod"):
            self._request = self._core_request(eligible, subset)
            self._flight = routing.router.route(self._request, time.monotonic())
        headers = {}
        if flight := self._flight:
            pod = flight.pod
            outcome.decision, outcome.priced = flight.decision, flight.priced
            self._runners_up = self._runners_up_to(flight)
            if flight.prefill:
                headers[PREFILLER] = address_of(flight.prefill.pod.name)
        else:
            pod = pods[min(eligible, key=lambda name: pods[name].load.in_flight)]
        if pod.rank is not None:
            headers[RANK] = str(pod.rank)
        outcome.sent_to(pod)
        routing.metrics.sent(pod.name)
        restorer = NameRestorer(*edited.renamed) if edited and edited.renamed else None
        body = edited.body if edited else None
        return Route(address_of(pod.name), self._runners_up, headers, body, restorer)

    def _core_request(self, allowed: frozenset[str], subset: Subset = None) -> Request:
        routing, outcome, reading = self._routing, self._outcome, self._outcome.reading
        if reading.source is not None:
            outcome.prompt = routing.router.prompt(
                reading.content,
                tokens=reading.prompt_tokens,
                model=reading.model,
                salt=reading.salt,
                exact=reading.source != "text",
                tail=reading.tail,
            )
        return Request(
            outcome.prompt,
            bool(reading.streamed),
            allowed,
            reading.response_id,
            reading.model,
            # The subset is of destinations. llm-d's sidecar splits only these two routes.
            routing.eligibility.pods_for(reading, None) if outcome.route in _SPLIT_ROUTES else (),
            routing.config.settings.queue_budget,
        )

    def _runners_up_to(self, flight: Flight) -> tuple[str, ...]:
        """A retry repeats the headers, so only a pod with the same rank will do."""
        pods, chosen = self._routing.router.pods, flight.pod
        names = (each.pod for each in sorted(flight.decision.candidates, key=cost_order))
        others = [name for name in names if name != chosen.name and pods[name].rank == chosen.rank]
        return tuple(map(address_of, others[:_RUNNERS_UP]))

    def _follow(self, served_by: str) -> None:
        routing, outcome, flight = self._routing, self._outcome, self._flight
        pods, rank = routing.router.pods, outcome.rank
        if flight and served_by in self._runners_up:
            skipped = self._runners_up[: self._runners_up.index(served_by)]
            for pod in (flight.pod, *(pods.get(rank_name(each, rank)) for each in skipped)):
                if pod:
                    routing.sick_pods.unreachable(pod)
        outcome.pod, outcome.priced = rank_name(served_by[:64], rank), None
        if flight:
            self._flight = routing.router.move(flight, self._request, outcome.pod, time.monotonic())
        if self._flight and outcome.pod in pods:
            outcome.priced = outcome.priced_at_pick(outcome.pod)
            routing.metrics.sent(outcome.pod)
            routing.metrics.retries.inc()

    def _judge_health(self, response: ResponseStarted) -> None:
        if self._flight and self._flight.pod.name == self._outcome.pod:
            judge_health(self._routing.sick_pods, self._flight, self._outcome, response)

    def _on_first_token(self, now_s: float) -> None:
        self._outcome.first_token_s = now_s
        if self._flight:
            self._routing.router.first_token(self._flight, now_s)

    def _finish(self, ended_s: float) -> None:
        routing, outcome = self._routing, self._outcome
        if flight := self._flight:
            # A stream's headers come before its prefill; a plain response's come after.
            served = outcome.status == 200 and (outcome.completed or not outcome.streamed)
            if served and flight.prompt:
                flight.pod.health.progress_s = ended_s
            # Only a count of the very tokens that we read can contradict the index.
            cached_tokens = outcome.hit_on_tokens_read
            with routing.surviving("releasing a request"):
                routing.router.finish(flight, served=served, cached_tokens=cached_tokens)
        if outcome.headers:
            routing.backlog.add(partial(self._record, ended_s))

    def _record(self, ended_s: float) -> None:
        with self._routing.surviving("recording a request"):
            self._routing.recorder.record(self._outcome, ended_s)

    def _refuse(self, verdict: Refusal) -> Refusal:
        self._outcome.status, self._outcome.refusal = verdict.status, verdict.kind
        self._outcome.completed = True
        return verdict
