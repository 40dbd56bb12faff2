"""The interface to an inference engine, such as vLLM: all that differs from one to the next.

Each engine's folder fills in an `Engine`, and registry.py lists them. Nothing here does I/O.

A `dp_rank` is a data-parallel rank as the engine numbers it, across its whole deployment.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from picker.core import Fact, PodMetrics, ServedModel

MAX_RANKS = 1024

Frames: TypeAlias = list[bytes]  # One ZeroMQ message.
Sources: TypeAlias = Mapping[int, "Source"]  # By dp_rank.


class Source(Struct, frozen=True):
    """The event sockets of one data-parallel rank."""

    port: int | None  # None if it does not listen on the pod's address.
    replay_port: int | None
    advertised: bool = True  # False if the port is a flag's or the default.


class Adapters(NamedTuple):
    """The LoRA adapters that a pod is using, and how many fit on its GPU."""

    in_use: frozenset[str]
    slots: int | None


class PodSettings(NamedTuple):
    """What a pod says of its own flags, where its metrics do not."""

    prefix_caching: bool | None = None
    unsupported_split: bool = False  # It is half of a prefill/decode pair that we cannot drive.


class PageTooLargeError(Exception):
    """A metrics page past our bounds. Part of it would give wrong sums, so none is used."""


class MetricsPage(Protocol):
    """One parsed answer from /metrics."""

    total: PodMetrics  # Of all ranks together.
    dp_ranks: frozenset[int]  # Those that have series of their own.
    adapters: Adapters | None
    takes_adapters: bool

    def of(self, dp_rank: int | None) -> PodMetrics:
        """One rank's metrics, or the total for None."""


class EventReader(Protocol):
    """The decoder of one rank's KV events. A restart gets a new one."""

    first_batch_time: float | None  # On the pod's clock.

    def unframe(self, frames: Frames) -> tuple[int, bytes] | None:
        """A live message's sequence number and payload, or None if it is malformed."""

    def read(self, payload: bytes) -> list[Fact]:
        """A batch's events. They end with `EventsLost` if any part was unreadable."""

    def replay_request(self, first: int) -> Frames:
        """The message that asks the replay socket for every batch from `first` on."""

    def unframe_replayed(self, frames: Frames) -> tuple[int | None, bytes] | None:
        """As `unframe`, for the replay socket. The number is None in the end marker."""


class Tokenizing(Protocol):
    """The routes on which a pod tokenises a prompt. A module can be this, as vLLM's is."""

    def render_route(self, api: str) -> str | None: ...

    def lacks_render_route(self, status: int) -> bool: ...

    def text_request(
        self, model: str, text: str, *, add_special_tokens: bool
    ) -> tuple[str, bytes]: ...

    @property
    def chat_request(self) -> Callable[..., tuple[str, bytes]]: ...

    def generation_request(self, chat: Mapping[str, object]) -> tuple[str, bytes]: ...

    def read_token_ids(self, answer: bytes) -> list[int] | None: ...


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One engine's names and formats."""

    name: str  # As in `owned_by` on its /v1/models.
    # An entry of that page, under the name that a request has to give.
    as_requested: Callable[[ServedModel], ServedModel] = lambda model: model
    checks_model_names: bool = True  # Whether it refuses a model that it does not have.
    rank_fields: tuple[tuple[str, str], ...] = ()  # Routes that take the rank only in this field.
    high_priority_first: bool = False  # Whether, by default, a higher `priority` goes first.
    steering_headers: tuple[str, ...] = ()  # Headers that do what `steering_fields` do.
    parse_metrics: Callable[[bytes], MetricsPage]
    fingerprint_metrics: Callable[[bytes], int]  # Equal for pages that would parse alike.
    metric_prefix: str
    metric_names: Mapping[str, str]  # The series that the doctor expects, by PodMetrics field.
    sources_path: str  # The route on which a pod lists its event sockets.
    parse_sources: Callable[[bytes, str], Sources | None]  # From that page and the pod's host.
    parse_settings: Callable[[bytes], PodSettings] = lambda _: PodSettings()  # From that page too.
    # The sockets to dial, from what the pod listed, --kv-events-port and the pod's ranks.
    plan_sources: Callable[[Sources | None, int | None, Sequence[int]], Sources]
    # For the rank of this name. The function gives the name of the pod's base model.
    event_reader: Callable[[str, Callable[[], str]], EventReader]
    dp_rank_of: Callable[[Frames], int | None]  # For ranks that dial us, and so share a socket.
    fixes: Mapping[str, str]  # Advice for the operator. It needs every key that vLLM's has.
    tokenizing: Tokenizing
    # Envoy may choose a pod without us, so a request is held to these of every engine.
    own_paths: tuple[str, ...]  # Its inference routes beyond the usual. Its key may not guard them.
    steering_fields: tuple[str, ...]  # Body fields that have it dial a host, or choose a rank.
    extras_fields: tuple[str, ...]  # Objects inside which it also looks for those.
    priority_header: str | None  # It beats the body's `priority`.


class PodEngines(Protocol):
    """Which engine each pod of the pool runs, as far as a request has to know. `Fleet` is one."""

    def engine_of(self, pod: str) -> Engine: ...

    def serving(self, path: str) -> tuple[str, ...] | None: ...

    def is_unsupported(self, pod: str) -> bool: ...

    def any_puts_high_priority_first(self) -> bool: ...
