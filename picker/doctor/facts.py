"""What is known about a pod and about the picker. These are also the keys of the JSON output."""

from typing import Literal, TypeAlias

from msgspec import Struct

from picker.core import Cause, Role
from picker.engines import DEFAULT_ENGINE, EventsFault, ReadFault

EventsState: TypeAlias = Literal[
    "arriving",
    "connected",  # None has come yet.
    "silent",  # The pod stores blocks, and none comes.
    "none",
]
StreamUsage: TypeAlias = Literal["always", "if_asked", "never"]
TokensState: TypeAlias = Literal[
    "equal",  # The local tokenizer gives the pod's ids.
    "by_pod",  # There is no local tokenizer or template, so pods tokenise.
    "differ",  # From the local tokenizer's, as the rest of the pool's do.
    "odd",  # From the rest of the pool's.
    "unchecked",  # The pod fails the probes, but others have proven the local tokenizer.
    "unavailable",  # Neither we nor the pod can tokenise.
]


class Difference(Struct, frozen=True):
    """The first token that differs. It is always from a probe of ours, never from a user."""

    kinds: tuple[str, ...]  # Each kind of probe that differs; the token is from the first.
    position: int
    ours: int | None  # None past the end.
    theirs: int | None


class Tokens(Struct, frozen=True):
    """How a pod's token ids compare with ours."""

    state: TokensState
    difference: Difference | None = None
    cause: str | None = None  # The word for why the pod gave none, or why we have none.


class Hit(Struct, frozen=True):
    """A fresh prompt of ours, and what became of its repeat."""

    endpoint: str
    prompt_tokens: int | None
    indexed: bool  # Whether the pod's events put it in the index.
    predicted_tokens: int | None
    cached_tokens: int | None


class PodFacts(Struct, kw_only=True):
    """All that the checks know of one pod. None is unknown."""

    endpoint: str
    engine: str = DEFAULT_ENGINE.name
    role: Role = "both"
    unsupported_split: bool = False
    models: tuple[str, ...] = ()
    metrics_fault: ReadFault | None = None
    models_fault: ReadFault | None = None
    metrics_age_s: float | None = None
    missing_metrics: tuple[str, ...] = ()
    block_size: int | None = None
    cache_tokens: int | None = None
    prefix_caching: bool | None = None
    events: EventsState = "none"
    events_fault: EventsFault | None = None
    refused_event_ports: tuple[int, ...] = ()
    replay: bool = False
    lost_batches: int = 0  # Recently, unreadable ones included.
    tokens: Tokens | None = None
    reports_cached_tokens: bool | None = None
    stream_usage: StreamUsage | None = None
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    # From the doctor's own requests.
    request_fault: str | None = None
    hit: Hit | None = None
    # From a running picker's traffic.
    in_flight: int | None = None
    hit_rate: float | None = None
    trust: float | None = None
    distrusts_events: bool | None = None
    set_aside: Cause | None = None

    @property
    def answers(self) -> bool:
        """One route that fails is that route's fault, but a refused connection is the pod's."""
        if self.metrics_fault == "refused":
            return False
        return self.metrics_fault is None or (bool(self.models) and self.models_fault is None)


class PickerFacts(Struct, frozen=True, kw_only=True):
    """What the checks know of the running picker itself."""

    policy: str
    config_hash: str | None = None
    config_error: str | None = None
    peers: tuple[str, ...] = ()
    discovery_age_s: float | None = None
    unresolved_names: tuple[str, ...] = ()
    dropped_log_lines: int = 0
