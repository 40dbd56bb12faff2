"""How often pods are polled. Our own counts are fresher than a scrape, so large pools wait more."""

import random
import time

SCRAPE_S = 0.5
MAX_SCRAPE_S = 3.0  # Within a pod's keep-alive, and the 5 s for which the router trusts a scrape.
MODELS_S = 15.0
ADAPTERS_S = 2.0
MAX_BACKOFF_S = 4.0
_BUSY_SCRAPES_PER_S = 100
_IDLE_SCRAPES_PER_S = 30
_PODS_READ_TOGETHER = 8  # A pool this small is scraped all at once. More would stall requests.


class Intervals:
    """The waits between reads of a pod, for a pool of `pods` pods."""

    def __init__(self) -> None:
        self.pods = 0

    @property
    def busy_s(self) -> float:
        return min(max(SCRAPE_S, self.pods / _BUSY_SCRAPES_PER_S), MAX_SCRAPE_S)

    @property
    def idle_s(self) -> float:
        return min(max(SCRAPE_S, self.pods / _IDLE_SCRAPES_PER_S), MAX_SCRAPE_S)

    @property
    def shortest_s(self) -> float:
        """The least time between two reads of one route, whatever asks for them."""
        return SCRAPE_S / 5

    @property
    def port_check_s(self) -> float:
        """The wait until a pod whose event port may be shut is looked at again."""
        return min(MODELS_S, MAX_BACKOFF_S)

    def models_s(self, *, takes_adapters: bool) -> float:
        return max(ADAPTERS_S, self.idle_s) if takes_adapters else MODELS_S

    def backed_off_s(self, last_s: float | None) -> float:
        return SCRAPE_S if last_s is None else min(2 * last_s, MAX_BACKOFF_S)

    def due(self, wait_s: float) -> float:
        """When a wait ends: jittered, but onto shared ticks, as waking costs as much as a read."""
        is_small = self.pods <= _PODS_READ_TOGETHER
        tick_s = min(wait_s, self.idle_s) if is_small else min(wait_s, self.idle_s / 2) / 3
        due = time.monotonic() + wait_s * random.uniform(0.8, 1.2)
        return round(due / tick_s) * tick_s
