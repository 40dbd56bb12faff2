"""Every constant that the calculators use. All are illustrative, and all can be edited."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Struct, field

from picker.analysis.calculators.numbers import (
    AT_LEAST_ONE,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    SKEW,
)


@dataclass(frozen=True, slots=True)
class Note:
    """What a setting means, as written beside it in a saved file."""

    text: str


class ModelSize(Struct, frozen=True):
    gpus_per_replica: Annotated[int, COUNT]
    replica_rps: Annotated[float, POSITIVE]


class Workload(Struct, frozen=True):
    factor: Annotated[float, SHARE]
    prefill_speedup: Annotated[float, AT_LEAST_ONE]


class Span(Struct, frozen=True):
    low: Annotated[float, NOT_NEGATIVE]
    high: Annotated[float, POSITIVE]


_GPU_HOURLY_USD = {
    "B200": 6.00,
    "H200": 4.50,
    "H100": 3.50,
    "MI300X": 4.00,
    "A100": 2.50,
    "L40S": 1.67,
    "A10G": 1.25,
}
_MODEL_SIZES = {
    "7B": ModelSize(1, 18),
    "8B": ModelSize(1, 16),
    "13B": ModelSize(1, 10),
    "34B": ModelSize(2, 5),
    "70B": ModelSize(4, 3),
    "405B": ModelSize(8, 1),
}
_WORKLOADS = {
    "chat": Workload(0.40, 4),
    "agentic": Workload(0.50, 5),
    "rag": Workload(0.30, 3.5),
    "code": Workload(0.35, 3),
    "batch": Workload(0.15, 2),
}
_GRAPH_SPEEDUPS: dict[str, float] = {
    "pagerank": 137,
    "louvain": 125,
    "pagerank-multi-gpu": 80,
    "betweenness": 485,
}


class Assumptions(Struct, frozen=True, kw_only=True):
    headroom: Annotated[float, AT_LEAST_ONE, Note("Capacity kept for bursts; 1.3 is 30%")] = 1.3
    reference_tokens: Annotated[int, COUNT, Note("The request size behind replica_rps")] = 1024
    hours_per_year: Annotated[float, POSITIVE, Note("Hours a GPU is paid for")] = 8760
    co2_tonnes_per_gpu: Annotated[float, NOT_NEGATIVE, Note("Tonnes of CO2 a year")] = 2.8
    gpu_hourly_usd: Annotated[
        dict[str, Annotated[float, POSITIVE]], Note("Dollars for one GPU for an hour")
    ] = field(default_factory=_GPU_HOURLY_USD.copy)
    model_sizes: Annotated[
        dict[str, ModelSize], Note("What one replica takes, and the requests a second it serves")
    ] = field(default_factory=_MODEL_SIZES.copy)
    workloads: Annotated[
        dict[str, Workload], Note("Share of all compute saved, and prefill speed-up on a hit")
    ] = field(default_factory=_WORKLOADS.copy)

    hit_rate: Annotated[float, SHARE, Note("Share of requests that routing turns into hits")] = 0.8
    output_tokens: Annotated[int, COUNT, Note("Length of an answer")] = 256
    prefill_tokens_per_s: Annotated[float, POSITIVE, Note("How fast a prompt is read")] = 10_000
    decode_tokens_per_s: Annotated[float, POSITIVE, Note("How fast one answer is written")] = 50

    cache_tokens: Annotated[int, COUNT, Note("Prefix cache of one pod")] = 400_000
    prefixes: Annotated[int, COUNT, Note("Distinct shared prefixes in use")] = 1000
    popularity_skew: Annotated[float, SKEW, Note("Zipf exponent; 0 is all equally popular")] = 1

    overhead_gb: Annotated[float, NOT_NEGATIVE, Note("GPU memory beside weights and KV")] = 2
    weight_factor: Annotated[float, AT_LEAST_ONE, Note("How far quantising shrinks weights")] = 2
    graph_speedups: Annotated[
        dict[str, Annotated[float, POSITIVE]], Note("Published cuGraph speed-ups")
    ] = field(default_factory=_GRAPH_SPEEDUPS.copy)
    graph_op_ms: Annotated[Span, Note("One graph operation")] = Span(5, 50)
    slm_call_ms: Annotated[Span, Note("One small-model call")] = Span(50, 200)
    workflow_ms: Annotated[Span, Note("A multi-step workflow")] = Span(500, 2000)
    target_ms: Annotated[float, POSITIVE, Note("Target for a whole pipeline")] = 2000
    interactive_target_ms: Annotated[float, POSITIVE, Note("Target for interactive use")] = 100
    real_time_target_ms: Annotated[float, POSITIVE, Note("Target for real-time use")] = 30


DEFAULTS = Assumptions()
