"""How busy one pod is: our own exact counts, plus what its metrics show that we did not send."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from picker.core.facts import PodMetrics
from picker.core.scoring.averages import MIN_SPELL_TOKENS, MovingAverages

_METRICS_FRESH_S = 5.0
# A pod that is never idle still has to report its speed now and then.
_MAX_SPELL_TOKENS = 32_768
_MAX_GUESSED_TOKENS = 512
# Metrics time each request of a batch in full, so they teach speed only when first tokens do not.
_SPELLS_PREFERRED_S = 30.0
# What a pod is allowed until its own prefills have been timed. vLLM on a busy CPU has needed 0.03.
_SLOWEST_S_PER_TOKEN = 0.1
_LONGEST_PREFILL_S = 120.0


@dataclass(slots=True, eq=False)
class Work:
    """One request's share of a pod's load."""

    prompt_tokens: int
    weighted_tokens: float
    # False when nothing will tell us that its prefill ended, so the clock has to.
    end_is_seen: bool
    start_s: float = 0.0
    sent_tokens: float = 0.0  # The pod's count once this was sent to it.
    more_sequences: int = 0  # The engine counts each as a request of its own.

    def add_sequences(self, count: int, other_tokens: int, skips_cache: bool) -> None:
        """Samples share their prompt's blocks, unless each has to compute them."""
        self.more_sequences = count
        if skips_cache and not other_tokens:
            other_tokens = count * self.prompt_tokens
        self.prompt_tokens += other_tokens
        self.weighted_tokens += other_tokens


class LoadRow(NamedTuple):
    """The part of a pod's load that does not change with time: numbers, or arrays for a pool."""

    in_flight: int
    context_tokens: int
    queued_tokens: float
    is_prefilling: float  # 1 or 0.
    since_s: float
    unseen_tokens: float  # Of the prefill in hand, if only the clock can end it. Else infinite.
    stalled_tokens: float
    mean_start_s: float
    others: int  # Requests that its metrics show and that we did not send.
    others_waiting: int
    others_until_s: float
    last_turn: int


