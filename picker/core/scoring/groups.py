"""Sets of pods to choose among, worked out once for as long as the pool stays the same."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from picker.core.scoring.pod import Pod

_MAX_GROUPS = 1024


class Group:
    def __init__(self, pods: list[Pod], whole: "Group | None" = None) -> None:
        self.whole = whole or self  # What each pod's turnover is measured against.
        self.pods = pods
        self.slots = np.array([pod.cache.slot for pod in pods], np.intp)
        self.capacity_tokens = sum(pod.cache.capacity_tokens for pod in pods)

    def part(self, pods: list[Pod]) -> "Group":
        return Group(pods, self)

    @cached_property
    def decoders(self) -> "Group":
        """A prefill pod can decode too, which is better than no answer."""
        pods = [pod for pod in self.pods if pod.role != "prefill"]
        return Group(pods) if 0 < len(pods) < len(self.pods) else self

    @cached_property
    def prefillers(self) -> "Group":
        return Group([pod for pod in self.pods if pod.role == "prefill"])


class Groups:
    def __init__(self, pool: Mapping[str, Pod]) -> None:
        self._pool = pool
        self._known: dict[frozenset[str] | None, Group] = {}

    def of(self, allowed: Collection[str] | None) -> Group:
        """Quick for a frozenset that was given before."""
        names = None if allowed is None else frozenset(allowed)
        group = self._known.get(names)
        if group is None:
            if len(self._known) >= _MAX_GROUPS:
                self._known.clear()
            pods = [pod for name, pod in self._pool.items() if names is None or name in names]
            group = self._known[names] = Group(pods)
        return group

    def forget(self) -> None:
        self._known.clear()
