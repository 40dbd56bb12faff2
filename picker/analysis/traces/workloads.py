"""The generated workloads. The same seed gives the same requests, in order, at any rate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from math import sqrt
from random import Random

from picker.analysis.traces.traffic import PodPlan, Request, Segment, Workload
from picker.errors import InputError

DEFAULT_DURATION_S = 300.0
WARM_UP_SHARE = 0.2
MAX_REQUESTS = 2_000_000
_AGENT_TURN_S = 4.5  # from one turn to the next, where they do not wait for answers
_AGENT_THINK_S = 1.0  # from an answer to the next turn, where they do

# Given a start time, a source makes the requests that belong together: one, a chat, or a burst.
_Source = Callable[[float], list[Request]]


class RateOutOfRangeError(InputError):
    """The rate gives no request at all, or too many."""


class _Draw:
    def __init__(self, seed: int) -> None:
        self.random = Random(f"content {seed}")
        self._ids = count((seed % 2**30 + 1) << 32)  # two seeds share no content

    def fresh(self, tokens: int, up_to: int | None = None) -> Segment:
        return Segment(next(self._ids), self.random.randint(tokens, up_to) if up_to else tokens)

    def output_tokens(self) -> int:
        return self.random.randint(100, 300)


def _prefixes(
    draw: _Draw,
    *,
    prefixes: int,
    tokens: tuple[int, int] = (8000, 8000),
    tail_tokens: int = 200,
    zipf_exponent: float = 0.0,
    one_off_share: float = 0.0,
) -> _Source:
    shared = [draw.fresh(*tokens) for _ in range(prefixes)]
    weights = list(accumulate(rank**-zipf_exponent for rank in range(1, prefixes + 1)))

    def source(start_s: float) -> list[Request]:
        if draw.random.random() < one_off_share:
            prefix = draw.fresh(*tokens)
        else:
            prefix = draw.random.choices(shared, cum_weights=weights)[0]
        return [Request(start_s, (prefix, draw.fresh(tail_tokens)), draw.output_tokens())]

    return source


def _unshared(draw: _Draw) -> _Source:
    return lambda start_s: [Request(start_s, (draw.fresh(1500, 4500),), draw.output_tokens())]


def _mixed_lengths(draw: _Draw, *, long_share: float, long_tokens: tuple[int, int]) -> _Source:
    short = _short_chat(draw)

    def source(start_s: float) -> list[Request]:
        if draw.random.random() >= long_share:
            return short(start_s)
        return [Request(start_s, (draw.fresh(*long_tokens),), draw.output_tokens())]

    return source


def _agents(draw: _Draw) -> _Source:
    system_prompts = [draw.fresh(4000) for _ in range(4)]
    conversations = count()

    def source(start_s: float) -> list[Request]:
        history: tuple[Segment, ...] = (draw.random.choice(system_prompts),)
        turns, conversation = [], next(conversations)
        for turn in range(draw.random.randint(5, 25)):
            history += (draw.fresh(500, 1500),)
            reply = draw.fresh(draw.output_tokens())
            request = Request(start_s + _AGENT_TURN_S * turn, history, reply.tokens, reply.id)
            turns.append(request._replace(conversation=conversation, think_s=_AGENT_THINK_S))
            history += (reply,)
        return turns

    return source


def _bursts(draw: _Draw) -> _Source:
    def source(start_s: float) -> list[Request]:
        document = draw.fresh(4000, 16_000)
        times_s = [start_s + draw.random.uniform(0, 2) for _ in range(8)]
        return [Request(t, (document, draw.fresh(200)), draw.output_tokens()) for t in times_s]

    return source


@dataclass(frozen=True, slots=True)
class Shape:
    make_source: Callable[[_Draw], _Source]
    default_rate_rps: float  # for `pods` pods of the default profile
    pods: int = 8
    requests_per_start: int = 1
    ramps: bool = True  # the rate climbs from zero through the warm-up
    scales_out: bool = False  # half the pods and half the rate until half time
    half_slow: bool = False
    ttft_slo_s: float = 2.0


_long_prefix = partial(_prefixes, prefixes=180)
_zipf = partial(_prefixes, prefixes=2000, tokens=(2000, 12_000), tail_tokens=400, zipf_exponent=1)
_short_chat = partial(_prefixes, prefixes=50, tokens=(250, 1000), tail_tokens=400)

# The default rates are ones that round robin can hold.
WORKLOADS = {
    "long-prefix": Shape(_long_prefix, 5.0, pods=7),
    "cold-start": Shape(_long_prefix, 5.0, pods=7, ramps=False),
    "hot-prefix": Shape(partial(_prefixes, prefixes=1), 40.0),
    "zipf": Shape(_zipf, 7.0),
    "agents": Shape(_agents, 3.0, requests_per_start=15, ramps=False),  # chats ramp by themselves
    "unshared": Shape(_unshared, 12.0),
    "scale-out": Shape(partial(_prefixes, prefixes=120), 7.0, scales_out=True),
    "mixed-speed": Shape(_zipf, 2.5, half_slow=True),
    "burst": Shape(_bursts, 3.0, requests_per_start=8, ttft_slo_s=3.0),
    "aws": Shape(partial(_prefixes, prefixes=130, one_off_share=0.15), 5.0, pods=7),
    "short-chat": Shape(_short_chat, 20.0),
    "mixed-length": Shape(
        partial(_mixed_lengths, long_share=0.25, long_tokens=(4000, 12_000)), 10.0
    ),
    "rare-long": Shape(partial(_mixed_lengths, long_share=0.05, long_tokens=(8000, 24_000)), 15.0),
}


def _shape(name: str) -> Shape:
    if name not in WORKLOADS:
        raise InputError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name]


def default_rate_rps(name: str, pods: int | None = None) -> float:
    shape = _shape(name)
    return shape.default_rate_rps * (shape.pods if pods is None else pods) / shape.pods


def generate(
    name: str,
    *,
    rate_rps: float | None = None,
    duration_s: float = DEFAULT_DURATION_S,
    pods: int | None = None,
    seed: int = 0,
    ramps: bool = True,
) -> Workload:
    """A named workload, with Poisson arrivals. `rate_rps` is reached after any ramp."""
    shape = _shape(name) if ramps else replace(_shape(name), ramps=False)
    if pods is None:
        pods = shape.pods
    if rate_rps is None:
        rate_rps = default_rate_rps(name, pods)
    if not (pods > 0 and rate_rps > 0 and duration_s > 0):
        raise InputError("pods, rate and duration must all be above zero")
    if rate_rps * duration_s > MAX_REQUESTS:
        raise RateOutOfRangeError(f"rate × duration is over the limit of {MAX_REQUESTS:,} requests")

    source = shape.make_source(_Draw(seed))
    starts_s = _starts_s(shape, rate_rps, duration_s, Random(f"arrivals {seed}"))
    requests = [r for start_s in starts_s for r in source(start_s) if r.arrival_s < duration_s]
    if not requests:
        raise RateOutOfRangeError(
            f"no request arrives in {duration_s:g} s at {rate_rps:g} a second"
        )
    requests.sort(key=lambda request: request.arrival_s)
    second_half = PodPlan(
        slowdown=2.0 if shape.half_slow else 1.0,
        joins_s=duration_s / 2 if shape.scales_out else 0.0,
    )
    plans = (PodPlan(),) * (pods - pods // 2) + (second_half,) * (pods // 2)
    return Workload(name, requests, plans, WARM_UP_SHARE * duration_s, ttft_slo_s=shape.ttft_slo_s)


def _starts_s(shape: Shape, rate_rps: float, duration_s: float, random: Random) -> Iterator[float]:
    """Arrivals at the full rate, on a clock that runs slow while the rate is lower."""
    ramp_s = WARM_UP_SHARE * duration_s if shape.ramps else 0.0
    starts_per_s = rate_rps / shape.requests_per_start / (2 if shape.scales_out else 1)
    steady_s = 0.0
    while True:
        steady_s += random.expovariate(starts_per_s)
        time_s = sqrt(2 * ramp_s * steady_s) if steady_s < ramp_s / 2 else steady_s + ramp_s / 2
        if shape.scales_out and time_s > duration_s / 2:
            time_s = (time_s + duration_s / 2) / 2
        if time_s >= duration_s:
            return
        yield time_s
