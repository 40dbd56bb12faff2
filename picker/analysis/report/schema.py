"""What a report holds. `picker report --json` prints it as it is.

docs/reference/report.md names each key, and a test holds the two together.

Rates are fractions and times are Unix seconds. None means that the log cannot tell. Clients chose
the names of models and tenants, so whatever shows one must keep it as text.
"""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from picker.analysis.calculators import ReplicaCost, miss_cut

# Fewer served requests are mostly cold misses, and support no finding, verdict or fleet size.
MIN_REQUESTS = 30
# Under this share of GPU work, a difference is noise and never becomes a replica.
NOISE_FACTOR = 0.02
# A model whose pods are in no snapshot for this long before the log's end has left the pool.
_GONE_AFTER_S = 300

Dimension: TypeAlias = Literal["model", "tenant", "pod", "hour"]
# `simulated` is a replay of what happened; `forecast` is a replay of what has not happened yet.
Basis: TypeAlias = Literal["measured", "simulated", "forecast"]


class Percentiles(Struct, frozen=True, kw_only=True):
    samples: int
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class HitRate(Struct, frozen=True, kw_only=True):
    """Shares of the prompt tokens that were served."""

    measured: float | None
    predicted: float | None
    baseline: float | None  # Simulated.
    ceiling: float | None  # With one cache that never evicts.
    available: float | None  # On the best pod, when each request came.
    source: Literal["responses", "snapshots"] | None  # Of `measured`.
    coverage: float  # The share of tokens whose response reported its cached tokens.
    engine: float | None = None  # By the pods' own counters, which count all their traffic.
    snapshot_coverage: float | None = None  # Tokens in those counters, over tokens in the log.

    @property
    def logged(self) -> float | None:
        return self.predicted if self.measured is None else self.measured

    def less(self, gain: float) -> float | None:
        """The logged rate without this gain."""
        return None if self.logged is None else min(1.0, max(0.0, self.logged - gain))


class Misses(Struct, frozen=True, kw_only=True):
    """Missed tokens by cause. The four add up to every missed token.

    Misses count as new where the log cannot show otherwise: those of an unread prompt, those of a
    batch, and those after a prompt's last shared hash if no pod was ever seen to hold them.
    """

    new_content: int
    evicted: int
    load_tradeoff: int  # Another pod held them.
    wrong_index: int


class Outcomes(Struct, frozen=True, kw_only=True):
    """Requests. Only the served ones count towards hit rates and latencies."""

    served: int
    failed: int
    cancelled: int
    rejected: int


class SharingStop(Struct, frozen=True, kw_only=True):
    """Prompts that first differ from every earlier one somewhere in this span of tokens."""

    from_token: int
    to_token: int
    request_share: float
    unshared_tokens: int  # All that follows in those prompts.


class Sharing(Struct, frozen=True, kw_only=True):
    stop: SharingStop | None  # The one that most unshared tokens follow.
    stops: list[SharingStop]  # The costliest few, by position.
    mean_shared_tokens: float | None
    mean_unique_tokens: float | None
    blind_share: float | None  # Of tokens, routed with no prompt to match.
    text_share: float | None  # Of tokens, matched by text and so without KV events.


