"""KV memory and latency budgets, after Alcaraz and Julien's KV-cache latency budgeter."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Literal

from msgspec import Struct

from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.numbers import (
    AT_LEAST_ONE,
    COUNT_OR_NONE,
    NOT_NEGATIVE,
    POSITIVE,
    choose,
    exact,
    plain,
)
from picker.errors import InputError

Verdict = Literal["kv_compression", "weight_quantization", "tie"]

_TRAVERSAL = re.compile("cypher|gremlin|travers", re.IGNORECASE)
_VERDICTS = {
    "kv_compression": "Compressing the KV cache fits more users than quantising the weights.",
    "weight_quantization": "Quantising the weights fits more users than compressing the KV cache.",
    "tie": "Neither change fits more users than the other.",
}
_PUBLISHED_SETTINGS = {
    "pagerank": "on an A100",
    "louvain": "over NetworkX",
    "pagerank-multi-gpu": "over 100 Spark nodes",
    "betweenness": "on LiveJournal",
}


class Concurrency(Struct, frozen=True):
    users: int
    kv_memory_gb: float
    peak_kv_gb: float


class KvCompression(Struct, frozen=True):
    baseline_users: int
    weight_quant_users: int
    kv_compression_users: int
    verdict: Verdict
    peak_kv_gb: float

    @property
    def verdict_sentence(self) -> str:
        return _VERDICTS[self.verdict]


class Speedup(Struct, frozen=True):
    algorithm: str
    speedup: float
    gpu_seconds: float  # with the transfer
    transfer_seconds: float
    effective_speedup: float

    @property
    def published_setting(self) -> str | None:
        return _PUBLISHED_SETTINGS.get(self.algorithm)

    @property
    def caveat(self) -> str:
        if self.effective_speedup < 1:
            return "Loading the graph costs more than the GPU saves. Keep the graph in GPU memory."
        return "The published figure holds for analytics on a graph that is already in GPU memory."


class Pipeline(Struct, frozen=True):
    low_ms: float
    high_ms: float
    within_target: bool
    target_ms: float


class Memento(Struct, frozen=True):
    recipe: tuple[str, ...] = (
        "Fine-tune the model in two stages, on 228,000 reasoning traces.",
        "The tuned model summarises each block of its reasoning and then masks the block, "
        "so its KV can be freed while the answer is still being written.",
    )
    how_to_measure: tuple[str, ...] = (
        "Log typical traffic before the change and after it, with `picker serve --decision-log`.",
        "Run `picker report` on each log and compare peak KV per user. The log counts tokens "
        "written, masked ones too, so confirm the fall in the pods' own KV usage.",
        "Divide before by after, and give that to `picker budget kv-compress --kv-factor`.",
    )
    note: str = "The reduction factor is unpublished, so none is stated or assumed here."
    reduction_factor: None = None


def estimate_concurrency(
    gpu_gb: float, weights_gb: float, peak_kv_gb: float, assumptions: Assumptions = DEFAULTS
) -> Concurrency:
    """How many users fit in GPU memory. A user is one request in flight."""
    memory = _kv_memory_gb(gpu_gb, weights_gb, assumptions)
    users = math.floor(memory / POSITIVE.check("peak KV", peak_kv_gb))
    return Concurrency(users, float(memory), peak_kv_gb)


def peak_kv_from_cache(
    gpu_gb: float, weights_gb: float, tokens: float, cache_tokens: int, assumptions: Assumptions
) -> float:
    """The GB that `tokens` take on a pod with this memory, whose cache holds `cache_tokens`."""
    memory = _kv_memory_gb(gpu_gb, weights_gb, assumptions)
    # Rounded down to a byte, so that a cache of exactly n requests holds n.
    return max(1, math.floor(memory * exact(tokens) / cache_tokens * 10**9)) / 10**9


def compare_compression(
    gpu_gb: float,
    weights_gb: float,
    peak_kv_gb: float,
    kv_factor: float,
    assumptions: Assumptions = DEFAULTS,
    state_gb: float = 0,
) -> KvCompression:
    """`state_gb` is the recurrent layers' part of the peak, which KV compression leaves alone."""
    memory = _kv_memory_gb(gpu_gb, weights_gb, assumptions)
    peak = POSITIVE.check("peak KV", peak_kv_gb)
    weights_freed = exact(weights_gb) * (1 - 1 / exact(assumptions.weight_factor))
    quantised = math.floor((memory + weights_freed) / peak)
    state = NOT_NEGATIVE.check("the recurrent state", state_gb)
    if state > peak:
        raise InputError("the recurrent state is a part of peak KV, and cannot be more")
    shrunk = state + (peak - state) / AT_LEAST_ONE.check("the KV factor", kv_factor)
    compressed = math.floor(memory / shrunk)
    verdict: Verdict = "kv_compression" if compressed > quantised else "weight_quantization"
    if compressed == quantised:
        verdict = "tie"
    return KvCompression(math.floor(memory / peak), quantised, compressed, verdict, peak_kv_gb)


