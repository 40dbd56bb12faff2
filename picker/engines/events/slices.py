"""Cuts a large batch into parts that each hold the event loop only briefly."""

from msgspec.structs import replace

from picker.core import BlocksRemoved, Observation

# Scattered blocks are each searched for, while a stored run costs little however long it is.
_SLICE_REMOVALS = 256
_EVENT_WEIGHT = 4  # In removals.


def in_slices(observations: list[Observation]) -> list[list[Observation]]:
    slices: list[list[Observation]] = [[]]
    weight = 0
    for whole in observations:
        for part in _parts(whole):
            if weight >= _SLICE_REMOVALS:
                slices.append([])
                weight = 0
            slices[-1].append(part)
            weight += len(part.hashes) if isinstance(part, BlocksRemoved) else _EVENT_WEIGHT
    return slices


def _parts(whole: Observation) -> list[Observation]:
    if not isinstance(whole, BlocksRemoved) or len(whole.hashes) <= _SLICE_REMOVALS:
        return [whole]
    starts = range(0, len(whole.hashes), _SLICE_REMOVALS)
    return [replace(whole, hashes=whole.hashes[at : at + _SLICE_REMOVALS]) for at in starts]
