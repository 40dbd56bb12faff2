"""One request's life: read it, pick a pod, watch the response, release and record."""

import random
import time
from collections.abc import Collection
from functools import partial
from itertools import chain

from picker.core import Request, Reservation, address_of, cost_order, rank_name
from picker.extproc import (
    ATTEMPTS,
    PREFILLER,
    RANK,
    Refusal,
    RequestRead,
    RequestTooLarge,
    ResponseStarted,
    Route,
    integer,
)
from picker.faults import surviving
from picker.records import ResponseScanner
from picker.server.requests.admission_queue import refusal
from picker.server.requests.answers import judge_health, true_usage
from picker.server.requests.callers import caller_of, needs_salt, wanted_edits
from picker.server.requests.edits import Edited
from picker.server.requests.eligibility import Subset, within
from picker.server.requests.result import RequestResult
from picker.server.requests.routing import Routing

_RUNNERS_UP = len(ATTEMPTS) - 1
_SPLIT_ROUTES = ("chat", "completions")
# Reading a prompt and asking the pods each end sooner than this.
_LONGEST_PICK_S = 15.0
_CHECK_FAILED = Refusal(500, "picker_fault", "The picker failed to check this request.")
_SWAMPED = Refusal(503, "picker_overloaded", "The picker is out of CPU.", {"retry-after": "1"})
_SALT_IGNORED = Refusal(
    400, "cannot_isolate", "Tenants are isolated, and no pod takes a cache salt on this route."
)


