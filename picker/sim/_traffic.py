"""Open-loop traffic in the abstract, to be turned into block keys or into real text."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from picker._errors import InputError

_KEY_MASK = (1 << 62) - 1


class Segment(NamedTuple):
    """The first `tokens` tokens of the content that `id` names."""

    id: int
    tokens: int


class Request(NamedTuple):
    arrival_s: float
    segments: tuple[Segment, ...]
    output_tokens: int
    reply_id: int | None = None  # the output's content, where a later prompt quotes it

    @property
    def prompt_tokens(self) -> int:
        return sum([segment.tokens for segment in self.segments])


class PodPlan(NamedTuple):
    slowdown: float = 1.0
    joins_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    requests: list[Request]  # by arrival
    pods: tuple[PodPlan, ...]
    scored_from_s: float = 0.0  # earlier requests only warm the caches
    block_size: int = 250  # for a simulation; a live pod has its own
    ttft_slo_s: float = 2.0

    def first(self, count: int) -> "Workload":
        requests = self.requests[:count]
        if len(requests) == len(self.requests):
            return self
        kept = requests[-1].arrival_s / (self.requests[-1].arrival_s or 1.0)
        return replace(self, requests=requests, scored_from_s=self.scored_from_s * kept)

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


def block_keys(request: Request, block_size: int) -> list[int]:
    """A key below 2**63 for each full block, equal where all content up to its end is equal.

    The prompt's are the first `prompt_tokens // block_size`; any more are filled by the reply.
    """
    segments = request.segments
    if request.reply_id is not None:
        segments += (Segment(request.reply_id, request.output_tokens),)
    keys: list[int] = []
    chain = start = 0
    for content, tokens in segments:
        chain = hash((chain, content, start)) & _KEY_MASK  # integers hash alike in every process
        start += tokens
        keys += range(chain + len(keys), chain + start // block_size)
    return keys
