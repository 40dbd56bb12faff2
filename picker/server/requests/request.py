"""One request's life, in order: check it, read it, pick a pod, watch the answer, and record it."""

import time
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from picker.core import Pod, Request, Reservation, Router, Ticket, address_of, rank_name
from picker.extproc import (
    PREFILLER,
    RANK,
    OwnAnswer,
    Refusal,
    RequestRead,
    RequestTooLarge,
    ResponseStarted,
    Route,
    integer,
)
from picker.faults import surviving
from picker.prompts import PromptReader
from picker.records import ResponseScanner
from picker.server.health import Ejector, LoopLag
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.requests.blame import judge_fallback, judge_outcome
from picker.server.requests.checks import RequestChecker
from picker.server.requests.edits import Edited
from picker.server.requests.eligibility import Eligibility, Subset
from picker.server.requests.recorder import Recorder
from picker.server.requests.result import RequestResult
from picker.server.requests.sessions import Sessions
from picker.server.requests.unwatched import UnwatchedRequests

_SPLIT_ROUTES = ("chat", "completions")  # llm-d's sidecar splits only these.
# Reading a prompt and asking the pods each end sooner than this.
_LONGEST_PICK_S = 15.0
_SWAMPED = Refusal(503, "picker_overloaded", "The picker is out of CPU.", {"retry-after": "1"})
_WRONG_POD = Refusal(
    417,
    "expectation_failed",
    "The pod that was picked before the body came cannot serve it. Leave out the Expect header.",
)
# Half of the time that our own Envoy waits for a pick. The rest is for the reply to reach it.
_SURELY_IN_TIME_S = 0.35
_SCAN_BATCH_BYTES = 8192

_Answer = TypeVar("_Answer", bound=OwnAnswer)


