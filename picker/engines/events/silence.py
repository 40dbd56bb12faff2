"""A detector for a pod whose metrics show blocks being stored while no event says so. No I/O."""

from picker.core import PodMetrics

GRACE_S = 5.0
IDLE_S = 300.0  # After this long with no new block, nothing shows that a silence still lasts.
_METRICS_LAG_S = 1.0  # An event can come before the page that counts its tokens.
# Each prompt can end in a part of a block, which is never announced.
_MIN_UNHEARD_BLOCKS = 16


class SilenceDetector:
    """The comparison of one rank's computed tokens with the event batches that it has sent."""

    def __init__(self) -> None:
        self.lasting = False
        self._batches = self._missed = 0
        self._computed_s = 0.0
        self._heard_up_to: tuple[int, int] | None = None
        self._since_s: float | None = None
        self._heard_s: float | None = None  # Set until the metrics have caught up with the events.

    def begins(self, metrics: PodMetrics, batches: int, now_s: float) -> bool:
        """Takes each scrape. True when events first fall due, which is the time for a replay."""
        queried, hit = metrics.cache_query_tokens_total, metrics.cache_hit_tokens_total
        if queried is None or hit is None or not metrics.block_size:
            return False
        missed = queried - hit
        requests = (metrics.prefill_requests_total or 0) + (metrics.running or 0)
        old_missed, old_requests = self._heard_up_to or (None, 0)
        if batches != self._batches:
            self._batches, self._heard_s = batches, now_s
        was_reset = missed < self._missed
        if missed != self._missed:
            self._missed, self._computed_s = missed, now_s
        is_idle = now_s - self._computed_s > IDLE_S
        if old_missed is None or was_reset or is_idle or self._heard_s is not None:
            if self._heard_s is not None and now_s - self._heard_s >= _METRICS_LAG_S:
                self._heard_s = None
            self._heard_up_to = missed, requests
            self._since_s, self.lasting = None, False
            return False
        blocks = (missed - old_missed) // metrics.block_size - (requests - old_requests)
        if blocks < _MIN_UNHEARD_BLOCKS:
            return False
        if self._since_s is None:
            self._since_s = now_s
            return True
        self.lasting = now_s - self._since_s >= GRACE_S
        return False
