"""The budgeter's published claims, recomputed with our formulas and the assumptions in force."""

from collections.abc import Callable

from msgspec import Struct

from picker._errors import InputError
from picker.analysis.calculators.assumptions import Assumptions
from picker.analysis.calculators.budget import (
    Memento,
    concurrency,
    graph_speedup,
    kv_compress,
    pipeline,
)
from picker.analysis.calculators.numbers import plain


class Claim(Struct, frozen=True):
    claim: str
    expected: str
    computed: str
    holds: bool


def check_claims(assumptions: Assumptions) -> list[Claim]:
    def users(weights_gb: float, peak_kv_gb: float) -> str:
        return f"{concurrency(80, weights_gb, peak_kv_gb, assumptions).users} users"

    def comparison() -> str:
        result = kv_compress(80, 16, 8, 2, assumptions)
        return f"{result.kv_compression_users} to {result.weight_quant_users}, {result.verdict}"

    def speedup(algorithm: str) -> Callable[[], str]:
        return lambda: f"{graph_speedup(algorithm, 4, 0, assumptions).effective_speedup:g}×"

    def five_calls() -> str:
        result = pipeline(5, 2, 1, assumptions)
        verdict = "within" if result.within_target else "over"
        return f"{plain(result.low_ms)}–{plain(result.high_ms)} ms, {verdict} target"

    def memento() -> str:
        return str(Memento().reduction_factor or "no figure")

    def workflow() -> str:
        return "within" if assumptions.workflow_ms.high <= assumptions.target_ms else "over"

    claims: list[tuple[str, str, Callable[[], str]]] = [
        ("80 GB, 16 GB of weights, 8 GB of KV each", "7 users", lambda: users(16, 8)),
        ("Halving the weights", "8 users", lambda: users(8, 8)),
        ("Halving the KV", "15 users", lambda: users(16, 4)),
        ("KV compression beats quantising", "15 to 8, kv_compression", comparison),
        ("MEMENTO's factor is left to measure", "no figure", memento),
        ("PageRank on a GPU", "137×", speedup("pagerank")),
        ("Louvain on a GPU", "125×", speedup("louvain")),
        ("PageRank on several GPUs", "80×", speedup("pagerank-multi-gpu")),
        ("Betweenness on a GPU", "485×", speedup("betweenness")),
        ("A Cypher traversal on a GPU", "refused", speedup("cypher")),
        ("Five calls and two graph operations", "260–1100 ms, within target", five_calls),
        ("A workflow against its target", "within", workflow),
    ]
    return [_check(*claim) for claim in claims]


def _check(claim: str, expected: str, compute: Callable[[], str]) -> Claim:
    try:
        computed = compute()
    except InputError:
        computed = "refused"
    return Claim(claim, expected, computed, computed == expected)
