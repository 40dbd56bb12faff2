"""Replicas, money and carbon freed by cache-aware routing, after llm-d's calculator."""

import math
from fractions import Fraction

from msgspec import Struct

from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.numbers import COUNT, POSITIVE, choose, exact
from picker.analysis.calculators.worth import ReplicaCost
from picker.errors import InputError


class AnswerGain(Struct, frozen=True):
    output_tokens: int
    multiplier: float


class Savings(Struct, frozen=True, kw_only=True):
    """A plan. GPUs, dollars and CO₂ are None until `cost` has their inputs."""

    gpu: str | None
    model_size: str
    workload: str
    replicas_before: int
    replicas_after: int
    gpus_per_replica: float | None
    gpus_freed: float | None
    annual_gpu_hours: float | None
    annual_cost_before_usd: float | None
    annual_cost_after_usd: float | None
    annual_savings_usd: float | None
    annual_kwh: float | None
    co2_tonnes: float | None
    cost: ReplicaCost
    load_rps: float | None  # in requests of the reference size; None if replicas were given
    need_before: float  # replicas before rounding up
    need_after: float
    ttft_multiplier: float  # prefill on a hit, and nothing else
    mean_prefill_multiplier: float
    end_to_end_multiplier: float
    end_to_end_by_output: list[AnswerGain]
    why_nothing: str | None


def estimate_savings(
    *,
    cost: ReplicaCost,
    model_size: str,
    workload: str,
    rps: float | None = None,
    replicas: float | None = None,
    tokens: float | None = None,
    assumptions: Assumptions = DEFAULTS,
    least_kept: Fraction = Fraction(0),
) -> Savings:
    """`least_kept` is the share of replicas that a replay of like traffic has shown must stay."""
    model_size = choose("model size", model_size, assumptions.model_sizes)
    workload = choose("workload", workload, assumptions.workloads)
    size, kind = assumptions.model_sizes[model_size], assumptions.workloads[workload]
    tokens = assumptions.reference_tokens if tokens is None else tokens
    POSITIVE.check("tokens", tokens)

    if rps is not None and replicas is None:
        load = _load(rps, tokens, assumptions)
        need = load * exact(assumptions.headroom) / exact(size.replica_rps)
    elif replicas is not None and rps is None:
        # Today's fleet is taken to be the right size, headroom included.
        load, need = None, COUNT.check("replicas", replicas)
    else:
        raise InputError("give either a request rate (--rps) or today's replicas (--replicas)")
    need_after = need * max(1 - exact(kind.factor), least_kept)
    before, after = math.ceil(need), max(1, math.ceil(need_after))
    freed, gpus = cost.of_year(before - after), cost.of(before - after, hours=1).gpu_hours

    prefill_left = 1 - assumptions.hit_rate + assumptions.hit_rate / kind.prefill_speedup
    prefill_s = tokens / assumptions.prefill_tokens_per_s
    gains = {
        length: end_to_end_multiplier(prefill_s, prefill_s * prefill_left, length, assumptions)
        for length in sorted({16, 1024, assumptions.output_tokens})
    }
    return Savings(
        gpu=cost.gpu,
        model_size=model_size,
        workload=workload,
        replicas_before=before,
        replicas_after=after,
        gpus_per_replica=cost.gpus_per_replica,
        gpus_freed=gpus if gpus is None or gpus % 1 else int(gpus),
        annual_gpu_hours=freed.gpu_hours,
        annual_cost_before_usd=cost.of_year(before).usd,
        annual_cost_after_usd=cost.of_year(after).usd,
        annual_savings_usd=freed.usd,
        annual_kwh=freed.kwh,
        co2_tonnes=freed.co2_tonnes,
        cost=cost,
        load_rps=None if load is None else float(load),
        need_before=float(need),
        need_after=float(need_after),
        ttft_multiplier=kind.prefill_speedup,
        mean_prefill_multiplier=1 / prefill_left,
        end_to_end_multiplier=gains[assumptions.output_tokens],
        end_to_end_by_output=[AnswerGain(*each) for each in gains.items()],
        why_nothing=None if after < before else _why_nothing(before, need_after, kind.factor),
    )


def end_to_end_multiplier(
    prefill_before_s: float, prefill_after_s: float, output_tokens: int, assumptions: Assumptions
) -> float:
    """How much sooner a whole answer ends, on an idle pod. Prefill yields the first token."""
    decode_s = (output_tokens - 1) / assumptions.decode_tokens_per_s
    return (prefill_before_s + decode_s) / (prefill_after_s + decode_s)


def _load(rps: float, tokens: float, assumptions: Assumptions) -> Fraction:
    tokens_per_s = POSITIVE.check("rps", rps) * POSITIVE.check("tokens", tokens)
    return tokens_per_s / assumptions.reference_tokens


def _why_nothing(replicas: int, need_after: Fraction, factor: float) -> str:
    if replicas == 1:
        return "One replica serves this load already, and the last replica cannot go."
    if factor == 0:
        return "The savings factor is 0, so the work stays the same."
    shown = math.ceil(need_after * 100) / 100
    return (
        f"A replica goes whole or not at all. The work left after routing fills {shown:,.2f} "
        f"replicas, which still takes {replicas:,}. The gain is extra room for bursts."
    )
