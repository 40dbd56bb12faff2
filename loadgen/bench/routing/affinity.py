"""Proof that a router sends a prefix back to its pod. A misconfigured one would lose unfairly."""

from random import Random

import msgspec
import uvloop

from loadgen.client import ClientSettings, Result, play
from picker.analysis.traces import Request, Segment

_PREFIXES = 24
_PREFIX_TOKENS = 2000
_TAIL_TOKENS = 50
_GAP_S = 0.06
# First visits overlap, so that a router that balances by load has a reason to spread them.
_FIRST_OUTPUT_TOKENS = 30
_MIN_RETURN_RATE = 0.8


class Affinity(msgspec.Struct, frozen=True):
    return_rate: float  # of second visits, those that found their prefix cached
    pods_used: int  # sending everything to one pod would hit as well
    errors: int
    works: bool


def check_affinity(url: str, client: ClientSettings) -> Affinity:
    """For idle pods with empty caches."""
    prefixes = list(range(_PREFIXES))
    first = _visit(url, client, prefixes, tails_from=_PREFIXES, output_tokens=_FIRST_OUTPUT_TOKENS)
    Random(0).shuffle(prefixes)  # or round robin would pass
    second = _visit(url, client, prefixes, tails_from=2 * _PREFIXES, output_tokens=1)
    return judge(first, second)


def judge(first: list[Result], second: list[Result]) -> Affinity:
    returned = sum((result.cached_tokens or 0) > _PREFIX_TOKENS / 2 for result in second)
    return_rate = returned / len(second)
    pods_used = len({result.simulated_pod for result in first} - {None})
    errors = sum(result.error is not None for result in first + second)
    works = return_rate >= _MIN_RETURN_RATE and pods_used > 1 and not errors
    return Affinity(return_rate, pods_used, errors, works)


def _visit(
    url: str, client: ClientSettings, prefixes: list[int], *, tails_from: int, output_tokens: int
) -> list[Result]:
    requests = [
        Request(
            turn * _GAP_S,
            (Segment(prefix, _PREFIX_TOKENS), Segment(tails_from + turn, _TAIL_TOKENS)),
            output_tokens,
        )
        for turn, prefix in enumerate(prefixes)
    ]
    return uvloop.run(play(url, requests, client))
