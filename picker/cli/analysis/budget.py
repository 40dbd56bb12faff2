"""`picker budget` and its subcommands."""

from pathlib import Path
from typing import Any

import click
import msgspec

from picker.analysis.calculators import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_NONE,
    DEFAULTS,
    NOT_NEGATIVE,
    POSITIVE,
    Assumptions,
    KvSize,
    Memento,
    check_claims,
    compare_compression,
    counted,
    estimate_concurrency,
    estimate_pipeline,
    graph_speedup,
    number,
    peak_kv_from_cache,
    seconds,
    times,
)
from picker.cli.analysis.calculator import assumed, check_model, measure, show
from picker.cli.analysis.model_files import size_model
from picker.cli.analysis.tables import table
from picker.cli.help import Group
from picker.cli.options import (
    ASSUMPTIONS_SECTION,
    PATH,
    Shortcut,
    assumption_options,
    number_option,
    stacked,
)
from picker.cli.output import json_option
from picker.errors import InputError

_OVERHEAD = Shortcut("--overhead", "overhead_gb", "GB beside weights and KV.")
_CALL_KEYS = ("slm_call_ms.low", "slm_call_ms.high")
_MEMORY_SECTIONS = {
    "One replica's memory": "--gpu --weights --overhead",
    "One request's KV cache": "--peak-kv --config --tokens --kv-bytes --log --model",
    "Compression": "--kv-factor --weight-factor",
    **ASSUMPTIONS_SECTION,
}
_FIT_EXAMPLE = "picker budget concurrency --gpu 80 --weights 16 --peak-kv 2"


@click.group(cls=Group, example=_FIT_EXAMPLE, context_settings={"token_normalize_func": str.lower})
def budget() -> None:
    """Work out what fits in GPU memory, and in a latency target."""


_model_option = click.option("--model", help="Which of the log's models.  [default: the busiest]")
_memory_options = stacked(
    number_option("--gpu", POSITIVE, "GB of GPU memory in one replica.", required=True),
    number_option("--weights", POSITIVE, "GB of weights.", required=True),
    number_option("--peak-kv", POSITIVE, "GB of KV that one request holds at its peak."),
    click.option(
        "--config",
        metavar="FILE|NAME",
        help="A model's config.json, its folder, or its name on the hub, to derive peak KV.",
    ),
    number_option("--tokens", COUNT, "Prompt and answer of one request, with --config."),
    number_option("--kv-bytes", POSITIVE, "Bytes per KV value, if the engine is told: 1 for fp8."),
    click.option("--log", "log_dir", type=PATH, help="A decision log, to measure peak KV."),
    _model_option,
)


@budget.command(example=_FIT_EXAMPLE, sections=_MEMORY_SECTIONS)
@_memory_options
@json_option
@assumption_options(_OVERHEAD)
def concurrency(
    gpu: float, weights: float, as_json: bool, assumptions: Assumptions, **kv: Any
) -> None:
    """How many requests fit in GPU memory at once."""
    peak_gb, size, source = _peak_kv(gpu, weights, assumptions, **kv)
    result = estimate_concurrency(gpu, weights, peak_gb, assumptions)
    rows = (
        ("GPU memory", number(gpu)),
        ("Weights", number(weights)),
        ("Overhead", number(assumptions.overhead_gb)),
        ("Left for KV", number(result.kv_memory_gb)),
        ("Peak KV per user", number(peak_gb)),
    )
    headline = f"Room for {counted(result.users, 'user')}. A user is one request in flight."
    parts = (table(("Memory", "GB"), rows), source)
    show(_with_size(result, size), as_json, headline, parts, assumed(assumptions, "overhead_gb"))


