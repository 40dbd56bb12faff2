"""What the fleet counts about each pod."""

from collections import Counter
from typing import Literal, TypeAlias

from msgspec import Struct


class PodStatus(Struct, frozen=True, kw_only=True):
    events_connected: bool = False
    event_batches: int = 0  # Applied, whether live or replayed.
    gaps: int = 0  # Times that batches were missed.
    lost_batches: int = 0  # Missed, and not recovered by a replay.
    replays: int = 0  # Replay exchanges that brought a batch we lacked.
    restarts: int = 0
    bad_frames: int = 0
    scrape_failures: int = 0


Tally: TypeAlias = Counter[
    Literal[
        "event_batches",
        "gaps",
        "lost_batches",
        "replays",
        "restarts",
        "bad_frames",
        "scrape_failures",
    ]
]
