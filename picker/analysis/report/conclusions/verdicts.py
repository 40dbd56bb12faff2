"""Whether the user's assumptions hold. A default that they never chose gets no verdict."""

from msgspec.structs import replace

from picker.analysis.calculators import choose, estimate_concurrency, flattened
from picker.analysis.report.options import Options
from picker.analysis.report.schema import MIN_REQUESTS, Check, Report

# An assumption is a round number, so it holds when the measurement comes this close.
_TOLERANCE = 0.1


def judge(report: Report, options: Options) -> list[Check]:
    assumed = _assumed(options)
    has_enough = report.outcomes.served >= MIN_REQUESTS
    checks = []
    for check in report.checks:
        # Without the pods' cache size, peak KV stays in tokens, and a budget is in GB.
        value = (
            None if (check.name, check.unit) == ("peak_kv", "tokens") else assumed.get(check.name)
        )
        holds = None
        if has_enough and value is not None and check.measured is not None:
            holds = _holds(check.name, value, check.measured)
        checks.append(replace(check, assumed=value, holds=holds))
    return checks


def _holds(name: str, assumed: float, measured: float) -> bool:
    """An assumption fails only in the direction that would spoil a plan made with it."""
    if name == "latency_budget":
        return measured <= assumed
    if name == "peak_kv":
        return measured <= assumed * (1 + _TOLERANCE)
    return measured >= assumed * (1 - _TOLERANCE)


def _assumed(options: Options) -> dict[str, float | None]:
    assumptions, memory = options.assumptions, options.memory
    values = flattened(assumptions)

    def stated(start: str, end: str = "") -> float | None:
        """The value that the user set for such a key, if they set exactly one."""
        keys = [key for key in assumptions.stated if key.startswith(start) and key.endswith(end)]
        return values[keys[0]] if len(keys) == 1 else None

    factor, speedup = stated("workloads.", ".factor"), stated("workloads.", ".prefill_speedup")
    if options.workload is not None:
        workload = assumptions.workloads[
            choose("workload", options.workload, assumptions.workloads)
        ]
        factor, speedup = workload.factor, workload.prefill_speedup
    # A model size is given to count GPUs, which is no claim about its speed.
    sizes = "model_sizes."
    if options.hardware.model_size is not None:
        sizes += f"{choose('model size', options.hardware.model_size, assumptions.model_sizes)}."
    assumed = {
        "savings_factor": factor,
        "prefill_speedup": speedup,
        "replica_rps": stated(sizes, ".replica_rps"),
        "shared_share": options.shared_share,
        "cache_tokens": stated("cache_tokens"),
        "latency_budget": stated("target_ms"),
    }
    if memory:
        budget = (memory.gpu_gb, memory.weights_gb, memory.peak_kv_gb)
        assumed["peak_kv"] = memory.peak_kv_gb
        assumed["concurrency"] = estimate_concurrency(*budget, assumptions).users
    return assumed
