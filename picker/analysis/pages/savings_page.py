"""The Savings tab: the report's own figures where there is a log, and a plan for typed traffic.

The plan is a formula, which knows nothing of caches or latency. So it leaves the logged traffic to
the report, and frees no larger share of a fleet than the report found could go.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from picker.analysis.calculators import (
    AT_LEAST_ONE,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    Assumptions,
    Hardware,
    ReplicaCost,
    Savings,
    estimate_savings,
    find,
    plain,
    replica_cost,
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

_Typed = Mapping[str, str]

# The rows of the assumptions that a plan uses while no other is chosen.
_USUAL_SIZE, _USUAL_WORKLOAD = "70B", "chat"


def _fleet(gpu: str, size: str, workload: str, rps: int, tokens: int) -> dict[str, str | float]:
    return {"gpu": gpu, "model_size": size, "workload": workload, "rps": rps, "tokens": tokens}


_EXAMPLES = (
    Preset("Agent platform", "70B on H100, 100 req/s", _fleet("H100", "70B", "agentic", 100, 1024)),
    Preset("Support chat", "8B on L40S, 120 req/s", _fleet("L40S", "8B", "chat", 120, 2048)),
    Preset("Document search", "34B on A100, 25 req/s", _fleet("A100", "34B", "rag", 25, 4096)),
    Preset("Small pilot", "13B on A100, 14 req/s", _fleet("A100", "13B", "code", 14, 1024)),
)


@dataclass(frozen=True, slots=True)
class _Choices:
    form: Form
    hardware: Hardware
    workload: str | None
    cost: ReplicaCost


def savings_page(typed: _Typed, options: Options, report: Report | None) -> dict[str, Any]:
    fleet = chosen_fleet(typed, report)
    log = Measured(fleet) if fleet else None
    choices = _read(typed, options, fleet)
    form = choices.form
    form.model(report)
    usual_tokens = (log and log.tokens) or form.assumptions.reference_tokens
    tokens = (
        form.optional("tokens", "Tokens per request", POSITIVE, str(usual_tokens)) or usual_tokens
    )
    replicas = form.optional("replicas", "Or replicas today", COUNT)
    rps = form.optional("rps", "Peak requests a second", POSITIVE)

    least_kept = log.least_kept if log else Fraction(0)

    def estimate() -> Savings | None:
        if not (rps or replicas):
            return None
        return estimate_savings(
            cost=choices.cost,
            model_size=choices.hardware.model_size or _USUAL_SIZE,
            workload=choices.workload or _USUAL_WORKLOAD,
            rps=None if replicas else rps,
            replicas=replicas,
            tokens=tokens,
            assumptions=form.assumptions,
            least_kept=least_kept,
        )

    values = {"form": form, "presets": _EXAMPLES, "fleet": fleet, "least_kept": float(least_kept)}
    return values | {"result": form.attempt(estimate), "rps": rps, "tokens": tokens}


def chosen_options(typed: _Typed, options: Options) -> Options:
    """The options with the hardware and the assumptions that were typed on this tab."""
    choices = _read(typed, options, None)
    return replace(
        options,
        hardware=choices.hardware,
        workload=choices.workload,
        assumptions=choices.form.assumptions,
    )


def example_without_a_price(options: Options) -> dict[str, str]:
    """What the tab opens with where there is no log. The GPU is the user's to choose."""
    given = {"model_size": options.hardware.model_size, "workload": options.workload}
    return _EXAMPLES[0].typed | {"gpu": ""} | {k: v for k, v in given.items() if v}


