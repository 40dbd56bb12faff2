"""What became of one request."""

import time
from dataclasses import dataclass, field

from picker.core import TOKEN_BYTES, Candidate, Decision, Pod, TokenPrompt
from picker.prompts import ParsedRequest
from picker.records import StreamError, Usage
from picker.server.health import Origin
from picker.server.requests.callers import Caller


@dataclass(slots=True)
class RequestResult:
    """Filled in as a request goes by. Moments are monotonic, but for the arrival's Unix time."""

    arrival_time: float = field(default_factory=time.time)
    arrival_s: float = field(default_factory=time.monotonic)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    route: str = "other"  # One of a few words: the path itself is the client's text.
    policy: str = ""
    tenant: str | None = None
    objective: str | None = None
    priority: int | None = None
    requested_model: str | None = None  # Set if another was put in its place.
    pick_started_s: float | None = None
    queued_s: float | None = None
    picked_s: float | None = None
    reading: ParsedRequest = field(default_factory=ParsedRequest)
    prompt: TokenPrompt | None = None
    decision: Decision | None = None
    pod: str | None = None  # The one that served, by the router's name for it.
    rank: int | None = None
    priced: Candidate | None = None  # On that pod.
    refusal: str | None = None
    would_pick: str | None = None
    status: int | None = None
    streamed: bool | None = None
    first_token_s: float | None = None
    error: StreamError | None = None
    completed: bool = False
    usage: Usage = field(default_factory=Usage)

    def arrived(self, headers: dict[str, str], caller: Caller, policy: str) -> None:
        self.headers, self.route, self.policy = headers, _route(headers), policy
        self.tenant, self.objective = caller.tenant, caller.objective

    @property
    def origin(self) -> Origin:
        return Origin(self.route, self.headers.get("authorization"))

    def sent_to(self, pod: Pod) -> None:
        self.pod, self.rank = pod.name, pod.rank

    def priced_at_pick(self, pod: str) -> Candidate | None:
        """Later, the pod's events may have announced this very prompt."""
        candidates = self.decision.candidates if self.decision else ()
        return next((each for each in candidates if each.pod == pod), None)

    @property
    def predicted_hit(self) -> int | None:
        """The tokens that no pod should have had to compute."""
        if self.priced is None or self.prompt is None:
            return None
        prefiller = self.decision.prefill if self.decision and self.pod else None
        return (prefiller or self.priced).held_tokens

    @property
    def estimate(self) -> str | None:
        """Why a prediction from the engine's own tokens may still be off."""
        if self.priced is None or self.prompt is None:
            return None
        return "media" if self.reading.tail else "hybrid" if self.priced.is_hybrid else None

    @property
    def hit_on_tokens_read(self) -> int | None:
        """The reported hit, as far as it speaks of the tokens that we read."""
        reported, reading = self.usage.cached_tokens, self.reading
        if reported is None or reading.source in (None, "text") or reading.prompts > 1:
            return None
        return min(reported, len(reading.content) // TOKEN_BYTES)

    @property
    def comparable_hit(self) -> int | None:
        """None past `--max-prefix-tokens` or an image, where we predict no exact count."""
        hit = self.hit_on_tokens_read
        return hit if hit == self.usage.cached_tokens else None


def _route(headers: dict[str, str]) -> str:
    if headers.get(":method", "POST") != "POST":
        return "no_body"
    path = headers.get(":path", "").partition("?")[0].rstrip("/")
    if path.endswith("/chat/completions"):
        return "chat"
    last = path.rpartition("/")[2]
    return last if last in ("completions", "responses", "messages", "embeddings") else "other"
