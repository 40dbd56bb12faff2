"""The state of the watch on a pod: its faults and its counters."""

from collections import Counter
from typing import Literal, TypeAlias

from msgspec import Struct

from picker.engines.registry import DEFAULT_ENGINE

ReadFault: TypeAlias = Literal[
    "refused", "timeout", "denied", "untrusted", "no_tls", "hung_up", "too_large", "bad_answer"
]
EventsFault: TypeAlias = Literal["off", "elsewhere", "shared_port", "overflow"]
EVENTS_PROBLEMS: dict[EventsFault, str] = {
    "off": "Its KV events are switched off",
    "elsewhere": "It publishes KV events to another address",
    "shared_port": "Its KV-event port could be that of another pod on its host",
    "overflow": "Its KV-event port is past 65535 once its rank is added",
}
UNSUPPORTED_SPLIT = (
    "It is half of its engine's own prefill/decode split, which the picker does not support, so "
    "it gets no requests while others can."
)


class PodStatus(Struct, frozen=True, kw_only=True):
    """One rank's state, as the doctor and the metrics show it."""

    engine: str = DEFAULT_ENGINE.name
    unsupported_split: bool = False
    metrics_fault: ReadFault | None = None  # Why the last read of /metrics failed.
    models_fault: ReadFault | None = None  # The same for /v1/models.
    events_fault: EventsFault | None = None  # Why its events are not dialled.
    refused_event_ports: tuple[int, ...] = ()
    events_silent: bool = False  # It is storing blocks, and no event says so.
    can_replay: bool = False
    events_connected: bool = False
    event_batches: int = 0  # Applied, whether live or replayed.
    gaps: int = 0  # Times that batches were missed.
    lost_batches: int = 0  # Missed, and not recovered by a replay.
    replays: int = 0  # Replay exchanges that brought a batch we lacked.
    restarts: int = 0
    bad_frames: int = 0
    scrape_failures: int = 0


Counts: TypeAlias = Counter[
    Literal["event_batches", "gaps", "lost_batches", "replays", "restarts", "bad_frames"]
]
