"""Everything about a simulated run except its traffic."""

from dataclasses import dataclass
from random import Random

from picker._errors import InputError
from picker.analysis.calculators.profiles import DEFAULT_PROFILE, PROFILES, Profile
from picker.analysis.sim.balancer import Balancer, LiveRouter
from picker.analysis.sim.other_routers.rules import PEERS, PrefixHash
from picker.core._policies import POLICIES
from picker.core._router import DEFAULT_OVERLOAD_THRESHOLD
from picker.core._split import Split

POLICY_NAMES = (*POLICIES, *PEERS)
POLICIES_READING = {
    "overload-threshold": tuple(POLICIES),
    "max-prefix-tokens": ("cost", "prefix-hash"),
}


@dataclass(frozen=True, slots=True)
class Setup:
    policy: str = "cost"
    profile: Profile = PROFILES[DEFAULT_PROFILE]
    seed: int = 0
    overload_threshold: int = DEFAULT_OVERLOAD_THRESHOLD
    max_prefix_tokens: int | None = None
    hashed_tokens: int | None = None  # for `prefix-hash`, in place of the server's fixed length
    prefill_pods: int = 0  # the first so many pods only prefill
    split: Split = "auto"
    event_lag_s: float | None = 0.005  # None for pods that send no events
    metrics_lag_s: float = 0.05

    def __post_init__(self) -> None:
        if self.policy not in POLICY_NAMES:
            choices = ", ".join(POLICY_NAMES)
            raise InputError(f"unknown policy {self.policy!r}; choose from {choices}")
        if self.prefill_pods and self.policy not in POLICIES:
            raise InputError(f"{self.policy} knows no prefill pods; use {', '.join(POLICIES)}")

    def balancer(self, block_size: int) -> Balancer:
        rng = Random(f"picks {self.seed}")
        if self.policy in PEERS:
            return PEERS[self.policy](rng, block_size, self.profile.cache_tokens)
        if self.policy == "prefix-hash" and self.hashed_tokens is not None:
            return PrefixHash(rng, block_size, self.hashed_tokens, self.overload_threshold)
        return LiveRouter(
            POLICIES[self.policy],
            rng,
            block_size=block_size,
            overload_threshold=self.overload_threshold,
            max_prefix_tokens=self.max_prefix_tokens,
            prefill_pods=self.prefill_pods,
            split=self.split,
        )