def _read(typed: _Typed, options: Options, fleet: Report | None) -> _Choices:
    """Reads every field but the traffic's. A blank keeps what a flag or the log says."""
    given, assumptions = options.hardware, options.assumptions
    log = Measured(fleet) if fleet else None
    pod_gpu, pod_gpus = (fleet.fleet.gpu, fleet.fleet.gpus_per_replica) if fleet else (None, None)
    form = Form(typed, assumptions, _hints(log) if log else {})

    unchosen = replica_cost(given, assumptions, pod_gpu=pod_gpu)
    gpu = form.optional_choice(
        "gpu", "GPU", [*assumptions.gpu_hourly_usd], unchosen.gpu or "not chosen"
    )
    sizes, workloads = [*assumptions.model_sizes], [*assumptions.workloads]
    size = find(given.model_size or "", sizes)
    size = form.optional_choice("model_size", "Model size", sizes, size or "not chosen") or size
    workload = find(options.workload or "", workloads)
    workload = (
        form.optional_choice("workload", "Workload", workloads, workload or "not chosen")
        or workload
    )
    size_row = f"model_sizes.{size or _USUAL_SIZE}"
    workload_row = f"workloads.{workload or _USUAL_WORKLOAD}"
    if log:
        form.assumptions = _from_log(
            assumptions, log, None if size else size_row, None if workload else workload_row
        )

    # A flag's price was for the flag's GPU.
    is_other_gpu = gpu and unchosen.gpu and gpu != unchosen.gpu
    prices = (None, None) if is_other_gpu else (given.hourly_usd, given.replica_hourly_usd)
    blank = Hardware(
        gpu=gpu or given.gpu,
        model_size=size,
        gpus_per_replica=given.gpus_per_replica,
        hourly_usd=prices[0],
        replica_hourly_usd=prices[1],
    )
    cost = replica_cost(blank, assumptions, pod_gpu=pod_gpu, pod_gpus=pod_gpus)
    hourly = form.optional("hourly", "Dollars per GPU hour", POSITIVE, _text(cost.hourly_usd))
    gpus = form.optional("gpus", "GPUs per replica", COUNT, _text(cost.gpus_per_replica))
    whole = form.optional(
        "replica_hourly", "Or dollars per replica hour", POSITIVE, _text(prices[1])
    )
    hardware = Hardware(
        gpu=blank.gpu,
        model_size=size,
        gpus_per_replica=gpus or blank.gpus_per_replica,
        hourly_usd=hourly or blank.hourly_usd,
        replica_hourly_usd=whole or (None if hourly else blank.replica_hourly_usd),
    )
    # A value for a named row is also an assumption, which the saved file keeps.
    if hourly and gpu:
        form.assume({f"gpu_hourly_usd.{gpu}": str(hourly)})
    if gpus and size:
        form.assume({f"{size_row}.gpus_per_replica": str(gpus)})

    for setting in (
        ("factor", "Work saved, %", PERCENT, f"{workload_row}.factor"),
        ("replica_rps", "One replica’s rate", POSITIVE, f"{size_row}.replica_rps"),
        ("headroom", "Headroom, ×", AT_LEAST_ONE, "headroom"),
        ("hours", "Hours paid a year", POSITIVE, "hours_per_year"),
        ("speedup", "Speed-up on a hit, ×", AT_LEAST_ONE, f"{workload_row}.prefill_speedup"),
        ("hit_rate", "Requests that hit, %", PERCENT, "hit_rate"),
        *SPEEDS,
    ):
        form.assumption(*setting)
    co2 = form.optional(
        "co2", "Tonnes emitted per GPU year", NOT_NEGATIVE, _text(cost.co2_tonnes_per_gpu)
    )
    if co2 is not None:
        form.assume({"co2_tonnes_per_gpu": str(co2)})
    cost = replica_cost(hardware, form.assumptions, pod_gpu=pod_gpu, pod_gpus=pod_gpus)
    return _Choices(form, hardware, workload, cost)


def _hints(log: Measured) -> dict[str, str]:
    values = {
        "rps": log.peak_rps,
        "tokens": log.tokens,
        "replicas": log.pods,
        "factor": in_percent(log.factor),
        "replica_rps": log.replica_rps,
        "speedup": log.prefill_speedup,
        "output_tokens": log.output_tokens,
    }
    return labelled(from_log(values), "simulated", "factor", "replica_rps")


def _from_log(
    assumptions: Assumptions, log: Measured, size_row: str | None, workload_row: str | None
) -> Assumptions:
    """The assumptions with the log's values in the rows that the user has not chosen."""
    values: dict[str, float | None] = {"output_tokens": log.output_tokens}
    if size_row:
        values[f"{size_row}.replica_rps"] = log.replica_rps
    if workload_row:
        values[f"{workload_row}.factor"] = log.factor and round(max(0, log.factor), 3)
        values[f"{workload_row}.prefill_speedup"] = log.prefill_speedup and max(
            1, log.prefill_speedup
        )
    return with_log_values(assumptions, values)


def _text(value: float | None) -> str:
    return "" if value is None else plain(value)
