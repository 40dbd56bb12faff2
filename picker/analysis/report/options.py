"""What the reader of a report can choose."""

from dataclasses import dataclass

from picker.analysis.calculators import (
    DEFAULTS,
    Assumptions,
    Hardware,
    Profile,
    choose,
    estimate_concurrency,
    replica_cost,
)
from picker.analysis.report.period import When
from picker.analysis.report.schema import Dimension
from picker.errors import InputError

BASELINES = ("round-robin", "random", "least-requests", "prefix-hash")
_NOTHING_SAID = Hardware()


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    gpu_gb: float
    weights_gb: float
    peak_kv_gb: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    # Which part of the log.
    since: When | None = None
    until: When | None = None
    models: tuple[str, ...] = ()  # Empty for all.

    baseline: str = "round-robin"
    by: Dimension | None = None
    replay_requests: int = 4000  # The most that one replay takes. With 0, nothing is simulated.
    profile: Profile | None = None  # None: fitted to the log.
    ttft_slo_s: float | None = None
    tpot_slo_s: float | None = None

    hardware: Hardware = _NOTHING_SAID
    router_hourly_usd: float = 0.10  # Two cores, for a picker and its Envoy.

    # What the user assumes, to check against the log.
    assumptions: Assumptions = DEFAULTS
    workload: str | None = None
    shared_share: float | None = None
    memory: MemoryBudget | None = None

    def check(self) -> None:
        """Raises `InputError` for a bad choice, so that it fails before the long work."""
        replica_cost(self.hardware, self.assumptions)
        if self.workload is not None:
            choose("workload", self.workload, self.assumptions.workloads)
        if memory := self.memory:
            sizes = (memory.gpu_gb, memory.weights_gb, memory.peak_kv_gb)
            estimate_concurrency(*sizes, self.assumptions)

    def period(self, now: float) -> tuple[float | None, float | None]:
        since, until = (when.at(now) if when else None for when in (self.since, self.until))
        if since is not None and until is not None and since >= until:
            raise InputError("--since must be earlier than --until")
        return since, until
