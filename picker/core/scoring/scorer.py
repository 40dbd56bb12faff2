"""Prices one request on the pods of a group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from msgspec.structs import replace

from picker.core.index.lookup import Lookup
from picker.core.index.trust import credit
from picker.core.scoring.cost import PodInputs, RequestInputs, cost_terms
from picker.core.scoring.decision import Candidate
from picker.core.scoring.fading import Fading
from picker.core.scoring.groups import Group
from picker.core.scoring.load import Work
from picker.core.scoring.load_table import Board
from picker.core.scoring.pod import Pod

# Up to here, pricing each pod is quicker than pricing them all at once.
MAX_PRICED_ONE_BY_ONE = 16
_RIVALS = 3
# Estimates of the time that a token takes to load, as a share of computing it.
_CPU_FETCH_SHARE = 0.15
_STORAGE_FETCH_SHARE = 0.6
_NEXT_HIT_SHARE = 0.5

# Gives the inputs as they would be if the request were served another way. It must take arrays.
Variation: TypeAlias = Callable[[PodInputs], PodInputs]


@dataclass(slots=True)
class Pricing:
    request: RequestInputs
    found: Lookup | None
    adapter: str | None
    board: Board
    fading: Fading
    typical: Work
    now_s: float
    told_tokens: int | None = None  # A peer's prediction, in place of our own.

    def believed_tokens(self, pod: Pod) -> int:
        if self.told_tokens is not None:
            return self.told_tokens
        return self.found.reusable_tokens(pod.cache) if self.found else 0

    def shortlist(self, group: Group, vary: Variation | None = None) -> list[Candidate]:
        scale = self._intake_scale(group)
        pods = group.pods
        if len(pods) > MAX_PRICED_ONE_BY_ONE:
            pods = [pods[place] for place in self._screen(group, scale, vary)]
        return [self._candidate(pod, scale, vary) for pod in pods]

    def candidate(self, pod: Pod, group: Group, vary: Variation | None = None) -> Candidate:
        return self._candidate(pod, self._intake_scale(group), vary)

    def _intake_scale(self, group: Group) -> float:
        intake = float(self.fading.intake_tokens.take(group.whole.slots).sum())
        return group.whole.capacity_tokens / intake if intake >= 1 else 0.0

    def _candidate(self, pod: Pod, scale: float, vary: Variation | None) -> Candidate:
        slot, now_s = pod.cache.slot, self.now_s
        found = self.found if self.told_tokens is None else None
        believed, unusable = self.believed_tokens(pod), 0
        if found and pod.cache.window:
            # A pod keeps a window where it sees two prompts part, so the next one will hit there.
            gap = found.cached_tokens.item(slot) - believed
            unusable = int(gap * _NEXT_HIT_SHARE * credit(pod.trust))
        cached_tokens = int(believed * credit(pod.trust)) + unusable
        turnover = scale * self.fading.intake_tokens.item(slot) / pod.cache.capacity_tokens
        inputs = pod.load.inputs(cached_tokens, turnover, self.typical, now_s)
        tier = None
        if found and found.offloaded and (tier := found.slowest_tier(slot)):
            inputs = self._fetching(inputs, *(tokens.item(slot) for tokens in found.offloaded))
        if self.adapter:
            inputs = replace(inputs, adapter_s=pod.adapter_slots.cost_s(self.adapter))
        if vary:
            inputs = vary(inputs)
            tier = None if inputs.remote_prefill_s else tier
        terms = cost_terms(self.request, inputs)
        age_s = pod.load.metrics_age_s(now_s)
        of_cache = tier, pod.cache.is_hybrid, unusable
        return Candidate(pod.name, inputs, terms, terms.total_s, pod.last_turn, age_s, *of_cache)

    def _screen(self, group: Group, scale: float, vary: Variation | None) -> list[int]:
        """The places of the cheapest few pods, and of the one that holds the most."""
        found = self.found
        believed: Any = found.cached_tokens.take(group.slots) if found else 0
        inputs: Any
        inputs, turns = self.board.read(group, believed, scale, self.typical, self.now_s)
        held_tokens = inputs.cached_tokens
        if found and found.offloaded:
            inputs = self._fetching(inputs, *(each.take(group.slots) for each in found.offloaded))
            held_tokens = held_tokens + inputs.fetched_tokens
        if adapter := self.adapter:
            adapter_s = np.array([pod.adapter_slots.cost_s(adapter) for pod in group.pods])
            inputs = replace(inputs, adapter_s=adapter_s)
        costs: Any = cost_terms(self.request, vary(inputs) if vary else inputs).total_s
        cheapest = np.where(costs == costs.min(), turns, np.inf).argmin()
        rivals = costs.argpartition(_RIVALS)[:_RIVALS].tolist()
        return sorted({int(cheapest), int(held_tokens.argmax()), *rivals})

    def _fetching(self, inputs: PodInputs, cpu_tokens: Any, storage_tokens: Any) -> PodInputs:
        work = _CPU_FETCH_SHARE * cpu_tokens + _STORAGE_FETCH_SHARE * storage_tokens
        fetch_s = self.request.fleet_s_per_token * work
        return replace(inputs, fetched_tokens=cpu_tokens + storage_tokens, fetch_s=fetch_s)
