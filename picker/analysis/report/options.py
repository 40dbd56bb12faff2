"""What the reader of a report can choose."""

from dataclasses import dataclass

from picker.analysis.calculators import DEFAULTS, Assumptions, Profile, shared_share
from picker.analysis.report.schema import Dimension

BASELINES = ("round-robin", "random", "least-requests", "prefix-hash")


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    gpu_gb: float
    weights_gb: float
    peak_kv_gb: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    baseline: str = "round-robin"
    by: Dimension | None = None
    replay_requests: int = 4000  # The most that one replay takes. With 0, nothing is simulated.
    profile: Profile | None = None  # None: fitted to the log.
    ttft_slo_s: float | None = None
    tpot_slo_s: float | None = None

    # What the calculators were told, to check against the log.
    assumptions: Assumptions = DEFAULTS
    gpu: str = "H100"
    model_size: str = "70B"
    workload: str = "chat"
    shared_share: float = shared_share(3000, 50)
    memory: MemoryBudget | None = None
    router_hourly_usd: float = 0.10  # Two cores, for a picker and its Envoy.
