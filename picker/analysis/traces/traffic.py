"""Traffic without text, to be turned into block keys for the simulator or into real prompts.

A prompt is a sequence of segments, and two prompts share a prefix for as long as their segments
have the same ids. Requests come at their own times, unless a `ClosedLoop` has each wait for the
answer before it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from picker.errors import InputError

ENGINE_BLOCK_SIZE = 16  # vLLM's default
DEFAULT_OUTPUT_TOKENS = 200  # where a trace does not tell

_KEY_MASK = (1 << 62) - 1
_MAX_MEAN_BLOCKS = 160
_MIN_DELIVERED_SHARE = 0.9


class Segment(NamedTuple):
    """The first `tokens` tokens of the content that `id` names."""

    id: int
    tokens: int


class Request(NamedTuple):
    arrival_s: float
    segments: tuple[Segment, ...]
    output_tokens: int
    reply_id: int | None = None  # the output's content, where a later prompt quotes it
    streamed: bool = True
    conversation: int | None = None  # the session that it is a turn of, where the trace says
    think_s: float = 0.0  # from the end of its conversation's last answer, for a closed loop

    @property
    def prompt_tokens(self) -> int:
        return sum([segment.tokens for segment in self.segments])


class PodPlan(NamedTuple):
    slowdown: float = 1.0
    joins_s: float = 0.0


class ClosedLoop(NamedTuple):
    """So many clients play a workload's conversations, turn by turn, for so long."""

    clients: int
    duration_s: float
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests, and the fleet that they are sent to."""

    name: str
    requests: list[Request]  # by arrival
    pods: tuple[PodPlan, ...]
    scored_from_s: float = 0.0  # earlier requests only warm the caches
    block_size: int = 250  # for a simulation; a live pod has its own
    ttft_slo_s: float = 2.0
    closed_loop: ClosedLoop | None = None

    def first(self, count: int) -> "Workload":
        requests = self.requests[:count]
        if len(requests) == len(self.requests):
            return self
        kept = requests[-1].arrival_s / (self.requests[-1].arrival_s or 1.0)
        return replace(self, requests=requests, scored_from_s=self.scored_from_s * kept)

    @property
    def rate_rps(self) -> float | None:
        span_s = self.requests[-1].arrival_s
        return len(self.requests) / span_s if span_s > 0 else None

    @property
    def scored_requests(self) -> int:
        return sum(request.arrival_s >= self.scored_from_s for request in self.requests)

    @property
    def scored_s(self) -> float:
        return self.requests[-1].arrival_s - self.scored_from_s

    @property
    def delivered_rps(self) -> float | None:
        """The rate of the scored requests, which can fall short of the one asked for."""
        return self.scored_requests / self.scored_s if self.scored_s > 0 else None

    def delivery_notes(self, asked_rps: float | None) -> list[str]:
        """A note if the scored requests come too slowly, as when chats take long to ramp up."""
        delivered = self.delivered_rps
        if not asked_rps or delivered is None or delivered >= _MIN_DELIVERED_SHARE * asked_rps:
            return []
        return [
            f"the scored part of the run delivered {delivered:.3g} requests a second, "
            f"not the full {asked_rps:.3g}"
        ]

    def on_pods(self, count: int) -> "Workload":
        """The same requests on another number of pods, with the same mix of plans."""
        plans = tuple(self.pods[index * len(self.pods) // count] for index in range(count))
        return replace(self, pods=plans)

    def warmed_for(self, share: float) -> "Workload":
        return replace(self, scored_from_s=share * self.requests[-1].arrival_s)

    def unstreamed(self) -> "Workload":
        return replace(self, requests=[r._replace(streamed=False) for r in self.requests])

    def at_rate(self, rate_rps: float) -> "Workload":
        """The same requests on a stretched clock. Meant for traces: generators take a rate."""
        span_s = self.requests[-1].arrival_s
        if span_s <= 0:
            raise InputError(f"{self.name} has no rate to change: all its requests come at once")
        stretch = len(self.requests) / rate_rps / span_s
        return replace(
            self,
            requests=[r._replace(arrival_s=r.arrival_s * stretch) for r in self.requests],
            pods=tuple(pod._replace(joins_s=pod.joins_s * stretch) for pod in self.pods),
            scored_from_s=self.scored_from_s * stretch,
        )


def with_reply(request: Request) -> tuple[Segment, ...]:
    if request.reply_id is None:
        return request.segments
    return (*request.segments, Segment(request.reply_id, request.output_tokens))


def leading(segments: tuple[Segment, ...], tokens: int) -> tuple[Segment, ...]:
    """The segments that make up the first `tokens` tokens."""
    kept = []
    for segment in segments:
        if tokens <= 0:
            break
        kept.append(segment if segment.tokens <= tokens else Segment(segment.id, tokens))
        tokens -= segment.tokens
    return tuple(kept)


def coarse_block_size(block_size: int, requests: list[Request]) -> int:
    """A multiple of the block size that is quick to simulate and costs under a point of hits."""
    mean_tokens = sum(request.prompt_tokens for request in requests) / len(requests)
    while mean_tokens > _MAX_MEAN_BLOCKS * block_size:
        block_size *= 2
    return block_size


def block_keys(request: Request, block_size: int) -> list[int]:
    """A key below 2**63 for each full block, equal where all content up to its end is equal.

    The prompt's are the first `prompt_tokens // block_size`; any more are filled by the reply.
    """
    keys: list[int] = []
    chain = start = 0
    for content, tokens in with_reply(request):
        chain = hash((chain, content, start)) & _KEY_MASK  # integers hash alike in every process
        start += tokens
        keys += range(chain + len(keys), chain + start // block_size)
    return keys


class Ceilings(NamedTuple):
    infinite: float
    pooled: float


def ceilings(
    requests: Iterable[Request], *, block_size: int, pooled_tokens: int, scored_from_s: float = 0.0
) -> Ceilings:
    """Shares of prompt tokens hit in an unlimited cache, and in one LRU of `pooled_tokens`.

    Requests take no time here, and hold no blocks but their cacheable ones.
    """
    capacity = pooled_tokens // block_size
    seen: set[int] = set()
    pool: OrderedDict[int, None] = OrderedDict()
    total_tokens = infinite_blocks = pooled_blocks = 0
    for request in requests:
        keys = block_keys(request, block_size)
        if request.arrival_s >= scored_from_s:
            prompt_tokens = request.prompt_tokens
            usable = keys[: (prompt_tokens - 1) // block_size]
            total_tokens += prompt_tokens
            # Tails leave before heads, so whatever is held of a prompt is a prefix of it.
            infinite_blocks += len(seen.intersection(usable))
            pooled_blocks += sum(map(pool.__contains__, usable))
        seen.update(keys)
        for key in reversed(keys):
            pool[key] = None
            pool.move_to_end(key)
        for _ in range(len(pool) - capacity):
            pool.popitem(last=False)
    share = block_size / total_tokens if total_tokens else 0.0
    return Ceilings(infinite_blocks * share, pooled_blocks * share)
