"""One rank's facts, regrouped for the index: small removals are joined, and long runs are cut."""

from msgspec.structs import replace

from picker.core import BlocksRemoved, EngineHash, Fact, TokensStored

# Scattered blocks are each searched for, while a stored run costs little however long it is.
_SLICE_REMOVALS = 256
_EVENT_WEIGHT = 4  # In removals.
SLICE_EVENTS = _SLICE_REMOVALS // _EVENT_WEIGHT
_MAX_PASSED_BLOCKS = 16  # Noting a longer store's hashes would cost more than a merge saves.


def merge_removals(facts: list[Fact]) -> list[Fact]:
    """Joins removals from the main cache to the one before, where that leaves the same index.

    A full cache evicts one block for each that it stores, and a run of them costs the index as
    much as one. A removal passes a store only if it names none of its blocks, nor their parent.
    """
    merged: list[Fact] = []
    removed: list[EngineHash] | None = None  # The hashes of the removal that others can join.
    passed: set[EngineHash | None] = set()  # What the stores after that one name.
    for fact in facts:
        if type(fact) is TokensStored and len(fact.hashes) <= _MAX_PASSED_BLOCKS:
            passed.update(fact.hashes)
            passed.add(fact.parent)
            merged.append(fact)
        elif type(fact) is not BlocksRemoved or fact.tier or fact.group is not None:
            removed = None
            merged.append(fact)
        elif removed is not None and passed.isdisjoint(fact.hashes):
            removed += fact.hashes
        else:
            removed, passed = [*fact.hashes], set()
            merged.append(BlocksRemoved(fact.pod, removed))
    return merged


def in_slices(observations: list[Fact]) -> list[list[Fact]]:
    """Cuts a large batch into parts that each hold the event loop only briefly."""
    slices: list[list[Fact]] = [[]]
    weight = 0
    for whole in observations:
        for part in _parts(whole):
            if weight >= _SLICE_REMOVALS:
                slices.append([])
                weight = 0
            slices[-1].append(part)
            weight += len(part.hashes) if isinstance(part, BlocksRemoved) else _EVENT_WEIGHT
    return slices


def _parts(whole: Fact) -> list[Fact]:
    if not isinstance(whole, BlocksRemoved) or len(whole.hashes) <= _SLICE_REMOVALS:
        return [whole]
    starts = range(0, len(whole.hashes), _SLICE_REMOVALS)
    return [replace(whole, hashes=whole.hashes[at : at + _SLICE_REMOVALS]) for at in starts]
