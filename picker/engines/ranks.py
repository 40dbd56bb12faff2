"""The data-parallel ranks behind one port, each a pod of its own to the router. No I/O.

There are two numberings. A `dp_rank` counts across the whole deployment, and is the one in metrics,
events and event ports. A plain `rank` counts from the first behind the port, and is the one in the
rank header and in our names, such as `10.0.0.4:8000#1`.
"""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from picker.core import (
    AdaptersLoaded,
    Fact,
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodMetrics,
    PodPlaced,
    PodRemoved,
    Role,
    ServedModel,
    rank_name,
)
from picker.engines.engine import Adapters, MetricsPage


def ranks_behind(shown: Collection[int], port_rank: int | None) -> tuple[int, ...]:
    """Those of the ranks shown that a port serves: one alone, if it has a `port_rank`."""
    dp_ranks = tuple(sorted(shown))
    if len(dp_ranks) < 2:
        return dp_ranks
    if port_rank is not None:
        return (port_rank,) if port_rank in dp_ranks else dp_ranks[port_rank : port_rank + 1]
    # With one missing from the middle, a place in the list is no longer a rank.
    return dp_ranks if dp_ranks[-1] - dp_ranks[0] < len(dp_ranks) else ()


class Ranks:
    """One port's ranks. It tells the router of each, and of its role, models and metrics."""

    def __init__(self, address: str, observe: Callable[[Fact], None]) -> None:
        self.dp_ranks: tuple[int, ...] = ()  # Empty while the pod has not said.
        self.names: tuple[str, ...] = (address,)
        self.models: tuple[ServedModel, ...] | None = None
        self.prefix_caching: bool | None = None  # For an engine whose metrics do not say.
        self._address = address
        self._observe = observe
        self._role: Role = "both"
        self._page: MetricsPage | None = None
        self._adapters: Adapters | None = None

    def name_of(self, dp_rank: int) -> str | None:
        if len(self.dp_ranks) < 2:
            return self._address
        rank = dp_rank - self.dp_ranks[0]
        return self.names[rank] if 0 <= rank < len(self.names) else None

    def set_role(self, role: Role) -> None:
        if role != self._role:
            self._role = role
            self._tell_places()

    def set_dp_ranks(self, dp_ranks: tuple[int, ...]) -> None:
        known, self.dp_ranks = self.names, dp_ranks
        self.names = tuple(rank_name(self._address, rank) for rank in range(len(dp_ranks) or 1))
        for name in known[len(self.names) :]:
            self._observe(PodRemoved(name))
        added = self.names[len(known) :]
        for name in added:
            self._observe(PodAdded(name))
        if self.names != known:
            self._tell_places()
            self._tell_models(added)
            self._tell_adapters(added)
            if self._page is not None:
                self.set_page(self._page)

    def set_models(self, models: tuple[ServedModel, ...]) -> None:
        if models != self.models:
            self.models = models
            self._tell_models(self.names)

    def set_page(self, page: MetricsPage) -> list[MetricsScraped]:
        self._page = page
        dp_ranks: tuple[int | None, ...] = self.dp_ranks
        if len(dp_ranks) < 2 and not page.dp_ranks.intersection(self.dp_ranks):
            dp_ranks = (None,)
        scrapes = [
            MetricsScraped(name, self._completed(page.of(dp_rank)))
            for name, dp_rank in zip(self.names, dp_ranks, strict=True)
        ]
        for scrape in scrapes:
            self._observe(scrape)
        if page.adapters != self._adapters:
            self._adapters = page.adapters
            self._tell_adapters(self.names, even_none=True)
        return scrapes

    def _completed(self, metrics: PodMetrics) -> PodMetrics:
        known = self.prefix_caching
        return metrics if known is None else replace(metrics, prefix_caching=known)

    def _tell_places(self) -> None:
        for rank, name in enumerate(self.names):
            self._observe(PodPlaced(name, self._role, rank if len(self.names) > 1 else None))

    def _tell_models(self, names: tuple[str, ...]) -> None:
        if self.models is not None:
            for name in names:
                self._observe(ModelsListed(name, self.models))

    def _tell_adapters(self, names: tuple[str, ...], *, even_none: bool = False) -> None:
        """A page has one list of adapters for all of its ranks."""
        if self._adapters is not None or even_none:
            in_use, slots = self._adapters or (frozenset(), None)
            for name in names:
                self._observe(AdaptersLoaded(name, in_use, slots))