class Traffic(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    output_tokens: int
    mean_rps: float | None
    peak_rps: float | None
    mean_tokens: float | None  # Prompt and output, per request.
    kv_tokens: Percentiles | None  # A request's peak in the KV cache: prompt and output.
    ttft_s: Percentiles | None
    tpot_s: Percentiles | None
    duration_s: Percentiles | None


class Pod(Struct, frozen=True, kw_only=True):
    endpoint: str
    cache_tokens: int | None
    block_size: int | None
    hears_events: bool | None
    prefix_caching: bool | None
    counter_resets: int
    gpu: str | None = None
    gpus: float | None = None


class Fleet(Struct, frozen=True, kw_only=True):
    pods_at_start: int | None
    pods_at_end: int | None
    cache_tokens: int | None  # Of the median pod.
    pods: list[Pod]
    # Still running and paid for, and not among the pods counted above.
    cordoned_at_start: int = 0
    cordoned_at_end: int = 0
    # By the snapshots, which also count pods that could take no request just then.
    running_at_start: int | None = None
    running_at_end: int | None = None
    last_snapshot: float | None = None
    # Known where all the pods that say agree.
    gpu: str | None = None
    gpus_per_replica: float | None = None

    @property
    def removed(self) -> int | None:
        """How far the pool shrank, as far as both the requests and the snapshots show it."""
        if self.pods_at_start is None or self.pods_at_end is None:
            return None
        fall = self.pods_at_start + self.cordoned_at_start - self.pods_at_end - self.cordoned_at_end
        if self.running_at_start is not None and self.running_at_end is not None:
            fall = min(fall, self.running_at_start - self.running_at_end)
        return max(0, fall)


class Savings(Struct, frozen=True, kw_only=True):
    """Against the baseline balancer, on the same requests. All simulated but `replicas_removed`."""

    factor: float | None = None  # The share of all GPU work, decode included.
    factor_low: float | None = None
    factor_high: float | None = None
    prefill_factor: float | None = None
    miss_cut: float | None = None
    ttft_cut: float | None = None  # Of the median.
    duration_cut: float | None = None
    # First line: work avoided, over the whole log.
    prefill_tokens_avoided: int | None = None
    prefill_s_avoided: float | None = None  # Seconds of one replica, if its speed is known.
    gpu_hours_avoided: float | None = None
    baseline_work_s: float | None = None  # All the work that `factor` is a share of.
    # Second line: what could go at the same latency target, on routing's account alone.
    replicas_freed: int | None = None
    replicas_freed_low: int | None = None
    replicas_freed_high: int | None = None
    replicas_not_bought: int | None = None  # Those of `replicas_freed` that do not run today.
    caveat: str | None = None  # Why `replicas_freed` is unknown or held at 0, and then a remedy.
    gpus_freed: float | None = None
    hourly_savings_usd: float | None = None  # Less the router's cost, so it can be negative.
    # These are for a year, and need a log that covers a day.
    annual_replica_hours: float | None = None
    annual_gpu_hours: float | None = None
    router_cost_usd: float | None = None
    annual_savings_usd: float | None = None  # Less `router_cost_usd`.
    annual_kwh: float | None = None
    co2_tonnes: float | None = None
    # Third line: how far the pool shrank during the log. None in a forecast.
    replicas_removed: int | None = None

    @property
    def work_alone(self) -> "Savings":
        """What remains of the savings of a fleet that no longer runs."""
        kept = ("factor", "prefill_tokens_avoided", "prefill_s_avoided", "baseline_work_s")
        return Savings(**{name: getattr(self, name) for name in kept})

    def between(self, hit_before: float | None, hit_after: float | None) -> "Savings":
        """With the miss cut that a reader would work out from these two hit rates."""
        if hit_before is None or hit_after is None or hit_before >= 1:
            return self
        # A rate can be too small for a calculator's input.
        return replace(self, miss_cut=miss_cut(round(hit_before, 9), round(hit_after, 9)))


class Live(Struct, frozen=True, kw_only=True):
    """The estimates against round robin that the server logged, added up. Grafana shows these."""

    requests: int
    baseline_hit_rate: float | None
    factor: float | None
    prefill_s_avoided: float
    gpu_hours_avoided: float | None = None
    avoided_usd: float | None = None  # The worth of that time, whether or not a replica can go.


class Forecast(Struct, frozen=True, kw_only=True):
    """What `cost` would give on traffic that it did not route. Simulated, and not yet saved."""

    hit_rate: float | None  # On today's pods.
    pods: int | None  # The fewest that hold the target.
    hit_rate_on_fewest: float | None
    savings: Savings


class Trial(Struct, frozen=True, kw_only=True):
    """The peak, with headroom, replayed on one size of fleet."""

    policy: str
    pods: int
    hit_rate: float | None
    ttft_p90_s: float | None
    tpot_p90_s: float | None
    holds: bool


class Need(Struct, frozen=True, kw_only=True):
    """The fewest pods that hold the target under one policy. None if no size that was tried did."""

    policy: str
    pods: int | None
    low: int | None
    high: int | None
    hit_rate: float | None  # On that many pods, at the logged rate.


class Retiree(Struct, frozen=True, kw_only=True):
    endpoint: str
    requests: int
    sole_hit_tokens: int  # Hits of late that no other pod could have given.


class Sizing(Struct, frozen=True, kw_only=True):
    """Simulated, from the log's peak."""

    pods: int  # In the pool at the peak.
    peak_start: float
    peak_rps: float
    headroom: float  # The peak is replayed this many times as fast.
    ttft_slo_s: float
    tpot_slo_s: float
    target_source: str
    baseline: Need
    routed: Need  # Under the log's policy, or under `cost` where the report has a forecast.
    advised_pods: int | None  # What to run under that policy. Never fewer than `routed.pods`.
    spare_replicas: int | None  # What the baseline could shed too.
    trials: list[Trial]
    cheapest_to_lose: list[Retiree]


class Replay(Struct, frozen=True, kw_only=True):
    """How the simulated figures were made."""

    requests: int
    windows: int
    whole_log: bool
    method: str
    profile: str  # Where the pod model's constants came from.
    hit_rate: float | None  # Of the log's own policy: compare it with `logged_hit_rate`.
    logged_hit_rate: float | None


class Check(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    unit: str  # "share" for a fraction; else a word to print after the number.
    assumed: float | None = None  # None unless the user made the assumption.
    measured: float | None
    low: float | None = None
    high: float | None = None
    holds: bool | None = None
    basis: Basis = "measured"
    detail: str  # What was compared, or what is missing.


class Finding(Struct, frozen=True, kw_only=True):
    cause: str
    problem: str
    fix: str
    model: str | None = None  # Set among the findings of several models.


class Group(Struct, frozen=True, kw_only=True):
    name: str | None  # None for requests that have none.
    requests: int
    prompt_tokens: int
    hit_rate: HitRate
    misses: Misses
    factor: float | None  # Simulated.
    ttft_p50_s: float | None
    ttft_p90_s: float | None


class Moment(Struct, frozen=True, kw_only=True):
    """One of up to 120 equal spans of the log."""

    time: float
    rps: float = 0.0
    measured: float | None = None
    predicted: float | None = None
    ceiling: float | None = None
    ttft_p50_s: float | None = None
    ttft_p90_s: float | None = None
    pods: int | None = None


class Pricing(ReplicaCost, frozen=True, kw_only=True):
    """The inputs of a report's dollars and CO₂, and the presets that the user named."""

    model_size: str | None = None
    workload: str | None = None
    router_hourly_usd: float | None = None


class Summary(Struct, frozen=True, kw_only=True):
    """One sentence each."""

    happened: str
    worth: str
    next_step: str


class Report(Struct, frozen=True, kw_only=True):
    """The report on one model's fleet, or the totals over the several in `models`."""

    summary: Summary | None = None
    missing: list[str] = []  # Why a figure of the savings is unknown, and how to get it.
    model: str | None = None
    shares_pods_with: list[str] = []  # Models that --model left out, and that these pods serve.
    requests: int
    skipped_lines: int
    start: float
    end: float
    covered_s: float  # How much of a daily cycle the savings rest on, up to a day.
    policy: str  # The latest that the log has much of; "shadow" when we only watched.
    baseline: str
    router_replicas: int
    outcomes: Outcomes
    hit_rate: HitRate
    misses: Misses
    sharing: Sharing
    findings: list[Finding] = []
    savings: Savings  # Already made.
    live: Live | None = None  # None for a log from a picker that wrote no estimates.
    forecast: Forecast | None = None  # For a log that `cost` did not route.
    sizing: Sizing | None = None
    replay: Replay | None = None
    checks: list[Check] = []
    pricing: Pricing = Pricing()
    traffic: Traffic
    fleet: Fleet
    by: Dimension | None
    groups: list[Group]  # Empty without `by`.
    series: list[Moment]
    notes: list[str]  # What the log cannot tell, and what was assumed in its place.
    models: "list[Report]" = []  # Empty for a log of one fleet. The busiest comes first.

    @property
    def outlook(self) -> Savings:
        """The savings that the report leads with: the forecast's, if it has one."""
        return self.forecast.savings if self.forecast else self.savings

    @property
    def running_models(self) -> "list[Report]":
        cutoff = min(self.end, self.fleet.last_snapshot or 0) - _GONE_AFTER_S
        return [m for m in self.models if max(m.end, m.fleet.last_snapshot or cutoff) >= cutoff]

    def shares(self, *, of_forecast: bool) -> "list[tuple[Report, Savings]]":
        """Each fleet that has a part in the savings, with that part."""
        fleets = self.running_models if self.models else [self]
        if of_forecast:
            return [(each, each.forecast.savings) for each in fleets if each.forecast]
        gone = [(each, each.savings.work_alone) for each in self.models if each not in fleets]
        return [(each, each.savings) for each in fleets] + gone

    def hit_rates(self, *, of_forecast: bool) -> tuple[float | None, float | None]:
        """Without routing, and with it. One of the two is simulated."""
        if of_forecast and self.forecast:
            return self.hit_rate.logged, self.forecast.hit_rate
        return self.hit_rate.baseline, self.hit_rate.logged