@budget.command(
    example="picker budget kv-compress --gpu 80 --weights 16 --peak-kv 2 --kv-factor 2",
    sections=_MEMORY_SECTIONS,
)
@_memory_options
@number_option("--kv-factor", AT_LEAST_ONE, "How far KV shrinks, as measured.", required=True)
@json_option
@assumption_options(
    _OVERHEAD, Shortcut("--weight-factor", "weight_factor", "How far the weights shrink.")
)
def kv_compress(
    gpu: float, weights: float, kv_factor: float, as_json: bool, assumptions: Assumptions, **kv: Any
) -> None:
    """Compare smaller weights with a smaller KV cache."""
    peak_gb, size, source = _peak_kv(gpu, weights, assumptions, **kv)
    state_gb = size.state_gb if size else 0
    result = compare_compression(gpu, weights, peak_gb, kv_factor, assumptions, state_gb)
    rows = (
        ("Today", number(result.baseline_users)),
        (f"Weights {times(assumptions.weight_factor)} smaller", number(result.weight_quant_users)),
        (f"KV {times(kv_factor)} smaller", number(result.kv_compression_users)),
    )
    used = assumed(assumptions, "overhead_gb", "weight_factor")
    parts = (table(("", "Users"), rows), source)
    show(_with_size(result, size), as_json, result.verdict_sentence, parts, used)


@budget.command(example="picker budget memento")
@json_option
def memento(as_json: bool) -> None:
    """Describe MEMENTO, and how to measure what it saves."""
    result = Memento()
    parts = [
        table(("", title), ((f"{n}.", step) for n, step in enumerate(steps, 1)), figures=False)
        for title, steps in (("The recipe", result.recipe), ("To measure", result.how_to_measure))
    ]
    show(result, as_json, "MEMENTO shrinks the KV cache of long reasoning.", [*parts, result.note])


@budget.command(example="picker budget speedup --algorithm pagerank --cpu-seconds 600")
@click.option("--algorithm", required=True, help=", ".join(DEFAULTS.graph_speedups))
@number_option("--cpu-seconds", POSITIVE, "What the job takes today.", required=True)
@number_option("--transfer-seconds", NOT_NEGATIVE, "To load the graph on the GPU.", default="0")
@json_option
@assumption_options()
def speedup(cpu_seconds: float, as_json: bool, assumptions: Assumptions, **job: Any) -> None:
    """Time graph analytics on a GPU, by cuGraph's published figures."""
    result = graph_speedup(cpu_seconds=cpu_seconds, assumptions=assumptions, **job)
    setting = result.published_setting or "as you gave it"
    rows = [(f"Speed-up, {setting}", times(result.speedup))]
    if transfer_s := result.transfer_seconds:
        rows.append((f"With {seconds(transfer_s)} to load", times(result.effective_speedup)))
    headline = f"{result.algorithm}: {seconds(cpu_seconds)} becomes {seconds(result.gpu_seconds)}."
    used = assumed(assumptions, f"graph_speedups.{result.algorithm}")
    show(result, as_json, headline, (table(("", ""), rows), result.caveat), used)


@budget.command(example="picker budget latency")
@json_option
@assumption_options()
def latency(as_json: bool, assumptions: Assumptions) -> None:
    """List typical latencies and targets."""
    spans = {
        "graph_op_ms": "A graph operation",
        "slm_call_ms": "A small-model call",
        "workflow_ms": "A multi-step workflow",
    }
    targets = {
        "target_ms": "A whole pipeline",
        "interactive_target_ms": "Interactive use",
        "real_time_target_ms": "Real-time use",
    }
    result = {key: getattr(assumptions, key) for key in spans | targets}
    span_rows = ((t, number(result[k].low), number(result[k].high)) for k, t in spans.items())
    target_rows = ((title, number(result[key])) for key, title in targets.items())
    parts = (table(("Step", "From, ms", "To, ms"), span_rows), table(("Target", "ms"), target_rows))
    show(result, as_json, "Latency budget. The defaults are illustrative.", parts)


