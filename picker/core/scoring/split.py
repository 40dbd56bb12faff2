"""Prefill on one pod and decode on another, scored by the same formula as doing both on one."""

from typing import Literal, TypeAlias

from msgspec.structs import replace

from picker.core.scoring.pod import Pod, PodGroup
from picker.core.scoring.scorer import Candidate, PodInputs, Scorer, Stage, cost_order

Split: TypeAlias = Literal["auto", "always", "never"]

# Estimates: the second HTTP call and the handshake; and moving a token, as a share of computing it.
_TRANSFER_S = 0.02
_TRANSFER_SHARE = 0.05


def best_prefiller(scorer: Scorer, prefillers: PodGroup) -> Candidate:
    candidates = scorer.shortlist(prefillers, lambda inputs: replace(inputs, decodes=0))
    return min(candidates, key=cost_order)


def can_pair(prefiller: Pod, decoder: Pod) -> bool:
    """Whether their ranks agree. A sidecar asks the prefill pod for the decode pod's rank."""
    return decoder.rank is None or decoder.rank == (prefiller.rank or 0)


def decode_stage(prefiller: Candidate | None, scorer: Scorer) -> Stage:
    """The stage in which a pod fetches all that it lacks. None leaves out the prefill's cost."""
    request = scorer.request

    def stage(inputs: PodInputs) -> PodInputs:
        tokens = request.prompt_tokens - inputs.cached_tokens
        return replace(
            inputs,
            fetched_tokens=tokens,
            fetch_s=_TRANSFER_S + _TRANSFER_SHARE * request.fleet_s_per_token * tokens,
            remote_prefill_s=prefiller.cost_s if prefiller else _TRANSFER_S,
        )

    return stage
