"""Everything about a simulated run except its traffic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TypeAlias

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile
from picker.analysis.sim.balancer import Balancer, LiveRouter
from picker.analysis.sim.other_routers import OTHER_ROUTERS, PrefixHash, ThunderAgent
from picker.analysis.sim.results import Target
from picker.core import POLICIES, Limits, Split, Targets
from picker.errors import InputError

# Told the name of each step of an experiment as it starts, and how many steps there are.
OnStep: TypeAlias = Callable[[str, int], None]

POLICY_NAMES = (*POLICIES, *OTHER_ROUTERS)
_POLICIES_READING = {
    "overload-threshold": tuple(POLICIES),
    "max-prefix-tokens": ("cost", "prefix-hash"),
    "admission-wait": ("cost", "thunderagent", "thunderagent-tuned"),
}


@dataclass(frozen=True, slots=True)
class Setup:
    policy: str = "cost"
    profile: Profile = PROFILES[DEFAULT_PROFILE]
    seed: int = 0
    overload_threshold: int | None = None
    max_prefix_tokens: int | None = None
    hashed_tokens: int | None = None  # for `prefix-hash`, in place of the server's fixed length
    admission_wait_s: float | None = None  # the longest hold for room; None is each rule's default
    targets: Targets | None = None  # what `cost` paces for
    paces: bool = True  # whether `on` gives it a scenario's targets
    prefill_pods: int = 0  # the first so many pods only prefill
    split: Split = "auto"
    event_lag_s: float | None = 0.005  # None for pods that send no events
    metrics_lag_s: float = 0.05
    on_progress: Callable[[int], None] | None = None  # told how many more requests were sent

    def __post_init__(self) -> None:
        if self.policy not in POLICY_NAMES:
            choices = ", ".join(POLICY_NAMES)
            raise InputError(f"unknown policy {self.policy!r}; choose from {choices}")
        if self.prefill_pods and self.policy not in POLICIES:
            raise InputError(f"{self.policy} knows no prefill pods; use {', '.join(POLICIES)}")

    def on(self, profile: Profile, target: Target) -> "Setup":
        """The same policy on these pods, told the run's target as `picker serve` would be."""
        targets = Targets(target.ttft_s, target.tpot_s) if self.paces else None
        return replace(self, profile=profile, targets=targets)

    def balancer(self, block_size: int) -> Balancer:
        rng = Random(f"picks {self.seed}")
        if rule := OTHER_ROUTERS.get(self.policy):
            if issubclass(rule, ThunderAgent):
                return rule(rng, block_size, self.profile.cache_tokens, self.admission_wait_s)
            return rule(rng, block_size, self.profile.cache_tokens)
        if self.policy == "prefix-hash" and self.hashed_tokens and self.overload_threshold:
            return PrefixHash(rng, block_size, self.hashed_tokens, self.overload_threshold)
        limits = Limits(cache_wait_s=self.admission_wait_s or 0.0, targets=self.targets)
        return LiveRouter(
            POLICIES[self.policy],
            rng,
            block_size=block_size,
            overload_threshold=self.overload_threshold,
            max_prefix_tokens=self.max_prefix_tokens,
            prefill_pods=self.prefill_pods,
            split=self.split,
            limits=limits if self.policy == "cost" else None,
        )


def ignored_setting_notes(setting: str, policies: Sequence[str]) -> list[str]:
    """A note on the policies that ignore a setting. Raises `InputError` if all of them do."""
    readers = _POLICIES_READING.get(setting, POLICY_NAMES)
    ignoring = [policy for policy in policies if policy not in readers]
    if not ignoring:
        return []
    note = f"{setting} has no effect on {', '.join(ignoring)}"
    if len(ignoring) == len(policies):
        raise InputError(f"{note}: give --policy one of {', '.join(readers)}")
    return [note]
