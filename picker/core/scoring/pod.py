"""One pod as the router sees it, and groups of pods to choose among."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from picker.core.facts import PodMetrics, Role
from picker.core.health import Health
from picker.core.index import PodCache, PrefixIndex
from picker.core.scoring.adapters import AdapterSlots
from picker.core.scoring.load import LoadTable, PodLoad

_MAX_GROUPS = 1024


class Pod:
    """All that is known of one member of the pool."""

    def __init__(self, name: str, index: PrefixIndex, table: LoadTable) -> None:
        self.name, self.cache = name, PodCache(index)
        self.load = PodLoad(table, self.cache.slot)
        self.health = Health()
        self.adapter_slots = AdapterSlots()
        self.role: Role = "both"
        self.rank: int | None = None
        self.models: tuple[str, ...] = ()
        self.adapters: frozenset[str] = frozenset()
        self.reports_hits: set[str] = set()  # The routes on which it has given a cached count.
        self.own_in_flight = 0  # Without the requests that other replicas sent.

    @property
    def in_flight(self) -> int:
        return self.load.in_flight

    @property
    def metrics(self) -> PodMetrics | None:
        return self.load.metrics

    @property
    def has_left(self) -> bool:
        """A pod that joins again under the same name is a new `Pod`."""
        return self.cache.is_abandoned

    @property
    def is_asleep(self) -> bool:
        return bool(self.metrics and self.metrics.asleep)

    @property
    def s_per_token(self) -> float:
        return self.load.s_per_token

    @property
    def routed_cache(self) -> PodCache:
        """The cache that look-ups see."""
        return self.cache.history or self.cache

    @property
    def distrusts_events(self) -> bool:
        """Whether it is routed by history, because its KV events kept being contradicted."""
        return self.cache.history is not None

    @property
    def trust(self) -> float:
        return min(self.cache.trust, self.routed_cache.trust)

    @property
    def indexed_blocks(self) -> int:
        return self.routed_cache.blocks.total


class PodGroup:
    """Some pods to choose among, with their slots and capacities as arrays.

    It holds no reference to itself, or a pod that left would wait for a full garbage collection.
    """

    def __init__(self, pods: list[Pod], whole: "PodGroup | None" = None) -> None:
        self._whole = whole
        self.pods = pods
        self.slots = np.array([pod.cache.slot for pod in pods], np.intp)
        capacities = [pod.cache.capacity_tokens for pod in pods]
        self.capacities, self.capacity_tokens = np.array(capacities, float), sum(capacities)

    def part(self, pods: list[Pod]) -> "PodGroup":
        return PodGroup(pods, self)

    @property
    def whole(self) -> "PodGroup":
        """What each pod's turnover is measured against."""
        return self._whole or self

    @property
    def decoders(self) -> "PodGroup":
        """The pods that decode. If there are none, prefill pods do: it beats no answer."""
        return self._without_prefillers or self

    @cached_property
    def _without_prefillers(self) -> "PodGroup | None":
        pods = [pod for pod in self.pods if pod.role != "prefill"]
        return PodGroup(pods) if 0 < len(pods) < len(self.pods) else None

    @cached_property
    def prefillers(self) -> "PodGroup":
        return PodGroup([pod for pod in self.pods if pod.role == "prefill"])


class PodGroups:
    """The groups that requests have asked for, kept for as long as the pool stays the same."""

    def __init__(self, pool: Mapping[str, Pod]) -> None:
        self._pool = pool
        self._known: dict[frozenset[str] | None, PodGroup] = {}

    def of(self, allowed: Collection[str] | None) -> PodGroup:
        """The group of these pods, or of all. Quick for a frozenset that was given before."""
        names = None if allowed is None else frozenset(allowed)
        group = self._known.get(names)
        if group is None:
            if len(self._known) >= _MAX_GROUPS:
                self._known.clear()
            pods = [pod for name, pod in self._pool.items() if names is None or name in names]
            group = self._known[names] = PodGroup(pods)
        return group

    def forget(self) -> None:
        self._known.clear()
