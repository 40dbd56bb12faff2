"""A decision's costs in their stored form, and back again to recompute them."""

import math

import msgspec

from picker.core import (
    RULE_VERSION,
    Candidate,
    Decision,
    PodInputs,
    RequestInputs,
    cost_order,
    cost_terms,
    held_tokens,
)
from picker.records.schema import CandidateRecord, DecisionRecord, RuleRecord

_RIVALS = 2
# A record leaves these out when they are zero.
_OPTIONAL = frozenset(["fetched_tokens", "fetch_s", "adapter_s", "remote_prefill_s"])


def rule_record(decision: Decision) -> RuleRecord:
    inputs = _rounded(decision.inputs)
    if decision.diverted is not None:
        inputs["diverted"] = int(decision.diverted)
    return RuleRecord(version=RULE_VERSION, inputs=inputs)


def was_diverted(record: DecisionRecord) -> bool:
    """Whether the queue's budget took the request from the policy's first choice."""
    if record.rule and "diverted" in record.rule.inputs:
        return bool(record.rule.inputs["diverted"])
    # Older records do not say. With the queue on, nothing else passes over a cheaper pod.
    return isinstance(record.priority, int) and _passed_over_cheaper(record)


def choice_agrees(record: DecisionRecord) -> bool:
    """Whether the chosen pod is the cheapest, or the record gives a cause for another."""
    return not _passed_over_cheaper(record) or was_diverted(record)


def _passed_over_cheaper(record: DecisionRecord) -> bool:
    costs = [candidate.cost_s for candidate in record.candidates]
    by_cost = record.reason in ("cache", "load", "unreadable")
    return by_cost and any(cost < costs[0] for cost in costs)


def candidate_records(decision: Decision) -> list[CandidateRecord]:
    """The chosen pod, its cheapest rival, and the next or else the one that held the most."""
    others = [each for each in decision.candidates if each is not decision.chosen]
    rivals = sorted(others, key=cost_order)[:_RIVALS]
    best = max(decision.candidates, key=held_tokens)
    if best.held_tokens > max(map(held_tokens, (decision.chosen, *rivals))):
        rivals[-1] = best
    return [candidate_record(each) for each in (decision.chosen, *rivals)]


def recompute(rule: RuleRecord, candidate: CandidateRecord) -> dict[str, float] | None:
    """The terms that follow from the stored inputs. None if this release cannot tell."""
    if rule.version != RULE_VERSION:
        return None
    try:
        request = msgspec.convert(rule.inputs, RequestInputs)
        pod = msgspec.convert(candidate.inputs, PodInputs)
        terms = msgspec.to_builtins(cost_terms(request, pod))
    except (msgspec.ValidationError, ArithmeticError):
        return None
    return {name: value for name, value in terms.items() if value or name not in _OPTIONAL}


def agrees(candidate: CandidateRecord, terms: dict[str, float]) -> bool:
    """Whether the stored cost equals these terms, to the precision that inputs are stored with."""
    # The wait is a difference of two larger numbers, and inherits their rounding.
    slack_s = 1e-4 * (1 + candidate.inputs.get("elapsed_s", 0))
    pairs = [(candidate.terms.get(name, 0.0), value) for name, value in terms.items()]
    pairs.append((candidate.cost_s, sum(terms.values())))
    return all(math.isclose(old, new, rel_tol=1e-4, abs_tol=slack_s) for old, new in pairs)


def candidate_record(candidate: Candidate) -> CandidateRecord:
    age_s = candidate.metrics_age_s
    return CandidateRecord(
        endpoint=candidate.pod,
        cost_s=round(candidate.cost_s, 6),
        terms={
            name: value and round(value, 6)
            for name, value in msgspec.to_builtins(candidate.terms).items()
            if value or name not in _OPTIONAL
        },
        inputs=_rounded(candidate.inputs),
        metrics_age_s=None if age_s is None else round(age_s, 2),
    )


def _rounded(inputs: msgspec.Struct) -> dict[str, int | float]:
    return {
        name: float(f"{value:.6g}") if value and type(value) is float else value
        for name, value in msgspec.to_builtins(inputs).items()
        if value or name not in _OPTIONAL
    }
