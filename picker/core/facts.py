"""All that the router can be told about the pool, in no engine's own terms.

A pod is named by its `ip:port`. Further data-parallel ranks behind that port add `#rank`.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

# The engine's own hash of a block. It only ever links a block to its children and its removal.
EngineHash: TypeAlias = int | bytes

Tier: TypeAlias = Literal["cpu", "storage"]  # Where blocks are offloaded to.

MAX_GROUPS = 32  # A hybrid model's cache groups are numbered from 0, and below this.

Role: TypeAlias = Literal["prefill", "decode", "both"]


class PodAdded(Struct, frozen=True):
    pod: str


class PodPlaced(Struct, frozen=True):
    """What the pod is for. Until it is told, the router takes a pod to do both phases."""

    pod: str
    role: Role = "both"
    rank: int | None = None  # Set when its port serves several ranks, so a header must name it.


class AdaptersLoaded(Struct, frozen=True):
    """The adapters that the pod's metrics show in use, and how many it can hold at once."""

    pod: str
    names: frozenset[str]
    slots: int | None


class PodRemoved(Struct, frozen=True):
    pod: str


class ServedModel(Struct, frozen=True):
    """A model or an adapter that a pod serves."""

    name: str
    root: str | None = None  # Where the weights came from: a hub name, or a path on the pod.
    parent: str | None = None  # Set for an adapter: the base model's name.
    max_model_len: int | None = None  # The most tokens that the pod accepts in one request.
    engine: str | None = None  # The name of the pod's engine, unless that is the default one.


class ModelsListed(Struct, frozen=True):
    pod: str
    models: tuple[ServedModel, ...]


class PodMetrics(Struct, frozen=True, kw_only=True):
    """One scrape. A series that the pod lacks is None. Totals only grow, until a restart."""

    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    block_size: int | None = None  # Of the full-attention group, if there are several.
    cache_tokens: int | None = None
    prefix_caching: bool | None = None
    match_unit: int | None = None  # Set if hits can end within a block, at multiples of this.
    speculates: bool | None = None  # Whether it decodes speculatively.
    prompt_tokens_total: int | None = None
    output_tokens_total: int | None = None
    cache_query_tokens_total: int | None = None
    cache_hit_tokens_total: int | None = None
    prefill_s_total: float | None = None
    prefill_requests_total: int | None = None
    prefill_tokens_total: int | None = None  # Tokens computed, so without cached ones.
    preemptions_total: int | None = None
    process_start_time: float | None = None
    asleep: bool | None = None  # It has given up its GPU memory, and requests would hang.


class MetricsScraped(Struct, frozen=True):
    pod: str
    metrics: PodMetrics


class TokensStored(Struct, frozen=True):
    """Consecutive full blocks entered the pod's cache; the router derives their keys.

    On a hybrid pod, one block of a smaller size is a tail: the end of a prompt, within a block.
    """

    pod: str
    hashes: Sequence[EngineHash]
    parent: EngineHash | None  # None at the start of a prompt.
    tokens: bytes  # Native uint32, exactly `len(hashes) * block_size` of them.
    block_size: int
    adapter: str | None = None
    salt: str | None = None  # Only read at the start of a prompt; the chain carries it on.
    tier: Tier | None = None  # None is the main cache.
    # Set if the main cache is itself a sliding window. Then `tokens` may have more blocks than
    # there are `hashes`, which are those of the last blocks that a repeat of the prompt would use.
    window_tokens: int | None = None


class BlocksOffloaded(Struct, frozen=True):
    """Blocks that the pod has stored already were copied to a tier."""

    pod: str
    hashes: Sequence[EngineHash]
    tier: Tier


class KeysStored(Struct, frozen=True):
    """Blocks entered a simulated pod's cache, named by our keys, which serve as its hashes too."""

    pod: str
    keys: Sequence[int]
    block_size: int
    parent: int | None = None  # None at the start of a prompt.


class BlocksRemoved(Struct, frozen=True):
    """One copy of each block left the pod's cache."""

    pod: str
    hashes: Sequence[EngineHash]
    tier: Tier | Literal["window"] | None = None
    # Which window group. With no tier: a group of unknown kind, which may be the main one.
    group: int | None = None


class WindowStored(Struct, frozen=True):
    """Blocks that the pod has stored already entered a group that needs only recent tokens."""

    pod: str
    hashes: Sequence[EngineHash]
    block_size: int
    window_tokens: int  # 1 for a saved state, such as Mamba's.
    group: int = 0


class CacheIsHybrid(Struct, frozen=True):
    """The pod has attention groups beside the full one, and a hit needs them all."""

    pod: str
    has_unknown_group: bool = False  # One that no `WindowStored` describes.


class CacheCleared(Struct, frozen=True):
    """The pod reset its cache or restarted."""

    pod: str


class EventsLost(Struct, frozen=True):
    """Some of the pod's events are gone for good, so its confirmed blocks may have left."""

    pod: str


Fact: TypeAlias = (
    PodAdded
    | PodRemoved
    | PodPlaced
    | AdaptersLoaded
    | ModelsListed
    | MetricsScraped
    | TokensStored
    | KeysStored
    | BlocksOffloaded
    | BlocksRemoved
    | WindowStored
    | CacheIsHybrid
    | CacheCleared
    | EventsLost
)


def rank_name(address: str, rank: int | None) -> str:
    return f"{address}#{rank}" if rank else address


def address_of(pod: str) -> str:
    return pod.partition("#")[0]