class PodLoad:
    """One pod's requests, and its queue of prefills."""

    def __init__(self, table: "LoadTable", slot: int) -> None:
        self._averages, self._stale, self._slot = table.averages, table.stale, slot
        self._averages.reset(slot)
        self.in_flight = 0
        self._sequences = 0  # Of those requests, as the engine counts them.
        self.last_turn = 0  # The number of the pick that last chose it.
        self.metrics: PodMetrics | None = None
        self._context_tokens = 0
        # Each request in flight is stalled by the prefill of all that were sent after it. Sums over
        # them give the total without a loop.
        self._sent_tokens = self._sum_sent_tokens = self._sum_start_s = 0.0
        # Requests that were picked for it and are held back. They weigh on later picks.
        self._held = self._held_context_tokens = 0
        self._held_tokens = 0.0
        # Requests that await prefill, in order. The pod has worked on them since `_since_s`.
        self._queue: dict[Work, None] = {}
        self._queued_tokens = 0.0
        self._since_s = 0.0
        # A spell is a period with a prefill outstanding. None once a guess has spoilt it.
        self._spell_start_s: float | None = None
        self._spell_tokens = 0.0
        self._spell_requests = 0
        self._last_spell_s: float | None = None
        self._timed_s_per_token: float | None = None  # Its own latest, with no other pod's in it.
        self._presumed: Work | None = None  # The longest prefill that only the clock has ended.
        self._prefill_totals: tuple[float, int, int] | None = None
        self._scraped_s: float | None = None
        self._scraped_context_tokens = 0
        self._peak = self._previous_peak = 0
        self._others = self._others_waiting = 0
        self._others_until_s = 0.0
        self._changed()

    @property
    def s_per_token(self) -> float:
        return float(self._averages.s_per_token(self._slot))

    def metrics_age_s(self, now_s: float) -> float | None:
        return None if self._scraped_s is None else now_s - self._scraped_s

    def requests(self, now_s: float) -> int:
        """The requests in flight or held for it, with those that we did not send."""
        return self._sequences + self._held + (self._others if now_s <= self._others_until_s else 0)

    def next_prefill_s(self) -> float:
        """How long the prefill in hand should take."""
        head = next(iter(self._queue), None)
        return head.weighted_tokens * self.s_per_token if head else 0.0

    def longest_prefill_s(self) -> float:
        """How long the prefill in hand could keep a working pod silent."""
        tokens = self._presumed.weighted_tokens if self._presumed else 0.0
        if self._timed_s_per_token is None:  # Nor do we know how many prompts it takes in a step.
            return min(_SLOWEST_S_PER_TOKEN * (tokens + self._queued_tokens), _LONGEST_PREFILL_S)
        tokens += next(iter(self._queue)).weighted_tokens if self._queue else 0.0
        return min(2 * self._timed_s_per_token * tokens, _LONGEST_PREFILL_S)

    def overdue_s(self, now_s: float) -> float:
        """How much longer than it should the prefill in hand has taken."""
        head = next(iter(self._queue), None)
        return now_s - head.start_s - self.next_prefill_s() if head else 0.0

    def kv_usage(self, capacity_tokens: int, now_s: float) -> float:
        """The scraped usage, plus the prompts that have come and gone since. Zero if unknown."""
        if self.metrics is None or self.metrics.kv_usage is None or now_s > self._others_until_s:
            return 0.0
        added_tokens = self._context_tokens - self._scraped_context_tokens
        return self.metrics.kv_usage + added_tokens / capacity_tokens

    def read(self, now_s: float) -> tuple[LoadRow, float]:
        """Its row and its seconds per token, once unseen prefills that are due have ended."""
        s_per_token = self._averages.s_per_token(self._slot)
        if self._queue:
            self._end_unseen_prefills(s_per_token, now_s)
        return self._row or self.row(), s_per_token

    def row(self) -> LoadRow:
        head, requests = next(iter(self._queue), None), self.in_flight
        self._row: LoadRow | None = LoadRow(
            self._sequences + self._held,
            self._context_tokens + self._held_context_tokens,
            self._queued_tokens + self._held_tokens,
            0.0 if head is None else 1.0,
            self._since_s,
            math.inf if head is None or head.end_is_seen else head.weighted_tokens,
            max(0.0, self._sent_tokens - self._sum_sent_tokens / requests) if requests > 1 else 0.0,
            self._sum_start_s / requests if requests else 0.0,
            self._others,
            self._others_waiting,
            self._others_until_s,
            self.last_turn,
        )
        return self._row

    def hold(self, work: Work, turn: int) -> None:
        self.last_turn = turn
        self._count_held(work, 1)

    def unhold(self, work: Work) -> None:
        self._count_held(work, -1)

    def _count_held(self, work: Work, sign: int) -> None:
        self._changed()
        self._held += sign
        self._held_context_tokens += sign * work.prompt_tokens
        self._held_tokens = self._held_tokens + sign * work.weighted_tokens if self._held else 0.0

    def start(self, work: Work, turn: int, now_s: float, *, prefills: bool) -> None:
        self.last_turn = turn
        self._changed()
        if prefills and not self._queue:
            self._since_s = self._spell_start_s = now_s
            self._spell_tokens, self._spell_requests = 0.0, 0
        if not self.in_flight:
            self._sent_tokens = self._sum_sent_tokens = self._sum_start_s = 0.0
            self._averages.busy[self._slot] = True
        self._sent_tokens += work.weighted_tokens
        work.start_s, work.sent_tokens = now_s, self._sent_tokens
        self._sum_start_s += now_s
        self._sum_sent_tokens += self._sent_tokens
        if prefills:
            self._queue[work] = None
            self._queued_tokens += work.weighted_tokens
        self._context_tokens += work.prompt_tokens
        self.in_flight += 1
        self._sequences += 1 + work.more_sequences
        self._peak = max(self._peak, self._sequences)

    def prefilled(self, work: Work, now_s: float) -> None:
        if work not in self._queue:
            return
        self._dequeue(work)
        self._since_s, self._presumed = now_s, None
        if work.more_sequences:  # Only its first sequence is known to be done.
            self._spell_start_s = None
        self._spell_tokens += work.weighted_tokens
        self._spell_requests += 1
        if not self._queue or self._spell_tokens >= _MAX_SPELL_TOKENS:
            self._end_spell()

    def finish(self, work: Work) -> None:
        self._changed()
        if work in self._queue:
            self._dequeue(work)
            self._spell_start_s = None
        if work is self._presumed:
            self._presumed = None
        self._context_tokens -= work.prompt_tokens
        self._sum_start_s -= work.start_s
        self._sum_sent_tokens -= work.sent_tokens
        self.in_flight -= 1
        self._sequences -= 1 + work.more_sequences
        if not self.in_flight:
            self._averages.busy[self._slot] = False

    def scraped(self, metrics: PodMetrics, now_s: float) -> None:
        self._changed()
        self.metrics, self._scraped_s = metrics, now_s
        self._scraped_context_tokens = self._context_tokens
        self._others_until_s = now_s + _METRICS_FRESH_S
        # Gauges lag, so a request of ours that just ended can still be in them.
        ours = max(self._peak, self._previous_peak)
        self._previous_peak, self._peak = self._peak, self._sequences
        waiting = metrics.waiting or 0
        self._others = max(0, (metrics.running or 0) + waiting - ours)
        self._others_waiting = min(self._others, waiting)
        if metrics.prefill_s_total is not None and metrics.prefill_tokens_total is not None:
            totals = (metrics.prefill_s_total, metrics.prefill_tokens_total)
            self._learn_from_totals(*totals, metrics.prefill_requests_total or 0, now_s)

    def retire(self) -> None:
        """Gives up its slot. Its requests may outlast it, and must not touch the next pod's."""
        self._averages, self._stale, self._slot = MovingAverages(self._averages.fleet), {}, 0
        self._averages.reset(0)

    def _changed(self) -> None:
        self._row = None
        self._stale[self._slot] = self

    def _learn_from_totals(self, seconds: float, tokens: int, requests: int, now_s: float) -> None:
        old_seconds, old_tokens, old_requests = self._prefill_totals or (seconds, tokens, requests)
        if self._prefill_totals and 0 <= tokens - old_tokens < MIN_SPELL_TOKENS:
            return
        self._prefill_totals = (seconds, tokens, requests)
        if self._last_spell_s is None or now_s - self._last_spell_s > _SPELLS_PREFERRED_S:
            change = seconds - old_seconds, tokens - old_tokens, requests - old_requests
            self._learn_speed(*change)

    def _learn_speed(self, seconds: float, tokens: float, requests: int) -> None:
        self._averages.learn_speed(self._slot, seconds, tokens, requests)
        if tokens >= MIN_SPELL_TOKENS and 0 < seconds < math.inf:
            self._timed_s_per_token = seconds / tokens

    def _end_unseen_prefills(self, s_per_token: float, now_s: float) -> None:
        while self._queue:
            head = next(iter(self._queue))
            end_s = self._since_s + s_per_token * head.weighted_tokens
            if head.end_is_seen or end_s > now_s:
                return
            self._end_spell()
            self._dequeue(head)
            self._since_s = end_s
            if not self._presumed or head.weighted_tokens >= self._presumed.weighted_tokens:
                self._presumed = head
            # The next spell starts at a guess, which is close enough only for a short prefill.
            self._spell_start_s = end_s if head.weighted_tokens < _MAX_GUESSED_TOKENS else None

    def _end_spell(self) -> None:
        """At the latest end of a prefill, where the next spell begins."""
        start_s, end_s = self._spell_start_s, self._since_s
        if start_s is not None and self._spell_tokens >= MIN_SPELL_TOKENS:
            spell = end_s - start_s, self._spell_tokens, self._spell_requests
            self._learn_speed(*spell)
            self._last_spell_s = end_s
        self._spell_start_s, self._spell_tokens, self._spell_requests = end_s, 0.0, 0

    def _dequeue(self, work: Work) -> None:
        self._changed()
        del self._queue[work]
        # Restarting from zero keeps rounding errors from building up.
        self._queued_tokens = self._queued_tokens - work.weighted_tokens if self._queue else 0.0


