"""What each calculator tab asks for, and the formula that it hands the answers to."""

from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import partial
from typing import Any

from picker.analysis.calculators import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_NONE,
    NOT_NEGATIVE,
    POSITIVE,
    PUBLISHED_RUN,
    SKEW,
    Affinity,
    Assumptions,
    KvCompression,
    Memento,
    Savings,
    compare_compression,
    estimate_affinity,
    estimate_concurrency,
    estimate_pipeline,
    estimate_savings,
    graph_speedup,
    peak_kv_from_cache,
)
from picker.analysis.pages.form import PERCENT, Form, Preset, from_log
from picker.analysis.report import Measured
from picker.errors import InputError

_Typed = Mapping[str, str]
_Page = dict[str, Any]


def _fleet(gpu: str, size: str, workload: str, rps: int, tokens: int) -> dict[str, str | float]:
    return {"gpu": gpu, "model_size": size, "workload": workload, "rps": rps, "tokens": tokens}


_FLEETS = (
    Preset("Agent platform", "70B on H100, 100 req/s", _fleet("H100", "70B", "agentic", 100, 1024)),
    Preset("Support chat", "8B on L40S, 120 req/s", _fleet("L40S", "8B", "chat", 120, 2048)),
    Preset("Document search", "34B on A100, 25 req/s", _fleet("A100", "34B", "rag", 25, 4096)),
    Preset("Small pilot", "13B on A100, 14 req/s", _fleet("A100", "13B", "code", 14, 1024)),
)
_PROMPTS = (
    Preset(
        "Long instructions", "3,000 shared, 50 unique", {"pods": 7, "shared": 3000, "unique": 50}
    ),
    Preset(
        "Search results", "1,000 shared, 3,000 unique", {"pods": 4, "shared": 1000, "unique": 3000}
    ),
    Preset("Short chats", "100 shared, 300 unique", {"pods": 2, "shared": 100, "unique": 300}),
)
_SPEEDS = (
    ("output_tokens", "Tokens per answer", COUNT, "output_tokens"),
    ("prefill_rate", "Tokens read a second", POSITIVE, "prefill_tokens_per_s"),
    ("decode_rate", "Tokens written a second", POSITIVE, "decode_tokens_per_s"),
)
_BUDGET_EXAMPLE = {
    **{"gpu": "80", "weights": "16", "peak_kv": "8", "slm_calls": "5", "graph_ops": "2"},
    **{"algorithm": "pagerank", "cpu_seconds": "4"},
}


