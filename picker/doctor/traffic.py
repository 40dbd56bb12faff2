"""What a running picker learns from the traffic that passes anyway."""

import math
from collections import defaultdict
from typing import Final

from picker.core import PodMetrics
from picker.doctor.facts import PodFacts
from picker.doctor.pool_checks import FALLBACK_FIXES
from picker.engines import PodStatus
from picker.records import DecisionRecord

RECENT_S: Final = 300.0  # How long a fault that only traffic shows outlasts its last sign.
DECAY_S: Final = 60.0

_UNREPORTED_HITS: Final = 3
_MIN_FALLBACKS: Final = 3
_FALLBACK_SHARE: Final = 0.1
# At that share, so many good requests in a row would come by chance once in 200 times.
_REPAIRED_AFTER: Final = 50


class RecentRise:
    """How far a counter rose in its latest burst, until it has been still for a while."""

    def __init__(self) -> None:
        self._base = self._total = 0
        self._risen_s = -math.inf

    def update(self, total: int, now_s: float) -> int:
        if total != self._total:
            self._total, self._risen_s = total, now_s
        elif now_s - self._risen_s > RECENT_S:
            self._base = total
        return total - self._base

    def ignore_up_to(self, total: int) -> None:
        self._base = self._total = total


class PodTraffic:
    """What traffic has shown of one pod since it started. A restart may change its flags."""

    def __init__(self, status: PodStatus) -> None:
        self.restarts = status.restarts
        self._reports_cached = False
        self._unreported_hits = 0
        self._recently_unreported = RecentRise()
        self._streams_without_usage = 0
        self._recently_without_usage = RecentRise()
        self._replays = RecentRise()
        # The first replay is of history, as are those of the process before this one.
        self._history_replays = status.replays + 1 if status.restarts else 1
        self._losses = RecentRise()
        self._losses.ignore_up_to(status.lost_batches + status.bad_frames)
        self._metrics: PodMetrics | None = None
        self._checked_s = 0.0
        self._hit_tokens = self._query_tokens = 0.0

    def count(self, record: DecisionRecord) -> None:
        if record.engine_prompt_tokens:
            return  # A batch of chats or a beam search gives no count on any pod.
        if record.cached_tokens is not None:
            self._reports_cached = True
        elif record.output_tokens is not None and record.predicted_cached_tokens:
            # An older engine leaves out a count of zero, so only an expected hit tells.
            self._unreported_hits += 1
        if record.streamed and record.completed and record.output_tokens is None:
            self._streams_without_usage += 1

    def add_to(
        self, facts: PodFacts, status: PodStatus, metrics: PodMetrics | None, now_s: float
    ) -> None:
        if metrics and self._metrics:
            self._count_hits(self._metrics, metrics, now_s)
        self._metrics, self._checked_s = metrics, now_s
        losses = status.lost_batches + status.bad_frames
        if not status.gaps and not status.bad_frames:
            self._losses.ignore_up_to(
                losses
            )  # Batches from before we joined are no fault of the pod.
        facts.lost_batches = self._losses.update(losses, now_s)
        if self._is_heard_by_replay_alone(status, now_s):
            facts.events = "silent"
        unreported = self._recently_unreported.update(self._unreported_hits, now_s)
        if self._reports_cached or unreported >= _UNREPORTED_HITS:
            facts.reports_cached_tokens = self._reports_cached
        if self._recently_without_usage.update(self._streams_without_usage, now_s):
            facts.stream_usage = "if_asked"
        if self._query_tokens >= 1:
            facts.hit_rate = round(min(1.0, self._hit_tokens / self._query_tokens), 4)

    def _is_heard_by_replay_alone(self, status: PodStatus, now_s: float) -> bool:
        """The sign of a pod that dials another address than ours."""
        replays = max(0, status.replays - self._history_replays)
        if status.events_connected or status.events_fault or status.refused_event_ports:
            self._replays.ignore_up_to(replays)
        return self._replays.update(replays, now_s) > 0

    def _count_hits(self, old: PodMetrics, new: PodMetrics, now_s: float) -> None:
        def rise(field: str) -> int:
            before, after = getattr(old, field), getattr(new, field)
            return 0 if before is None or after is None else max(0, after - before)

        queries, hits = rise("cache_query_tokens_total"), rise("cache_hit_tokens_total")
        kept = math.exp((self._checked_s - now_s) / DECAY_S)
        self._query_tokens = kept * self._query_tokens + queries
        self._hit_tokens = kept * self._hit_tokens + hits


class Fallbacks:
    """The recent share of requests that a fault left without token ids."""

    def __init__(self) -> None:
        self._requests = 0.0
        self._good_in_a_row = 0
        self._causes: defaultdict[str, float] = defaultdict(float)
        self._checked_s: float | None = None

    def count(self, record: DecisionRecord) -> None:
        self._requests += 1
        if record.token_fallback in FALLBACK_FIXES:
            self._causes[record.token_fallback] += 1
            self._good_in_a_row = 0
        elif record.token_source in ("local", "pod"):
            self._good_in_a_row += 1
            if self._good_in_a_row == _REPAIRED_AFTER:
                self._causes.clear()

    def commonest_cause(self, now_s: float) -> str | None:
        """The commonest cause of those fallbacks, or None unless they are many."""
        total = sum(self._causes.values())
        are_many = total >= max(_MIN_FALLBACKS, _FALLBACK_SHARE * self._requests)
        kept = 1.0 if self._checked_s is None else math.exp((self._checked_s - now_s) / DECAY_S)
        self._checked_s = now_s
        self._requests *= kept
        for cause in self._causes:
            self._causes[cause] *= kept
        return max(self._causes, key=self._causes.__getitem__) if are_many else None
