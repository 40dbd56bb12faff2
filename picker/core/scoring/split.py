"""Prefill on one pod and decode on another, priced by the same formula as doing both on one."""

from typing import Literal, TypeAlias

from msgspec.structs import replace

from picker.core.scoring.cost import PodInputs
from picker.core.scoring.decision import Candidate, cost_order
from picker.core.scoring.groups import Group
from picker.core.scoring.pod import Pod
from picker.core.scoring.scorer import Pricing, Variation

Split: TypeAlias = Literal["auto", "always", "never"]

# Estimates: the second HTTP call and the handshake; and moving a token, as a share of computing it.
_TRANSFER_S = 0.02
_TRANSFER_SHARE = 0.05


def best_prefiller(pricing: Pricing, prefillers: Group) -> Candidate:
    candidates = pricing.shortlist(prefillers, lambda inputs: replace(inputs, decodes=0))
    return min(candidates, key=cost_order)


def can_pair(prefiller: Pod, decoder: Pod) -> bool:
    """A sidecar copies the rank header to the prefill pod, which refuses a rank that it lacks."""
    return decoder.rank is None or decoder.rank == (prefiller.rank or 0)


def after_prefill_on(prefiller: Candidate | None, pricing: Pricing) -> Variation:
    """A decode pod takes in all that it does not hold. None leaves the prefill pod's cost out."""
    request = pricing.request

    def vary(inputs: PodInputs) -> PodInputs:
        tokens = request.prompt_tokens - inputs.cached_tokens
        return replace(
            inputs,
            fetched_tokens=tokens,
            fetch_s=_TRANSFER_S + _TRANSFER_SHARE * request.fleet_s_per_token * tokens,
            remote_prefill_s=prefiller.cost_s if prefiller else _TRANSFER_S,
        )

    return vary


def is_worth_it(split: Split, local: Candidate, remote: Candidate) -> bool:
    return split == "always" or remote.cost_s < local.cost_s
