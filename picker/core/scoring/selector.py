"""Turns prices into a decision: the policy, the overload threshold, and the split."""

from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from picker.core.scoring.decision import Candidate, Decision, Reason, Request, Spill
from picker.core.scoring.groups import Group
from picker.core.scoring.pod import Pod
from picker.core.scoring.policies import Choice, Policy, cheapest, overflow_policy
from picker.core.scoring.scorer import Pricing, Variation
from picker.core.scoring.split import Split, after_prefill_on, best_prefiller, can_pair, is_worth_it


@dataclass(slots=True)
class Chooser:
    """Its settings can change between picks."""

    pool: dict[str, Pod]
    rng: Random
    policy: Policy
    overload_threshold: int
    split: Split

    def decide(
        self, request: Request, pricing: Pricing, decoders: Group, prefillers: Group | None
    ) -> Decision:
        local = self._among(decoders, request, pricing, None)
        if prefillers is None:
            return local
        prefiller = best_prefiller(pricing, prefillers)
        vary = after_prefill_on(prefiller, pricing)
        if self.policy is cheapest:
            remote = self._among(decoders, request, pricing, vary)
        else:
            remote = self._repriced(local, decoders, pricing, vary)
        decoder = self.pool[remote.chosen.pod]
        if not can_pair(self.pool[prefiller.pod], decoder):
            if not (paired := [pod for pod in prefillers.pods if can_pair(pod, decoder)]):
                return local
            prefiller = best_prefiller(pricing, prefillers.part(paired))
            remote = self._repriced(remote, decoders, pricing, after_prefill_on(prefiller, pricing))
        if is_worth_it(self.split, local.chosen, remote.chosen):
            return replace(remote, prefill=prefiller)
        return local

    def _repriced(
        self, made: Decision, group: Group, pricing: Pricing, vary: Variation
    ) -> Decision:
        chosen = pricing.candidate(self.pool[made.chosen.pod], group, vary)
        return replace(made, chosen=chosen, candidates=[chosen])

    def _among(
        self, group: Group, request: Request, pricing: Pricing, vary: Variation | None
    ) -> Decision:
        candidates = pricing.shortlist(group, vary)

        def pick(policy: Policy, pods: list[Pod], priced: list[Candidate]) -> Candidate:
            name = policy(Choice(pods, priced, request.prompt, self.rng, pricing.now_s))
            for candidate in candidates:
                if candidate.pod == name:
                    return candidate
            candidates.append(pricing.candidate(self.pool[name], group, vary))
            return candidates[-1]

        chosen = wanted = pick(self.policy, group.pods, candidates)
        reason: Reason = "baseline"
        spill = None
        if ready := self._within_budget_instead(wanted, group, request, pricing):
            priced = pricing.shortlist(group.part(ready), vary)
            other = pick(overflow_policy(self.policy), ready, priced)
            # Under overload a large hit is worth a wait: computing it again would cost capacity.
            if wanted.held_tokens <= (other.held_tokens + pricing.request.prompt_tokens) / 2:
                chosen = wanted = other
        if roomier := self._roomier_than(wanted, group, pricing.now_s):
            priced = pricing.shortlist(group.part(roomier), vary)
            chosen = pick(overflow_policy(self.policy), roomier, priced)
            reason = "spill"
            spill = Spill(wanted.pod, max(0, wanted.held_tokens - chosen.held_tokens))
        elif self.policy is cheapest:
            best = max(candidate.held_tokens for candidate in candidates)
            reason = "cache" if 0 < best == chosen.held_tokens else "load"
            reason = reason if request.prompt else "unreadable"
        return Decision(chosen, reason, pricing.request, candidates, len(group.pods), spill)

    def _within_budget_instead(
        self, wanted: Candidate, group: Group, request: Request, pricing: Pricing
    ) -> list[Pod]:
        """Else the queue would move into the pods, where priorities mean nothing."""
        if (budget_s := request.budget_s) is None:
            return []

        def has_room(pod: Pod) -> bool:
            return pod.wait_s(pricing.typical, self.overload_threshold, pricing.now_s) <= budget_s

        return [] if has_room(self.pool[wanted.pod]) else list(filter(has_room, group.pods))

    def _roomier_than(self, wanted: Candidate, group: Group, now_s: float) -> list[Pod]:
        limit = self.overload_threshold
        if wanted.inputs.in_flight < limit:
            return []
        roomier = [pod for pod in group.pods if pod.load.requests(now_s) < limit]
        if roomier or self.pool[wanted.pod].load.in_flight < limit:
            return roomier
        # Scraped load can be out of date; by our own counts the threshold always holds.
        return [pod for pod in group.pods if pod.load.in_flight < limit]