class RoutedRequest:
    """The handler of one ext-proc stream, which calls its public methods from top to bottom.

    A fault in routing costs a cache hit and never the request, hence each `surviving`.
    """

    def __init__(
        self,
        checker: RequestChecker,
        reader: PromptReader,
        eligibility: Eligibility,
        sessions: Sessions,
        queue: AdmissionQueue,
        router: Router,
        ejector: Ejector,
        recorder: Recorder,
        lag: LoopLag,
        unwatched: UnwatchedRequests,
    ) -> None:
        self._checker = checker
        self._reader = reader
        self._eligibility = eligibility
        self._sessions = sessions
        self._queue = queue
        self._router = router
        self._ejector = ejector
        self._recorder = recorder
        self._lag = lag
        self._unwatched = unwatched
        self._result = RequestResult()
        self._request = Request()  # What the router was asked.
        self._reservation: Reservation | None = None
        self._session: int | None = None
        self._runners_up: tuple[str, ...] = ()
        self._scanner: ResponseScanner | None = None
        self._declared_bytes: int | None = None
        self._unscanned = bytearray()
        self._response_bytes = self._scan_at_bytes = 0
        self._has_own_envoy = False
        self._takes_runners_up = False
        self._promised: Pod | None = None  # It has had the headers, ahead of the body.
        self._asked_for_time_s: float | None = None
        self._keyed_for: int | None = None  # The pool's version when the prompt was keyed.
        self._is_hurried = False  # Our Envoy was not asked for more time, so it will not wait.
        self._is_queued = self._closed = False

    async def pick(self, request: RequestRead) -> Route | OwnAnswer:
        result = self._result
        self._checker.identify(request, result)
        self._has_own_envoy = request.own_route is not None
        self._takes_runners_up = self._checker.takes_runners_up(request)
        result.pick_started_s = time.monotonic()
        if self._lag.is_swamped and not self._has_own_envoy:
            return self._answer(_SWAMPED)  # Our own Envoy goes on without us, but a gateway waits.
        edited = self._checker.check(request, result)
        if isinstance(edited, Refusal):
            return self._answer(edited)
        await self._read(edited.body if edited else request.body, was_edited=edited is not None)
        subset = await self._eligibility.narrow(request.subset, result)
        if isinstance(subset, OwnAnswer):
            return self._answer(subset)
        if self._promised and (wrong := self._check_promise(self._promised, subset)):
            return self._answer(wrong)
        shed = None
        if self._queue.limits.can_hold and not self._is_hurried:
            with surviving("queueing a request"):
                shed = await self._wait_in_queue(subset, len(request.body))
        verdict = shed or self._pick_and_reserve(subset, request.body, edited)
        result.picked_s = time.monotonic()
        if isinstance(verdict, Refusal):
            return self._answer(verdict)
        self._recorder.picked(result)
        return verdict

    def pick_before_body(self, request: RequestRead) -> Route | Refusal:
        result, eligible = self._result, None
        self._checker.identify(request, result)
        with surviving("picking a pod"):
            eligible = self._eligibility.pods_for(result.parsed, request.subset)
            self._reservation = self._router.route(Request(allowed=eligible), time.monotonic())
        reserved = self._reservation
        pod = reserved.pod if reserved else self._eligibility.any_pod(eligible, request.subset)
        if pod is None:
            return self._answer(self._eligibility.why_none(result.parsed))
        self._promised = pod
        return Route(address_of(pod.name), headers=_rank_header(pod))

    def time_needed_s(self) -> float | None:
        self._asked_for_time_s = self._asked_for_time_s or time.monotonic()
        must_wait = self._is_queued or self._queue.limits.budget_s is not None
        self._is_hurried = self._lag.is_behind and not must_wait
        return None if self._is_hurried else _LONGEST_PICK_S + self._queue.longest_wait_s

    def too_large(self, request: RequestTooLarge) -> Refusal:
        self._checker.identify(request, self._result)
        return self._answer(self._checker.too_large(request))

    def _answer(self, answer: _Answer) -> _Answer:
        """No pod will see this request."""
        result = self._result
        result.status, result.completed = 200, True
        if isinstance(answer, Refusal):
            result.status, result.refusal = answer.status, answer.kind
        debug_headers = self._recorder.debug_headers(result)
        return replace(answer, headers=answer.headers | debug_headers) if debug_headers else answer

    async def _read(self, body: bytes, *, was_edited: bool = False) -> None:
        result, headers = self._result, self._result.headers
        encoding = None if was_edited else headers.get("content-encoding")
        request = headers.get(":method", "POST"), headers.get(":path", ""), encoding, body
        with surviving("reading a request"):
            if self._lag.is_behind:
                result.parsed = self._reader.skim(*request)
            else:
                result.parsed = await self._reader.read(*request)
        if result.parsed.prompt_tokens is None:
            result.parsed = replace(result.parsed, body_bytes=len(body))
        result.streamed = result.parsed.streamed

    def _check_promise(self, promised: Pod, subset: Subset) -> Refusal | None:
        with surviving("picking a pod"):
            self._drop_reservation()  # It was made with no prompt.
            if not self._eligibility.is_fit(promised.name, self._result.parsed, subset):
                return _WRONG_POD
        return None

    async def _wait_in_queue(self, subset: Subset, body_bytes: int) -> Refusal | None:
        """The queue reserves the request's pod, so that the next in line sees this one."""
        result = self._result
        result.priority = self._checker.priority_of(result.objective)
        if result.route == "no_body":
            return None  # It costs a pod nothing, and a health check must not wait.
        eligible = partial(self._eligible, subset)
        ticket = Ticket(
            lambda: self._routing_request(self._by_session(eligible())),
            eligible,
            time.monotonic(),
            result.parsed.prompt_tokens or 0,
            result.priority,
            result.tenant,
            # By pods and not by model, as a client can make up any number of names.
            destination=(eligible(), subset),
            # A compressed body can be far smaller than the prompt that is kept beside it.
            body_bytes=max(body_bytes, len(result.parsed.content)),
        )
        self._is_queued = True
        try:
            return await self._queue.admit(ticket)
        finally:
            self._reservation = ticket.reservation
            result.queued_s = time.monotonic() - ticket.arrival_s
            result.cache_wait_s, result.paced_s = ticket.cache_wait_s, ticket.paced_s

    def _eligible(self, subset: Subset) -> frozenset[str]:
        if self._promised:
            return frozenset([self._promised.name])
        return self._eligibility.pods_for(self._result.parsed, subset)

    def _drop_reservation(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation:
            self._router.finish(reservation, served=False)

    def _pick_and_reserve(
        self, subset: Subset, sent: bytes, edited: Edited | None
    ) -> Route | Refusal:
        """With no wait between the two, so that the next request sees this one."""
        result, eligible = self._result, None
        with surviving("picking a pod"):
            eligible = self._eligible(subset)
            # The queue's pick stands, unless its pod was lost or the queue failed meanwhile.
            queued = self._reservation
            if queued and (queued.held or queued.pod.has_left or queued.pod.name not in eligible):
                self._drop_reservation()
            if self._reservation is None:
                request = self._routing_request(self._by_session(eligible))
                self._reservation = self._router.route(request, time.monotonic())
            if self._reservation and self._takes_runners_up and not self._promised:
                decision = self._reservation.decision
                self._runners_up = self._eligibility.runners_up(decision, result.parsed, subset)
        reservation = self._reservation
        pod = reservation.pod if reservation else self._eligibility.any_pod(eligible, subset)
        if pod is None:
            return self._eligibility.why_none(result.parsed)
        headers = _rank_header(pod)
        if reservation:
            result.decision, result.candidate = reservation.decision, reservation.candidate
            if prefill := reservation.prefill:
                headers[PREFILLER] = address_of(prefill.pod.name)
        result.sent_to(pod)
        self._recorder.sent(pod.name)
        body, renamed = (edited.body, edited.renamed) if edited else (None, None)
        if pod.rank is not None:
            body = self._checker.with_rank(body or sent, result.path, pod) or body
        debug_headers = self._recorder.debug_headers(result)
        return Route(address_of(pod.name), self._runners_up, headers, body, renamed, debug_headers)

    def _by_session(self, eligible: frozenset[str]) -> frozenset[str]:
        """Where the prompt can be read its prefix decides, and else the session that it names."""
        result = self._result
        self._session = self._sessions.key_of(result)
        if self._session is None or result.parsed.source or result.policy != "cost":
            return eligible
        pod = self._sessions.pod_for(self._session, eligible) if len(eligible) > 1 else None
        result.by_session = pod is not None
        return frozenset([pod]) if pod else eligible

    def _routing_request(self, allowed: frozenset[str]) -> Request:
        result, parsed = self._result, self._result.parsed
        # The prompt's keys hang on which adapters the pool has.
        if parsed.source is not None and self._keyed_for != self._router.pool_version:
            self._keyed_for = self._router.pool_version
            result.prompt = self._router.prompt(
                parsed.content,
                tokens=parsed.prompt_tokens,
                model=parsed.model,
                salt=parsed.salt,
                exact=parsed.source != "text",
                tail=parsed.tail,
            )
        # A split needs a header of ours to reach the decode pod.
        may_split = result.route in _SPLIT_ROUTES and not (
            result.destination_only or self._promised
        )
        self._request = Request(
            result.prompt,
            bool(parsed.streamed) and not result.destination_only,  # Else we see no first token.
            allowed,
            parsed.response_id,
            parsed.model,
            # A gateway's subset is of destinations, so it does not bind the prefill pod.
            self._eligibility.pods_for(parsed, None) if may_split else (),
            self._queue.limits.budget_s,
            parsed.demand.sequences,
            parsed.demand.other_tokens,
            parsed.demand.skips_cache,
        )
        return self._request

    def response_started(self, response: ResponseStarted) -> None:
        result, headers = self._result, response.headers
        result.status, result.refusal = response.status, response.failure
        self._declared_bytes = integer(headers.get("content-length"))
        if response.served_by and response.served_by != address_of(result.pod or ""):
            with surviving("following a response"):
                self._follow(response.served_by)
        if response.status == 200:
            if self._session is not None and result.pod:
                self._sessions.remember(self._session, result.pod)
            result.streamed = headers.get("content-type", "").startswith("text/event-stream")
            if result.streamed and self._reservation:
                # A sidecar sends no headers until the prefill pod has answered.
                self._router.prefilled_remotely(self._reservation, time.monotonic())
            # Fetching or cancelling a stored response repeats usage that is not this request's.
            responses_api = result.route == "responses"
            if result.parsed.response_id is None or responses_api:
                encoding = headers.get("content-encoding")
                self._scanner = ResponseScanner(encoding, responses_api=responses_api)
                if not (result.streamed or responses_api):  # It has no first token to wait for.
                    self._scan_at_bytes = _SCAN_BATCH_BYTES

    def _follow(self, served_by: str) -> None:
        """Moves the reservation, as the proxy had another pod serve."""
        result, pods = self._result, self._router.pods
        own = self._has_own_envoy
        judge_fallback(self._ejector, result, pods, self._runners_up, served_by, by_own_envoy=own)
        result.pod, result.candidate = rank_name(served_by[:64], result.rank), None
        if self._reservation:
            now_s = time.monotonic()
            self._reservation = self._router.move(
                self._reservation, self._request, result.pod, now_s
            )
            if result.pod in pods:
                result.candidate = result.candidate_at_pick(result.pod)
                self._recorder.sent(result.pod, is_retry=True)

    def response_data(self, data: bytes) -> None:
        """Scans each chunk until the first token, and then in batches.

        A stored response's id comes before that token. Usage and errors are needed only by `close`.
        """
        self._unscanned += data
        self._response_bytes += len(data)
        if self._response_bytes >= self._scan_at_bytes:
            self._scan_response()

    def _scan_response(self) -> None:
        data, self._unscanned = bytes(self._unscanned), bytearray()
        scanner, result = self._scanner, self._result
        if scanner is None or not data:
            return
        self._scanner = None  # Put back below, so a scanner that faults is dropped.
        with surviving("reading a response"):
            known_id = scanner.response_id
            scanner.feed(data)
            is_stored = known_id is None and result.route == "responses"
            if is_stored and scanner.response_id and result.pod:
                self._router.response_stored(scanner.response_id, result.pod)
            if result.first_token_s is not None:
                self._scan_at_bytes = self._response_bytes + _SCAN_BATCH_BYTES
            elif result.streamed and scanner.saw_output and not scanner.error:
                self._on_first_token(time.monotonic())
            self._scanner = scanner

    def _on_first_token(self, now_s: float) -> None:
        self._result.first_token_s = now_s
        if self._reservation:
            self._router.first_token(self._reservation, now_s)

    def close(self, *, completed: bool) -> None:
        if self._closed:
            return
        self._closed, result = True, self._result
        # A client that has the declared length can hang up before the proxy reports the end.
        result.completed |= completed or self._response_bytes == self._declared_bytes
        self._scan_response()
        if self._scanner:
            pod = self._router.pods.get(result.pod or "")
            result.answered(self._scanner, pod, self._reservation)
        self._finish(time.monotonic())

    def _finish(self, ended_s: float) -> None:
        result = self._result
        if self._reservation and result.is_unwatched:
            self._unwatched.add(self._reservation)
        elif reservation := self._reservation:
            # A stream's headers come before its prefill; a plain response's come after.
            served = result.status == 200 and (result.completed or not result.streamed)
            if served and reservation.prompt:
                self._ejector.progressed(reservation.pod, ended_s)
            cached_tokens = self._hit_to_check(reservation)
            with surviving("releasing a request"):
                self._router.finish(
                    reservation, served=served, cached_tokens=cached_tokens, now_s=ended_s
                )
            with surviving("judging a pod"):
                self._judge_health(reservation)
        if result.headers and not self._may_have_gone_unpicked(ended_s):
            self._recorder.ended(result, ended_s)

    def _hit_to_check(self, reservation: Reservation) -> int | None:
        """Only a count of the very tokens that we read can contradict the index."""
        hit, at_pick = self._result.hit_on_tokens_read, self._result.candidate
        if hit is None or at_pick is reservation.candidate:
            return hit
        # We learned of its pod from the response, when events may have announced this very prompt.
        predicted = at_pick.inputs.cached_tokens if at_pick else 0
        return hit if reservation.believed_tokens <= max(hit, predicted) else None

    def _may_have_gone_unpicked(self, ended_s: float) -> bool:
        """Whether our own Envoy may have stopped waiting, and had the request served without us.

        That ends the stream with no report, just as a client that leaves does. We cannot tell the
        two apart, so neither gets a record.
        """
        result = self._result
        if result.status is not None or not self._has_own_envoy:
            return False
        # Envoy starts to wait once we have answered the headers. With no body, it starts earlier.
        # Our timers can be on time all the while, when a burst of messages lies unread.
        answered_s = self._asked_for_time_s or result.picked_s or ended_s
        was_slow = answered_s - result.arrival_s > _SURELY_IN_TIME_S
        return was_slow or result.route == "no_body" or self._lag.was_behind_since(result.arrival_s)

    def _judge_health(self, reservation: Reservation) -> None:
        judge_outcome(self._ejector, self._result, reservation)


def _rank_header(pod: Pod) -> dict[str, str]:
    return {} if pod.rank is None else {RANK: str(pod.rank)}