@budget.command(
    example="picker budget pipeline --slm-calls 3 --graph-ops 2",
    sections={
        "The pipeline": "--slm-calls --graph-ops --parallel --target-ms",
        "Measuring a call": "--log --model",
        **ASSUMPTIONS_SECTION,
    },
)
@number_option("--slm-calls", COUNT_OR_NONE, "Small-model calls.", required=True)
@number_option("--graph-ops", COUNT_OR_NONE, "Graph operations.", required=True)
@number_option("--parallel", AT_LEAST_ONE, "Steps that run side by side.", default="1")
@click.option("--log", "log_dir", type=PATH, help="A decision log, to measure a call's time.")
@_model_option
@json_option
@assumption_options(Shortcut("--target-ms", "target_ms", "Target for the whole pipeline."))
def pipeline(
    log_dir: Path | None, model: str | None, as_json: bool, assumptions: Assumptions, **steps: Any
) -> None:
    """Check a chain of calls against its latency target."""
    source = None
    check_model(model, log_dir)
    if log_dir:
        call_ms = measure(log_dir, assumptions, model=model).call_ms
        if call_ms is None:
            raise InputError(f"the log in {log_dir} holds no served request to time")
        assumptions = msgspec.structs.replace(assumptions, slm_call_ms=call_ms)
        source = "A model call's time is measured: the log's median and 95th percentile."
    result = estimate_pipeline(assumptions=assumptions, **steps)
    headline = (
        f"{number(result.low_ms)}–{number(result.high_ms)} ms: "
        f"{'within' if result.within_target else 'over'} the {number(result.target_ms)} ms target."
    )
    used = assumed(assumptions, "slm_call_ms", "graph_op_ms", "target_ms")
    show(result, as_json, headline, [source], used, _CALL_KEYS if log_dir else ())


@budget.command(example="picker budget benchmark")
@json_option
@assumption_options()
def benchmark(as_json: bool, assumptions: Assumptions) -> int:
    """Recompute the published claims. Exits 1 if one fails."""
    claims = check_claims(assumptions)
    passed = sum(claim.holds for claim in claims)
    rows = ((c.claim, c.expected, c.computed, "pass" if c.holds else "FAIL") for c in claims)
    parts = [table(("Claim", "Expected", "Computed", ""), rows, figures=False)]
    result = {"ok": passed == len(claims), "claims": claims}
    show(result, as_json, f"{passed} of {len(claims)} claims hold.", parts)
    return int(passed < len(claims))


def _peak_kv(
    gpu_gb: float,
    weights_gb: float,
    assumptions: Assumptions,
    *,
    peak_kv: float | None,
    config: str | None,
    tokens: float | None,
    kv_bytes: float | None,
    log_dir: Path | None,
    model: str | None,
) -> tuple[float, KvSize | None, str | None]:
    """GB per user, its parts if a config gave them, and its source if the user did not give it."""
    check_model(model, log_dir)
    if peak_kv and not (config or tokens or kv_bytes or log_dir):
        return peak_kv, None, None
    derivable = bool(tokens) != bool(log_dir) if config else log_dir and not (tokens or kv_bytes)
    if peak_kv or not derivable:
        raise InputError(
            "peak KV is never guessed; give one of: --peak-kv GB, --config FILE with --tokens N, "
            "or --log DIR (with or without --config)"
        )
    length = f"{number(tokens or 0)} tokens"
    cache_tokens = None
    if log_dir:
        log = measure(log_dir, assumptions, model=model)
        tokens, cache_tokens = log.peak_kv_tokens, log.cache_tokens
        length = f"{number(tokens or 0)} tokens, the 99th percentile of the log's requests"
    if not tokens:
        raise InputError(f"the log in {log_dir} has no token counts; give --peak-kv")
    if config:
        size = size_model(config, tokens, kv_bytes)
        return size.peak_gb, size, f"Peak KV is derived from the config, at {length}: {_sum(size)}."
    if not cache_tokens:
        raise InputError(f"the log in {log_dir} has no pod's cache size; add --config FILE")
    peak_gb = peak_kv_from_cache(gpu_gb, weights_gb, tokens, cache_tokens, assumptions)
    source = f"Peak KV is {length}, as a share of the pods' {cache_tokens:,}-token cache."
    return peak_gb, None, source


def _sum(size: KvSize) -> str:
    terms = (
        (size.bytes_per_token, "bytes a token"),
        (size.window_bytes / 1e9, "GB in window layers"),
        (size.state_gb, "GB of recurrent state"),
    )
    return " + ".join(f"{number(amount)} {unit}" for amount, unit in terms if amount)


def _with_size(result: msgspec.Struct, size: KvSize | None) -> dict[str, Any]:
    return msgspec.structs.asdict(result) | {
        "kv_bytes_per_token": size.bytes_per_token if size else None,
        "kv_fixed_bytes": size.fixed_bytes if size else None,
    }
