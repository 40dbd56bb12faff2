"""The stored formats. docs/reference/decision-log.md describes each field.

Users keep these files. A field may be added with a default; none may be renamed, removed or given
another meaning without a new version and a reader for the old one.
"""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from picker.core import rank_name

FORMAT_VERSION = 1
DECISION_SUFFIX = ".jsonl"
SNAPSHOT_SUFFIX = ".fleet"

_UnixTime = Annotated[float, Meta(ge=0, le=32_503_680_000)]  # Up to the year 3000.


class CandidateRecord(Struct, frozen=True, kw_only=True):
    """One scored pod: its cost, terms and inputs."""

    endpoint: str
    cost_s: float
    # Open maps: which terms and inputs there are belongs to the rule's version, not the format's.
    terms: dict[str, float]
    inputs: dict[str, int | float]
    metrics_age_s: float | None = None


class RuleRecord(Struct, frozen=True, kw_only=True):
    """The cost formula's version, and the inputs that all pods share.

    With the queue on, the input `diverted` is 1 if a cheaper pod had no room.
    """

    version: int
    inputs: dict[str, int | float]


class SpillRecord(Struct, frozen=True, kw_only=True):
    endpoint: str
    lost_tokens: int


class LiveRecord(Struct, frozen=True, kw_only=True):
    """What a request gained over round robin, as estimated when it ended. Gains can be negative.

    The dashboards and the report both add these up, and so show the same live figures.
    """

    tokens: int  # Those that the engine looked up.
    gained_tokens: int = 0
    avoided_s: float = 0.0  # Of prefill, on one replica.
    baseline_s: float | None = None  # Round robin's prefill and decode, if the output is known.


class DecisionRecord(Struct, frozen=True, kw_only=True):
    """One line of the decision log: a request, where it went, why, and what came of it."""

    version: int
    id: str
    request_id: str | None = None
    time: _UnixTime
    replica: str | None = None
    tenant: str | None = None
    route: str | None = None
    model: str | None = None
    policy: str
    # None if the client left before a status came or, behind the built-in Envoy, before a
    # stream's first output. A client that leaves during its upload gets no record at all.
    status: int | None = None
    completed: bool | None = None
    streamed: bool | None = None
    endpoint: str | None = None
    would_pick: str | None = None
    reason: str
    spill: SpillRecord | None = None
    token_source: str | None = None
    token_fallback: str | None = None
    prompts: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    best_cached_tokens: int | None = None
    predicted_cached_tokens: int | None = None
    cached_tokens: int | None = None
    ttft_s: float | None = None
    duration_s: float | None = None
    pool_size: int | None = None
    rule: RuleRecord | None = None
    candidates: list[CandidateRecord] = []
    key_id: str | None = None
    prefix: list[str] | None = None
    # Left out unless their feature played a part.
    response_id: str | UnsetType | None = UNSET  # Its `response_digest`.
    rank: int | UnsetType | None = UNSET
    tier: str | UnsetType | None = UNSET
    estimate: str | UnsetType | None = UNSET
    prefill: CandidateRecord | UnsetType | None = UNSET
    requested_model: str | UnsetType | None = UNSET
    priority: int | UnsetType | None = UNSET
    queued_s: float | UnsetType | None = UNSET
    cache_wait_s: float | UnsetType | None = UNSET
    paced_s: float | UnsetType | None = UNSET
    refusal: str | UnsetType | None = UNSET
    error: str | UnsetType | None = UNSET
    samples: int | UnsetType | None = UNSET
    skips_cache: bool | UnsetType | None = UNSET
    engine_prompt_tokens: int | UnsetType | None = UNSET
    engine_cached_tokens: int | UnsetType | None = UNSET
    live: LiveRecord | UnsetType | None = UNSET

    @property
    def tokens_and_hit(self) -> tuple[int | None, int | None]:
        """The prompt tokens and cached tokens of all its sequences, as the engine counts them."""
        if not self.engine_prompt_tokens:
            return self.prompt_tokens, self.cached_tokens
        hit = self.engine_cached_tokens
        return self.engine_prompt_tokens, None if hit is UNSET else hit

    @property
    def is_unwatched(self) -> bool:
        """Whether it went to a pod through a gateway that shows no response, as NGINX does."""
        return self.endpoint is not None and self.status is None and self.completed is None

    @property
    def was_served(self) -> bool:
        """Whether a pod answered it well, as far as we could see."""
        return self.is_unwatched or (self.status == 200 and not self.error)

    @property
    def pod(self) -> str | None:
        """The endpoint and its rank, as candidates and snapshots name it."""
        return self.endpoint and rank_name(self.endpoint, self.rank or None)


class PodSnapshot(Struct, frozen=True, kw_only=True):
    endpoint: str
    cordoned: bool = False
    models: tuple[str, ...] = ()
    in_flight: int
    indexed_blocks: int
    hears_events: bool
    s_per_token: float
    metrics_age_s: float | None = None
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    block_size: int | None = None
    cache_tokens: int | None = None
    prefix_caching: bool | None = None
    match_unit: int | UnsetType | None = UNSET
    speculates: bool | UnsetType | None = UNSET
    prompt_tokens_total: int | None = None
    output_tokens_total: int | None = None
    cache_query_tokens_total: int | None = None
    cache_hit_tokens_total: int | None = None
    prefill_s_total: float | None = None
    prefill_requests_total: int | None = None
    prefill_tokens_total: int | None = None
    preemptions_total: int | None = None
    process_start_time: float | None = None
    asleep: bool | UnsetType | None = UNSET
    # Left out unless Kubernetes says. Ranks and ports that share a pod each have their share of its
    # GPUs, so a snapshot's `gpus` add up to the fleet's.
    gpu: str | UnsetType | None = UNSET  # Its type as labelled, such as NVIDIA-H200.
    gpus: Annotated[float, Meta(gt=0)] | UnsetType | None = UNSET


class FleetSnapshot(Struct, frozen=True, kw_only=True):
    version: int
    time: _UnixTime
    replica: str
    picker_version: str | None = None
    overload_threshold: int | None = None
    max_prefix_tokens: int | None = None
    # These three are left out unless they are set.
    ttft_slo_s: float | UnsetType | None = UNSET
    tpot_slo_s: float | UnsetType | None = UNSET
    admission_wait_s: float | UnsetType | None = UNSET
    cpu_s_total: float | None = None
    pods: list[PodSnapshot]