def savings_page(typed: _Typed, assumptions: Assumptions, log: Measured | None) -> _Page:
    presets, measured = list(_FLEETS), {}
    if log:
        measured = from_log(
            {
                # Rounded so that the formula comes back to the replicas that the log needed.
                "rps": _rounded(log.peak_rps, ROUND_FLOOR),
                "tokens": log.tokens,
                "replicas": log.pods,
                "factor": _percent(log.factor),
                "replica_rps": _rounded(log.replica_rps, ROUND_CEILING),
                "speedup": log.prefill_speedup,
                "output_tokens": log.output_tokens,
            }
        )
        usable = measured | from_log(
            {
                "factor": _percent(log.factor and max(0, log.factor)),
                "speedup": log.prefill_speedup and max(1, log.prefill_speedup),
            }
        )
        if log.peak_rps:
            # A fleet that has shrunk already would have its saving counted twice.
            usable.pop("replicas", None)
        kinds = {name: getattr(log.pricing, name) for name in ("gpu", "model_size", "workload")}
        presets.insert(0, Preset("Your log", "Filled in from the report", kinds | usable))
        measured = _labelled(measured, "simulated", "factor", "replica_rps")
    form = Form(typed or _as_typed(presets[0]), assumptions, measured)
    gpu = form.choice("gpu", "GPU", list(assumptions.gpu_hourly_usd))
    size = form.choice("model_size", "Model size", list(assumptions.model_sizes))
    workload = form.choice("workload", "Workload", list(assumptions.workloads))
    tokens = form.required("tokens", "Tokens per request", POSITIVE)
    replicas = form.optional("replicas", "Or replicas today", COUNT)
    read_rate = form.optional if form.typed.get("replicas", "").strip() else form.required
    rps = read_rate("rps", "Peak requests a second", POSITIVE)
    for setting in (
        ("hourly", "Dollars per GPU hour", POSITIVE, f"gpu_hourly_usd.{gpu}"),
        ("factor", "Work saved, %", PERCENT, f"workloads.{workload}.factor"),
        ("gpus", "GPUs per replica", COUNT, f"model_sizes.{size}.gpus_per_replica"),
        ("replica_rps", "One replica’s rate", POSITIVE, f"model_sizes.{size}.replica_rps"),
        ("headroom", "Headroom, ×", AT_LEAST_ONE, "headroom"),
        ("hours", "Hours paid a year", POSITIVE, "hours_per_year"),
        ("co2", "CO₂ per GPU year, t", NOT_NEGATIVE, "co2_tonnes_per_gpu"),
        ("speedup", "Speed-up on a hit, ×", AT_LEAST_ONE, f"workloads.{workload}.prefill_speedup"),
        ("hit_rate", "Requests that hit, %", PERCENT, "hit_rate"),
        *_SPEEDS,
    ):
        form.assumption(*setting)

    def estimate() -> Savings:
        return estimate_savings(
            gpu=gpu,
            model_size=size,
            workload=workload,
            rps=None if replicas else rps,
            replicas=replicas,
            tokens=tokens,
            assumptions=form.assumptions,
        )

    result = form.attempt(estimate)
    return {"form": form, "presets": presets, "result": result, "rps": rps, "tokens": tokens}


def affinity_page(typed: _Typed, assumptions: Assumptions, log: Measured | None) -> _Page:
    presets, measured = list(_PROMPTS), {}
    if log:
        both_known = log.hit_before is not None and log.hit_after is not None
        measured = from_log(
            {
                "pods": log.pods,
                "shared": log.shared_tokens,
                "unique": log.unique_tokens,
                "hit_before": _percent(log.hit_before) if both_known else None,
                "hit_after": _percent(log.hit_after) if both_known else None,
                "cache_tokens": log.cache_tokens,
                "output_tokens": log.output_tokens,
            }
        )
        presets.insert(0, Preset("Your log", "Filled in from the report", measured))
        replayed = ("forecast", "hit_after") if log.is_forecast else ("simulated", "hit_before")
        measured = _labelled(measured, *replayed)
    form = Form(typed or _as_typed(presets[0]), assumptions, measured)
    pods = form.required("pods", "Replicas", COUNT)
    shared = form.required("shared", "Shared tokens", NOT_NEGATIVE)
    unique = form.required("unique", "Unique tokens", NOT_NEGATIVE)
    before = form.optional("hit_before", "Hit rate before, %", PERCENT, "modelled")
    after = form.optional("hit_after", "Hit rate after, %", PERCENT, "modelled")
    for setting in (
        ("cache_tokens", "Cache per replica, tokens", COUNT, "cache_tokens"),
        ("prefixes", "Distinct prefixes", COUNT, "prefixes"),
        ("skew", "Popularity skew", SKEW, "popularity_skew"),
        *_SPEEDS,
    ):
        form.assumption(*setting)

    def estimate() -> Affinity:
        if (before is None) != (after is None):
            raise InputError("enter both hit rates, or leave both blank")
        return estimate_affinity(
            pods=pods,
            shared_tokens=shared,
            unique_tokens=unique,
            hit_before=before,
            hit_after=after,
            assumptions=form.assumptions,
        )

    result = form.attempt(estimate)
    return {"form": form, "presets": presets, "result": result, "published": PUBLISHED_RUN}


