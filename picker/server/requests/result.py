"""What became of one request."""

import secrets
import time
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from picker.core import TOKEN_BYTES, Candidate, Decision, Pod, Reservation, TokenPrompt
from picker.prompts import ParsedRequest
from picker.records import ResponseScanner, StreamError, Usage
from picker.server.health import Origin
from picker.server.requests.engine_work import EngineWork, engine_work


@dataclass(slots=True)
class RequestResult:
    """What is known of one request, filled in as it goes by and recorded at its end.

    Moments are monotonic, but for the arrival's Unix time."""

    id: str = field(default_factory=partial(secrets.token_hex, 8))
    arrival_time: float = field(default_factory=time.time)
    arrival_s: float = field(default_factory=time.monotonic)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    route: str = "other"  # One of a few words: the path itself is the client's text.
    policy: str = ""
    tenant: str | None = None
    objective: str | None = None
    has_own_key: bool = False  # Our Envoy has checked its key, and hidden it from us.
    destination_only: bool = False  # Its gateway takes only a pod from us, and shows no response.
    is_salted: bool = False
    by_session: bool = False
    priority: int | None = None
    requested_model: str | None = None  # Set if another was put in its place.
    pick_started_s: float | None = None
    queued_s: float | None = None
    cache_wait_s: float = 0.0  # These two are parts of that.
    paced_s: float = 0.0
    picked_s: float | None = None
    parsed: ParsedRequest = field(default_factory=ParsedRequest)
    prompt: TokenPrompt | None = None
    decision: Decision | None = None
    pod: str | None = None  # The one that served, by the router's name for it.
    rank: int | None = None
    candidate: Candidate | None = None  # On that pod.
    refusal: str | None = None
    would_pick: str | None = None
    status: int | None = None
    streamed: bool | None = None
    first_token_s: float | None = None
    response_id: str | None = field(default=None, repr=False)
    error: StreamError | None = None
    completed: bool = False
    usage: Usage = field(default_factory=Usage)
    engine_work: EngineWork | None = None  # Where the usage is not all that the engine did.

    def arrived(self, headers: dict[str, str], policy: str) -> None:
        self.headers, self.route, self.policy = headers, _route(headers), policy

    def answered(
        self, scanner: ResponseScanner, pod: Pod | None, reservation: Reservation | None
    ) -> None:
        """Takes what the response showed, once it is over."""
        # Some clients hang up on a stream's last event, just before the response ends.
        self.completed |= scanner.saw_end
        if self.streamed and scanner.error:
            self.error, self.completed = scanner.error, False
        self.usage = usage = scanner.usage
        self.response_id = scanner.response_id
        if pod and self.prompt and usage.prompt_tokens is not None:
            prefill = reservation.prefill if reservation else None
            # A sidecar writes in the prefill pod's count, and zero if that pod gives none.
            pod, count = (
                (prefill.pod, usage.cached_tokens or None)
                if prefill
                else (pod, usage.cached_tokens)
            )
            route = self.route if self.route != "other" else _last_segment(self.headers)
            if count is not None:
                pod.reports_hits.add(route)
            else:
                # Older vLLM leaves the count out when it is zero, even if set to report it.
                count = 0 if route in pod.reports_hits else None
                self.usage = replace(usage, cached_tokens=count)
        demand = self.parsed.demand
        if not demand.is_one_request:
            if pod:
                hit, size = self.predicted_hit or 0, pod.cache.block_size
                if self.parsed.source == "text":
                    hit = min(hit, usage.prompt_tokens or 0)
                self.engine_work = engine_work(
                    demand, self.usage, hit, size, streamed=bool(self.streamed)
                )
            self.usage = replace(usage, cached_tokens=None)

    @property
    def path(self) -> str:
        return self.headers.get(":path", "").partition("?")[0]

    @property
    def is_unwatched(self) -> bool:
        """Whether it went to a pod, and how it ended will never be known."""
        return self.destination_only and self.pod is not None and self.status is None

    @property
    def origin(self) -> Origin:
        return Origin(self.route, self.headers.get("authorization"))

    @property
    def reason(self) -> str:
        """Why it went where it did, in the decision log's words."""
        if self.decision:
            return "session" if self.by_session else self.decision.reason
        if self.pod:
            return "unreadable"  # Picking faulted, so no prompt played a part.
        return "rejected" if self.refusal else "answered" if self.status else "cancelled"

    def sent_to(self, pod: Pod) -> None:
        self.pod, self.rank = pod.name, pod.rank

    def candidate_at_pick(self, pod: str) -> Candidate | None:
        """Later, the pod's events may have announced this very prompt."""
        candidates = self.decision.candidates if self.decision else ()
        return next((each for each in candidates if each.pod == pod), None)

    @property
    def predicted_hit(self) -> int | None:
        """The tokens that no pod should have had to compute."""
        if self.candidate is None or self.prompt is None:
            return None
        prefiller = self.decision.prefill if self.decision and self.pod else None
        return (prefiller or self.candidate).held_tokens

    @property
    def estimate(self) -> str | None:
        """Why a prediction from the engine's own tokens may still be off."""
        if self.candidate is None or self.prompt is None:
            return None
        return "media" if self.parsed.tail else "hybrid" if self.candidate.is_hybrid else None

    @property
    def hit_on_tokens_read(self) -> int | None:
        """The reported hit, as far as it speaks of the tokens that we read."""
        reported, parsed = self.usage.cached_tokens, self.parsed
        if reported is None or parsed.source in (None, "text") or parsed.demand.skips_cache:
            return None
        if parsed.demand.may_be_cut and self.usage.prompt_tokens != parsed.prompt_tokens:
            return None
        return min(reported, len(parsed.content) // TOKEN_BYTES)

    @property
    def comparable_hit(self) -> int | None:
        """None past `--max-prefix-tokens` or an image, where we predict no exact count."""
        hit = self.hit_on_tokens_read
        return hit if hit == self.usage.cached_tokens else None


def _last_segment(headers: dict[str, str]) -> str:
    return headers.get(":path", "").partition("?")[0].rstrip("/").rpartition("/")[2]


def _route(headers: dict[str, str]) -> str:
    if headers.get(":method", "POST") != "POST":
        return "no_body"
    path = headers.get(":path", "").partition("?")[0].rstrip("/")
    if path.endswith("/chat/completions"):
        return "chat"
    last = path.rpartition("/")[2]
    return last if last in ("completions", "responses", "messages", "embeddings") else "other"
