"""What the Affinity and Budget tabs ask for, and the formulas that they hand the answers to.

With a log, a blank field stands for the log's value, so the page follows the log as it grows.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from picker.analysis.calculators import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_NONE,
    NOT_NEGATIVE,
    POSITIVE,
    PUBLISHED_RUN,
    SKEW,
    Affinity,
    Allowed,
    KvCompression,
    Memento,
    compare_compression,
    estimate_affinity,
    estimate_concurrency,
    estimate_pipeline,
    graph_speedup,
    peak_kv_from_cache,
)
from picker.analysis.pages.form import (
    PERCENT,
    SPEEDS,
    Form,
    Preset,
    chosen_fleet,
    from_log,
    in_percent,
    labelled,
    with_log_values,
)
from picker.analysis.report import Measured, Options, Report
from picker.errors import InputError

_Typed = Mapping[str, str]
_Page = dict[str, Any]

_PROMPTS = (
    Preset(
        "Long instructions", "3,000 shared, 50 unique", {"pods": 7, "shared": 3000, "unique": 50}
    ),
    Preset(
        "Search results", "1,000 shared, 3,000 unique", {"pods": 4, "shared": 1000, "unique": 3000}
    ),
    Preset("Short chats", "100 shared, 300 unique", {"pods": 2, "shared": 100, "unique": 300}),
)
_MODELLED_FROM = ("pods", "shared", "unique", "cache_tokens", "prefixes", "skew")
_LOGGED_MEMORY = {"gpu": "Logged pods’ memory, GB", "weights": "Logged pods’ model, GB"}
_BUDGET_EXAMPLE = {
    **{"gpu": "80", "weights": "16", "peak_kv": "8", "slm_calls": "5", "graph_ops": "2"},
    **{"algorithm": "pagerank", "cpu_seconds": "4"},
}


def affinity_page(typed: _Typed, options: Options, report: Report | None) -> _Page:
    fleet = chosen_fleet(typed, report)
    log = Measured(fleet) if fleet else None
    presets, measured, assumptions = list(_PROMPTS), {}, options.assumptions
    logged_rates = None
    if log:
        if log.hit_before is not None and log.hit_after is not None:
            logged_rates = round(log.hit_before, 9), round(log.hit_after, 9)
        sizes = {"cache_tokens": log.cache_tokens, "output_tokens": log.output_tokens}
        assumptions = with_log_values(assumptions, sizes)
        measured = from_log(
            {
                "pods": log.pods,
                "shared": log.shared_tokens,
                "unique": log.unique_tokens,
                "hit_before": in_percent(log.hit_before) if logged_rates else None,
                "hit_after": in_percent(log.hit_after) if logged_rates else None,
                **sizes,
            }
        )
        presets.insert(0, Preset("Your log", "Filled in from the report", {}))
        replayed = ("forecast", "hit_after") if log.is_forecast else ("simulated", "hit_before")
        measured = labelled(measured, *replayed)
    form = Form(typed or presets[0].typed, assumptions, measured)
    form.model(report)

    def read(name: str, label: str, allowed: Allowed, logged: float | None) -> float:
        if logged is None:
            return form.required(name, label, allowed)
        value = form.optional(name, label, allowed, "from the log")
        return logged if value is None else value

    pods = read("pods", "Replicas", COUNT, log.pods if log else None)
    shared = read("shared", "Shared tokens", NOT_NEGATIVE, log.shared_tokens if log else None)
    unique = read("unique", "Unique tokens", NOT_NEGATIVE, log.unique_tokens if log else None)
    # The log's hit rates belong to its own prompts, pods and caches.
    if any(form.typed.get(name, "").strip() for name in _MODELLED_FROM):
        logged_rates = None
    blank = "from the log" if logged_rates else "modelled"
    before = form.optional("hit_before", "Hit rate before, %", PERCENT, blank)
    after = form.optional("hit_after", "Hit rate after, %", PERCENT, blank)
    is_log = bool(logged_rates) and before is None and after is None
    if logged_rates:
        before = logged_rates[0] if before is None else before
        after = logged_rates[1] if after is None else after
    for setting in (
        ("cache_tokens", "Cache per replica, tokens", COUNT, "cache_tokens"),
        ("prefixes", "Distinct prefixes", COUNT, "prefixes"),
        ("skew", "Popularity skew", SKEW, "popularity_skew"),
        *SPEEDS,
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
    values = {"form": form, "presets": presets, "result": result, "published": PUBLISHED_RUN}
    return values | {"fleet": fleet, "is_log": is_log}


def budget_page(typed: _Typed, options: Options, report: Report | None) -> _Page:
    fleet = chosen_fleet(typed, report)
    log = Measured(fleet) if fleet else None
    assumptions, measured, start = options.assumptions, {}, dict(_BUDGET_EXAMPLE)
    if log and log.call_ms:
        measured = from_log({"call_low": log.call_ms.low, "call_high": log.call_ms.high})
        assumptions = replace(assumptions, slm_call_ms=log.call_ms)
    if log and log.peak_kv_tokens and log.cache_tokens:
        start["peak_kv"] = ""
    if budget := options.memory:
        start |= from_log({"gpu": budget.gpu_gb, "weights": budget.weights_gb})
    form = Form(typed or start, assumptions, measured)
    form.model(report)
    parts = _memory(form, log, start) | _pipeline(form) | _graph(form)
    return {"form": form, "memento": Memento(), "log": log, "fleet": fleet, **parts}


def _memory(form: Form, log: Measured | None, start: _Typed) -> _Page:
    gpu = form.required("gpu", "GPU memory, GB", POSITIVE)
    weights = form.required("weights", "Weights, GB", POSITIVE)
    tokens, cache_tokens = (log.peak_kv_tokens, log.cache_tokens) if log else (None, None)
    blank = "from the log" if tokens and cache_tokens else ""
    given_gb = form.optional("peak_kv", "Peak KV per user, GB", POSITIVE, blank)
    # A log counts KV in tokens. Their size in GB follows from the logged pods' own memory, which
    # must stay put while the fields above try another GPU.
    logged_assumptions = form.assumptions
    logged_gb = [
        form.optional(f"logged_{name}", label, POSITIVE, start[name]) or float(start[name])
        for name, label in _LOGGED_MEMORY.items()
        if log
    ]
    form.assumption("overhead", "Overhead, GB", NOT_NEGATIVE, "overhead_gb")

    def peak_gb() -> float:
        if given_gb:
            return given_gb
        if tokens and cache_tokens:
            logged_gpu, logged_weights = logged_gb
            return peak_kv_from_cache(
                logged_gpu, logged_weights, tokens, cache_tokens, logged_assumptions
            )
        raise InputError("enter peak KV per user. It is never guessed")

    room = form.attempt(lambda: estimate_concurrency(gpu, weights, peak_gb(), form.assumptions))
    kv_factor = form.optional("kv_factor", "KV shrinks by, ×", AT_LEAST_ONE, "measure it")
    state_gb = form.optional("state", "Recurrent state in peak KV, GB", NOT_NEGATIVE, "0") or 0
    form.assumption("weight_factor", "Weights shrink by, ×", AT_LEAST_ONE, "weight_factor")

    def compare() -> KvCompression:
        if not kv_factor:
            raise InputError("to compare the two ways to fit more, enter how far KV shrinks")
        return compare_compression(gpu, weights, peak_gb(), kv_factor, form.assumptions, state_gb)

    from_log_gb = logged_gb if blank and not given_gb else None
    return {"room": room, "comparison": form.attempt(compare), "logged_gb": from_log_gb}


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