def budget_page(typed: _Typed, assumptions: Assumptions, log: Measured | None) -> _Page:
    call_ms = log.call_ms if log else None
    measured = from_log({"call_low": call_ms.low, "call_high": call_ms.high}) if call_ms else {}
    start = _BUDGET_EXAMPLE | measured
    if log and log.peak_kv_tokens and log.cache_tokens:
        start["peak_kv"] = ""
    form = Form(typed or start, assumptions, measured)
    parts = _memory(form, log) | _pipeline(form) | _graph(form)
    return {"form": form, "memento": Memento(), "log": log, **parts}


def _memory(form: Form, log: Measured | None) -> _Page:
    gpu = form.required("gpu", "GPU memory, GB", POSITIVE)
    weights = form.required("weights", "Weights, GB", POSITIVE)
    tokens, cache_tokens = (log.peak_kv_tokens, log.cache_tokens) if log else (None, None)
    blank = "from the log" if tokens and cache_tokens else ""
    given_gb = form.optional("peak_kv", "Peak KV per user, GB", POSITIVE, blank)
    form.assumption("overhead", "Overhead, GB", NOT_NEGATIVE, "overhead_gb")

    def peak_gb() -> float:
        if given_gb:
            return given_gb
        if tokens and cache_tokens:
            return peak_kv_from_cache(gpu, weights, tokens, cache_tokens, form.assumptions)
        raise InputError("enter peak KV per user. It is never guessed")

    room = form.attempt(lambda: estimate_concurrency(gpu, weights, peak_gb(), form.assumptions))
    kv_factor = form.optional("kv_factor", "KV shrinks by, ×", AT_LEAST_ONE, "measure it")
    state_gb = form.optional("state", "Recurrent state in peak KV, GB", NOT_NEGATIVE, "0") or 0
    form.assumption("weight_factor", "Weights shrink by, ×", AT_LEAST_ONE, "weight_factor")

    def compare() -> KvCompression:
        if not kv_factor:
            raise InputError("to compare the two ways to fit more, enter how far KV shrinks")
        return compare_compression(gpu, weights, peak_gb(), kv_factor, form.assumptions, state_gb)

    return {"room": room, "comparison": form.attempt(compare)}


def _pipeline(form: Form) -> _Page:
    earlier = len(form.fields)
    calls = form.required("slm_calls", "Model calls", COUNT_OR_NONE)
    operations = form.required("graph_ops", "Graph operations", COUNT_OR_NONE)
    parallel = form.optional("parallel", "Steps side by side", AT_LEAST_ONE, "1") or 1
    form.assumption("target", "Target, ms", POSITIVE, "target_ms")
    form.span("call", "Model call", "slm_call_ms")
    form.span("graph", "Graph operation", "graph_op_ms")
    estimate = partial(estimate_pipeline, calls, operations, parallel, form.assumptions)
    return {"chain": form.attempt(estimate, earlier)}


def _graph(form: Form) -> _Page:
    earlier = len(form.fields)
    algorithm = form.choice("algorithm", "Algorithm", list(form.assumptions.graph_speedups))
    cpu_s = form.required("cpu_seconds", "Seconds on a CPU", POSITIVE)
    transfer_s = form.optional("transfer", "Seconds to load", NOT_NEGATIVE, "0") or 0
    form.assumption("graph_speedup", "Speed-up, ×", POSITIVE, f"graph_speedups.{algorithm}")
    estimate = partial(graph_speedup, algorithm, cpu_s, transfer_s, form.assumptions)
    return {"graph": form.attempt(estimate, earlier)}


def _as_typed(preset: Preset) -> dict[str, str]:
    return {name: str(value) for name, value in preset.values.items()}


def _labelled(hints: dict[str, str], label: str, *names: str) -> dict[str, str]:
    return {name: f"{text} ({label})" if name in names else text for name, text in hints.items()}


def _rounded(value: float | None, rounding: str) -> float | None:
    return float(Context(3, rounding).create_decimal(str(value))) if value else None


def _percent(share: float | None) -> float | None:
    return None if share is None else round(share * 100, 1)
