"""Every constant that the calculators use, and how to change one by its dotted key.

All are illustrative. A key is a path of names, such as `workloads.chat.factor`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct, field

from picker.analysis.calculators.numbers import (
    AT_LEAST_ONE,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    SKEW,
    Allowed,
    choose,
    find,
)
from picker.errors import InputError

_MAX_NAME_LENGTH = 60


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
# The makers' rated power. A bare name is the module that data centres usually have.
_GPU_WATTS: dict[str, float] = {
    "B200": 1000,
    "H200": 700,
    "H200 NVL": 600,
    "H100": 700,
    "H100 NVL": 400,
    "H100 PCIe": 350,
    "MI300X": 750,
    "A100": 400,
    "A100 PCIe": 300,
    "L40S": 350,
    "A10G": 300,
    "L4": 72,
    "T4": 70,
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
    gpu_watts: Annotated[dict[str, Annotated[float, POSITIVE]], Note("Rated power of one GPU")] = (
        field(default_factory=_GPU_WATTS.copy)
    )
    model_sizes: Annotated[
        dict[str, ModelSize], Note("What one replica takes, and the requests a second it serves")
    ] = field(default_factory=_MODEL_SIZES.copy)
    workloads: Annotated[
        dict[str, Workload], Note("Share of all compute saved, and prefill speed-up on a hit")
    ] = field(default_factory=_WORKLOADS.copy)

    # This group and the next are our own round numbers, not published ones. They feed the speed
    # figures and the cache model, and never the dollars.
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

    # The keys that the user set. Only those are theirs, to price with and to check against a log.
    stated: frozenset[str] = frozenset()


DEFAULTS = Assumptions()


def edited(assumptions: Assumptions, edits: Mapping[str, str]) -> Assumptions:
    """A copy with these values changed. A new row of a table needs all of its columns."""
    values = nested(assumptions)
    stated = {_assign(values, Assumptions, key, key, text) for key, text in edits.items()}
    result = msgspec.structs.replace(_convert(values), stated=assumptions.stated | stated)
    for name, value in msgspec.structs.asdict(result).items():
        if isinstance(value, Span) and value.low > value.high:
            raise InputError(f"{name}.low must not be above {name}.high")
    return result


def flattened(assumptions: Assumptions) -> dict[str, float]:
    """Every value, under the key that edits it."""
    return dict(_leaves(nested(assumptions)))


def nested(assumptions: Assumptions) -> dict[str, Any]:
    """Every value, laid out as in a saved file."""
    values: dict[str, Any] = msgspec.to_builtins(assumptions)
    del values["stated"]
    return values


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _convert(values: dict[str, Any]) -> Assumptions:
    for table, hint in get_type_hints(Assumptions).items():
        if get_origin(hint) is dict:
            columns = getattr(get_args(hint)[1], "__struct_fields__", ())
            for name, row in values[table].items():
                if missing := [column for column in columns if column not in row]:
                    raise InputError(f"{table}.{name} is new, so it also needs {missing[0]}")
    return msgspec.convert(values, Assumptions)


def _assign(values: dict[str, Any], shape: Any, path: str, key: str, text: str) -> str:
    """Sets the value at this path. Returns the path as `flattened` spells it."""
    if get_origin(shape) is dict:
        hint = get_args(shape)[1]
        # A row's name may hold a dot itself, as 1.5B does.
        has_columns = _allowed(hint) is None
        name, _, rest = path.rpartition(".") if has_columns and "." in path else (path, "", "")
        name = find(name, values) or _new_name(name, key)
    else:
        hints = get_type_hints(shape, include_extras=True)
        hints.pop("stated", None)
        name, _, rest = path.partition(".")
        name = choose("assumption", name.replace("-", "_"), hints)
        hint = hints[name]
    if allowed := _allowed(hint):
        if rest:
            raise InputError(f"{name} is one number, so there is no {key[:80]!r}")
        values[name] = allowed.parse(key, text)
        return name
    if not rest:
        parts = ", ".join(values.get(name, ())) or "its columns"
        raise InputError(f"{key[:80]} is not one number; name one of {parts}")
    inner = getattr(hint, "__origin__", hint)
    return f"{name}.{_assign(values.setdefault(name, {}), inner, rest, key, text)}"


def _allowed(hint: Any) -> Allowed | None:
    return next((a for a in getattr(hint, "__metadata__", ()) if isinstance(a, Allowed)), None)


def _new_name(name: str, key: str) -> str:
    name = name.strip()
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(f"{key[:80]!r}: a name takes 1 to {_MAX_NAME_LENGTH} printable characters")
    return name