def graph_speedup(
    algorithm: str,
    cpu_seconds: float,
    transfer_seconds: float = 0,
    assumptions: Assumptions = DEFAULTS,
) -> Speedup:
    if _TRAVERSAL.search(algorithm):
        raise InputError(
            "Cypher and Gremlin traversals get no GPU speed-up; the figures hold only for "
            f"analytics on a graph in GPU memory: {', '.join(assumptions.graph_speedups)}"
        )
    algorithm = choose("algorithm", algorithm, assumptions.graph_speedups)
    speedup = assumptions.graph_speedups[algorithm]
    cpu = POSITIVE.check("CPU seconds", cpu_seconds)
    gpu = cpu / exact(speedup) + NOT_NEGATIVE.check("transfer seconds", transfer_seconds)
    return Speedup(algorithm, speedup, float(gpu), transfer_seconds, float(cpu / gpu))


def estimate_pipeline(
    slm_calls: float, graph_ops: float, parallel: float = 1, assumptions: Assumptions = DEFAULTS
) -> Pipeline:
    calls = COUNT_OR_NONE.check("model calls", slm_calls)
    operations = COUNT_OR_NONE.check("graph operations", graph_ops)
    if not calls + operations:
        raise InputError("a pipeline needs 1 or more model calls or graph operations")
    width = AT_LEAST_ONE.check("the parallel factor", parallel)
    if width > calls + operations:
        raise InputError(
            f"the parallel factor, {plain(parallel)}, is above the number of steps, "
            f"{plain(slm_calls + graph_ops)}"
        )
    call, operation = assumptions.slm_call_ms, assumptions.graph_op_ms
    low = (calls * exact(call.low) + operations * exact(operation.low)) / width
    high = (calls * exact(call.high) + operations * exact(operation.high)) / width
    target_ms = assumptions.target_ms
    return Pipeline(float(low), float(high), high <= exact(target_ms), target_ms)


def _kv_memory_gb(gpu_gb: float, weights_gb: float, assumptions: Assumptions) -> Fraction:
    gpu, weights = POSITIVE.check("GPU memory", gpu_gb), POSITIVE.check("weights", weights_gb)
    memory = gpu - weights - exact(assumptions.overhead_gb)
    if memory <= 0:
        raise InputError(
            f"the weights do not fit: {plain(weights_gb)} GB and "
            f"{plain(assumptions.overhead_gb)} GB of overhead leave nothing of "
            f"{plain(gpu_gb)} GB for KV; give the memory of all the GPUs in one replica"
        )
    return memory


class Claim(Struct, frozen=True):
    claim: str
    expected: str
    computed: str
    holds: bool


def check_claims(assumptions: Assumptions) -> list[Claim]:
    """The budgeter's published claims, recomputed with the assumptions in force."""

    def users(weights_gb: float, peak_kv_gb: float) -> str:
        return f"{estimate_concurrency(80, weights_gb, peak_kv_gb, assumptions).users} users"

    def comparison() -> str:
        result = compare_compression(80, 16, 8, 2, assumptions)
        return f"{result.kv_compression_users} to {result.weight_quant_users}, {result.verdict}"

    def speedup(algorithm: str) -> Callable[[], str]:
        return lambda: f"{graph_speedup(algorithm, 4, 0, assumptions).effective_speedup:g}×"

    def five_calls() -> str:
        result = estimate_pipeline(5, 2, 1, assumptions)
        verdict = "within" if result.within_target else "over"
        return f"{plain(result.low_ms)}–{plain(result.high_ms)} ms, {verdict} target"

    workflow = "within" if assumptions.workflow_ms.high <= assumptions.target_ms else "over"
    memento = str(Memento().reduction_factor or "no figure")
    claims: list[tuple[str, str, Callable[[], str]]] = [
        ("80 GB, 16 GB of weights, 8 GB of KV each", "7 users", lambda: users(16, 8)),
        ("Halving the weights", "8 users", lambda: users(8, 8)),
        ("Halving the KV", "15 users", lambda: users(16, 4)),
        ("KV compression beats quantising", "15 to 8, kv_compression", comparison),
        ("MEMENTO's factor is left to measure", "no figure", lambda: memento),
        ("PageRank on a GPU", "137×", speedup("pagerank")),
        ("Louvain on a GPU", "125×", speedup("louvain")),
        ("PageRank on several GPUs", "80×", speedup("pagerank-multi-gpu")),
        ("Betweenness on a GPU", "485×", speedup("betweenness")),
        ("A Cypher traversal on a GPU", "refused", speedup("cypher")),
        ("Five calls and two graph operations", "260–1100 ms, within target", five_calls),
        ("A workflow against its target", "within", lambda: workflow),
    ]
    return [_check(*claim) for claim in claims]


def _check(claim: str, expected: str, compute: Callable[[], str]) -> Claim:
    try:
        computed = compute()
    except InputError:
        computed = "refused"
    return Claim(claim, expected, computed, computed == expected)