class RoutedRequest:
    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._outcome = RequestResult()
        self._request = Request()
        self._reservation: Reservation | None = None
        self._runners_up: tuple[str, ...] = ()
        self._scanner: ResponseScanner | None = None
        self._declared_bytes: int | None = None
        self._response_bytes = 0
        self._closed = False
        self._has_own_envoy = False

    async def pick(self, request: RequestRead) -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        self._arrived(request)
        outcome.pick_started_s = started_s = time.monotonic()
        if routing.lag.is_swamped and not self._has_own_envoy:
            return self._refuse(_SWAMPED)  # Our own Envoy goes on without us, but a gateway waits.
        edited = self._edit(request)
        if isinstance(edited, Refusal):
            return self._refuse(edited)
        await self._read(edited.body if edited else request.body, was_edited=edited is not None)
        subset = await self._narrow(request)
        if isinstance(subset, Refusal):
            return self._refuse(subset)
        send = partial(self._send, subset, edited)
        verdict = await self._admit(subset, send) if routing.gate.is_on else send()
        outcome.picked_s = time.monotonic()
        if isinstance(verdict, Refusal):
            return self._refuse(verdict)
        routing.metrics.pick.observe(outcome.picked_s - started_s - (outcome.queued_s or 0))
        return verdict

    def time_needed_s(self) -> float | None:
        routing = self._routing
        if routing.gate.is_on:
            return _LONGEST_PICK_S + routing.config.settings.queue_timeout
        return None if routing.lag.is_behind else _LONGEST_PICK_S

    def too_large(self, request: RequestTooLarge) -> Refusal:
        self._arrived(request)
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
        with surviving("following a response"):
            if response.served_by and response.served_by != address_of(outcome.pod or ""):
                self._follow(response.served_by)
        if response.status == 200:
            outcome.streamed = headers.get("content-type", "").startswith("text/event-stream")
            if outcome.streamed and self._reservation and self._reservation.prefill:
                # A sidecar sends no headers until the prefill pod has answered.
                self._routing.router.prefilled_remotely(self._reservation, time.monotonic())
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
            awaits_first_token = outcome.first_token_s is None and outcome.streamed
            if awaits_first_token and scanner.saw_output and not scanner.error:
                self._on_first_token(time.monotonic())
        except Exception:
            # Entered only on a fault, as this runs for every chunk.
            self._scanner = None
            with surviving("reading a response"):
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
            if self._outcome.streamed and (error := self._scanner.error):
                self._outcome.error, self._outcome.completed = error, False
            pod = self._routing.router.pods.get(self._outcome.pod or "")
            self._outcome.usage = true_usage(
                self._scanner.usage, pod, self._reservation, self._outcome
            )
        self._finish(time.monotonic())

    def _arrived(self, request: RequestRead | RequestTooLarge) -> None:
        config = self._routing.config
        caller = caller_of(request.headers, request.own_route, config.settings)
        self._outcome.arrived(request.headers, caller, config.policy)
        self._has_own_envoy = request.own_route is not None and not config.settings.shadow

    def _edit(self, request: RequestRead) -> Edited | Refusal | None:
        """Unlike routing, this keeps promises, so a fault here refuses the request."""
        routing, outcome = self._routing, self._outcome
        with surviving("checking a request"):
            wanted = wanted_edits(request, outcome.tenant, routing.config, routing.rules())
            if isinstance(wanted, Refusal):
                return wanted
            edited = routing.editor.edit(request.body, wanted) if request.body else None
            if isinstance(edited, Edited) and edited.renamed:
                outcome.requested_model = edited.renamed[0]
            return edited
        return _CHECK_FAILED

    async def _read(self, body: bytes, *, was_edited: bool = False) -> None:
        routing, outcome, headers = self._routing, self._outcome, self._outcome.headers
        encoding = None if was_edited else headers.get("content-encoding")
        request = headers.get(":method", "POST"), headers.get(":path", ""), encoding, body
        with surviving("reading a request"):
            if routing.lag.is_behind:
                outcome.reading = routing.reader.skim(*request)
            else:
                outcome.reading = await routing.reader.read(*request)
        outcome.streamed = outcome.reading.streamed

    async def _narrow(self, request: RequestRead) -> Subset | Refusal:
        """Asks the pods what only they know, in the two rare cases that need it."""
        routing, outcome = self._routing, self._outcome
        if response_id := outcome.reading.response_id:
            with surviving("finding a stored response"):
                await routing.search.find_stored_response(response_id, outcome.origin)
        if not (needs_salt(request, routing.config.settings) and routing.router.pods):
            return request.subset
        with surviving("checking a request"):
            takers = await routing.search.salt_takers(outcome.route, outcome.headers[":path"])
            if takers is None:
                return request.subset
            return tuple(within(takers, request.subset)) if takers else _SALT_IGNORED
        return _CHECK_FAILED

    async def _admit(self, subset: Subset, send: "partial[Route | Refusal]") -> Route | Refusal:
        routing, outcome = self._routing, self._outcome
        objective = outcome.objective or ""
        given = routing.config.priorities.get(objective, 0)
        outcome.priority = routing.rules().priorities.get(objective, given)
        if outcome.route == "no_body":
            return send()  # It costs a pod nothing, and a health check must not wait.

        def has_room(budget_s: float) -> bool | None:
            with surviving("predicting the wait"):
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
        eligible: Collection[str] = ()
        with surviving("picking a pod"):
            if not (eligible := routing.eligibility.pods_for(outcome.reading, subset)):
                cause = "each is cordoned or outside the subset" if pods else "the pool is empty"
                return refusal("no_endpoints", 1, f"No pod can take this request: {cause}.")
            self._request = self._core_request(eligible, subset)
            self._reservation = routing.router.route(self._request, time.monotonic())
        headers = {}
        if reservation := self._reservation:
            pod = reservation.pod
            outcome.decision, outcome.priced = reservation.decision, reservation.candidate
            with surviving("picking a pod"):
                self._runners_up = self._runners_up_to(reservation, subset)
            if reservation.prefill:
                headers[PREFILLER] = address_of(reservation.prefill.pod.name)
        elif names := list(eligible or within(pods, subset)):
            # At random, because without a reservation no count would show the earlier requests.
            pod = pods[random.choice([n for n in names if pods[n].role != "prefill"] or names)]
        else:
            return refusal("no_endpoints", 1)
        if pod.rank is not None:
            headers[RANK] = str(pod.rank)
        outcome.sent_to(pod)
        routing.metrics.sent(pod.name)
        body, renamed = (edited.body, edited.renamed) if edited else (None, None)
        return Route(address_of(pod.name), self._runners_up, headers, body, renamed)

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

    def _runners_up_to(self, reservation: Reservation, subset: Subset) -> tuple[str, ...]:
        """The next cheapest pods, and then any other that is fit, even if it was full just now."""
        if not self._has_own_envoy:
            return ()  # Only our own Envoy retries.
        routing, chosen = self._routing, reservation.pod
        cheapest = (each.pod for each in sorted(reservation.decision.candidates, key=cost_order))
        others: list[str] = []
        for name in chain(cheapest, routing.eligibility.fit_pods(self._outcome.reading, subset)):
            pod = routing.router.pods[name]
            # A retry repeats the headers, so only a pod with the same rank will do.
            if pod is not chosen and pod.rank == chosen.rank and pod.role != "prefill":
                if (address := address_of(name)) not in others:
                    others.append(address)
                if len(others) == _RUNNERS_UP:
                    break
        return tuple(others)

    def _follow(self, served_by: str) -> None:
        routing, outcome, reservation = self._routing, self._outcome, self._reservation
        pods, rank = routing.router.pods, outcome.rank
        if reservation and served_by in self._runners_up:
            skipped = self._runners_up[: self._runners_up.index(served_by)]
            note = routing.ejector.may_be_unfit
            note = routing.ejector.passed_over if outcome.status == 200 else note
            for pod in (reservation.pod, *(pods.get(rank_name(each, rank)) for each in skipped)):
                if pod:
                    note(pod, outcome.origin)
        outcome.pod, outcome.priced = rank_name(served_by[:64], rank), None
        if reservation:
            self._reservation = routing.router.move(
                reservation, self._request, outcome.pod, time.monotonic()
            )
        if self._reservation and outcome.pod in pods:
            outcome.priced = outcome.priced_at_pick(outcome.pod)
            routing.metrics.sent(outcome.pod)
            routing.metrics.retries.inc()

    def _judge_health(self, reservation: Reservation) -> None:
        if reservation.pod.name == self._outcome.pod:
            judge_health(self._routing.ejector, reservation, self._outcome)

    def _on_first_token(self, now_s: float) -> None:
        self._outcome.first_token_s = now_s
        if self._reservation:
            self._routing.router.first_token(self._reservation, now_s)

    def _finish(self, ended_s: float) -> None:
        routing, outcome = self._routing, self._outcome
        if reservation := self._reservation:
            # A stream's headers come before its prefill; a plain response's come after.
            served = outcome.status == 200 and (outcome.completed or not outcome.streamed)
            if served and reservation.prompt:
                reservation.pod.health.progress_s = ended_s
            # Only a count of the very tokens that we read can contradict the index.
            cached_tokens = outcome.hit_on_tokens_read
            with surviving("releasing a request"):
                routing.router.finish(reservation, served=served, cached_tokens=cached_tokens)
            with surviving("judging a pod"):
                self._judge_health(reservation)
        # With no answer seen while we were behind, Envoy has most likely served it without us.
        is_unknown = outcome.status is None and self._has_own_envoy
        if outcome.headers and not (is_unknown and routing.lag.was_behind_since(outcome.arrival_s)):
            routing.backlog.add(partial(self._record, ended_s))

    def _record(self, ended_s: float) -> None:
        with surviving("recording a request"):
            self._routing.recorder.record(self._outcome, ended_s)

    def _refuse(self, verdict: Refusal) -> Refusal:
        self._outcome.status, self._outcome.refusal = verdict.status, verdict.kind
        self._outcome.completed = True
        return verdict
