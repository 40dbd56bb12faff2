"""Prompts given as one id per block, turned into few segments."""

from bisect import bisect_left
from collections.abc import Iterator

import msgspec

from picker.analysis.traces.traffic import Segment

_decode_ids = msgspec.json.Decoder(list[int], strict=False).decode


class IdTree:
    """A radix tree of the prompts seen so far. Each unbranched run of ids is one segment.

    Two prompts share a block only where all earlier ids match too. A conversation that only grows
    stays a single segment, however long it gets.
    """

    def __init__(self, names: Iterator[int]) -> None:
        self._names = names  # for new segments; trees that draw on one source share no content
        self._runs: dict[int, list[int]] = {}
        # The run that branches off: by the run before it, the ids taken of that, and the next id.
        self._branches: dict[tuple[int | None, int, int], int] = {}

    def segments(
        self, hash_ids: msgspec.Raw, block_tokens: int, tokens: int
    ) -> tuple[Segment, ...]:
        """A prompt of `tokens` tokens. What follows its last full block is shared with nothing.

        The ids come as JSON, since a whole trace's would take far more memory as lists.
        """
        ids = _decode_ids(hash_ids)
        if abs(len(ids) * block_tokens - tokens) >= block_tokens:
            raise ValueError(
                f"{tokens} tokens need one of hash_ids for each {block_tokens}, "
                f"but there are {len(ids)}"
            )
        rest = ids[: tokens // block_tokens]
        segments = []
        name, taken = None, 0
        while rest:
            branch = (name, taken, rest[0])
            if branch not in self._branches:
                self._branches[branch] = next(self._names)
            name = self._branches[branch]
            run = self._runs.setdefault(name, [])
            taken = _common_length(run, rest)
            if taken == len(run):
                # A run grows only at its end, so nothing has branched off there yet.
                run += rest[taken:]
                taken = len(rest)
            segments.append(Segment(name, taken * block_tokens))
            rest = rest[taken:]
        if tokens % block_tokens:
            segments.append(Segment(next(self._names), tokens % block_tokens))
        return tuple(segments)


def _common_length(one: list[int], other: list[int]) -> int:
    most = min(len(one), len(other))
    if one[:most] == other[:most]:
        return most
    return bisect_left(range(1, most), True, key=lambda length: one[:length] != other[:length])