class LoadTable:
    """Every pod's load in arrays, by slot, so that a large pool is scored with no loop.

    A pod's `LoadRow` is copied here at the first read after it has changed.
    """

    def __init__(self) -> None:
        self.averages = MovingAverages()
        self._table = np.zeros((len(LoadRow._fields), 0))
        self._loads: dict[int, PodLoad] = {}
        self.stale: dict[int, PodLoad] = {}

    def read(self, slots: np.ndarray, now_s: float) -> tuple[Any, Any]:
        """What `PodLoad.read` gives, with an array for these slots in place of each number."""
        rows, s_per_token = self._take(slots)
        due = (rows.since_s + s_per_token * rows.unseen_tokens <= now_s).nonzero()[0].tolist()
        for place in due:
            self._loads[slots.item(place)].read(now_s)  # This ends its prefills that are due.
        return self._take(slots) if due else (rows, s_per_token)

    def _take(self, slots: np.ndarray) -> tuple[Any, Any]:
        for slot, load in self.stale.items():
            if (missing := slot + 1 - self._table.shape[1]) > 0:
                self._table = np.pad(self._table, ((0, 0), (0, missing + slot)))
            self._table[:, slot], self._loads[slot] = load.row(), load
        self.stale.clear()
        return LoadRow(*self._table.take(slots, axis=1)), self.averages.s_per_token(slots)
