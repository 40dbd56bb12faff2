"""The data-parallel engines behind one port, each a pod of its own to the router. No I/O.

vLLM numbers engines across the whole deployment, in metrics, events and event ports. Its rank
header counts from the first engine behind the port, and so do our names.
"""

from collections.abc import Callable, Collection

from picker.core import (
    AdaptersLoaded,
    MetricsScraped,
    ModelsListed,
    Observation,
    PodAdded,
    PodPlaced,
    PodRemoved,
    Role,
    ServedModel,
    rank_name,
)
from picker.engines.vllm import Adapters, MetricsPage


def engines_behind(shown: Collection[int], port_rank: int | None) -> tuple[int, ...]:
    """`port_rank` is set for one of a pod's several ports, which serves its own rank alone."""
    engines = tuple(sorted(shown))
    if len(engines) < 2:
        return engines
    if port_rank is not None:
        return (port_rank,) if port_rank in engines else engines[port_rank : port_rank + 1]
    # With one missing from the middle, a place in the list is no longer a rank.
    return engines if engines[-1] - engines[0] < len(engines) else ()


class Ranks:
    def __init__(self, address: str, observe: Callable[[Observation], None]) -> None:
        self.engines: tuple[int, ...] = ()  # Empty while the pod has not said.
        self.names: tuple[str, ...] = (address,)
        self.models: tuple[ServedModel, ...] | None = None
        self._address = address
        self._observe = observe
        self._role: Role = "both"
        self._page: MetricsPage | None = None
        self._adapters: Adapters | None = None

    def name_of(self, engine: int) -> str | None:
        if len(self.engines) < 2:
            return self._address
        rank = engine - self.engines[0]
        return self.names[rank] if 0 <= rank < len(self.names) else None

    def set_role(self, role: Role) -> None:
        if role != self._role:
            self._role = role
            self._tell_places()

    def set_engines(self, engines: tuple[int, ...]) -> None:
        known, self.engines = self.names, engines
        self.names = tuple(rank_name(self._address, rank) for rank in range(len(engines) or 1))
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
        engines: tuple[int | None, ...] = self.engines
        if len(engines) < 2 and not page.engines.intersection(self.engines):
            engines = (None,)
        scrapes = [
            MetricsScraped(name, page.of(engine))
            for name, engine in zip(self.names, engines, strict=True)
        ]
        for scrape in scrapes:
            self._observe(scrape)
        if page.adapters != self._adapters:
            self._adapters = page.adapters
            self._tell_adapters(self.names, even_none=True)
        return scrapes

    def _tell_places(self) -> None:
        for rank, name in enumerate(self.names):
            self._observe(PodPlaced(name, self._role, rank if len(self.names) > 1 else None))

    def _tell_models(self, names: tuple[str, ...]) -> None:
        if self.models is not None:
            for name in names:
                self._observe(ModelsListed(name, self.models))

    def _tell_adapters(self, names: tuple[str, ...], *, even_none: bool = False) -> None:
        """vLLM has one such series for all of its engines."""
        if self._adapters is not None or even_none:
            in_use, slots = self._adapters or (frozenset(), None)
            for name in names:
                self._observe(AdaptersLoaded(name, in_use, slots))
