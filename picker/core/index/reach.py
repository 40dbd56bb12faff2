"""How far along a prompt's path each lane reaches."""

import numpy as np
from numpy.typing import NDArray

from picker.core.index.tree import FEW_BITMAPS, STORAGE, Run, Span, reach

_LANES_PER_BITMAP = 64  # Keeps a run's table no larger than the holdings that it sums up.


def depths(path: list[Span], lanes: int, tiers: int, into: NDArray[np.int64]) -> None:
    """Sets, for each of these lanes, how many leading blocks it holds in tiers up to `tiers`."""
    width = len(into)
    crowd = max(FEW_BITMAPS, width // _LANES_PER_BITMAP)
    stops: dict[int, int] = {}
    depth = 0
    for run, _, blocks in path:
        if len(run.holders) > crowd:
            held = np.minimum(_table(run, width)[tiers, :width], blocks, dtype=np.int64)
            chosen = _unpack(lanes, width)
            np.copyto(into, held + depth, where=chosen)
            lanes &= int.from_bytes(np.packbits(held == blocks, bitorder="little").data, "little")
        else:
            onward, ended = 0, lanes
            for bits, holders in run.holders.items():
                if holders := holders & lanes:
                    ended ^= holders
                    if (stop := reach(bits, tiers)) >= blocks:
                        onward |= holders
                    else:
                        stops[depth + stop] = stops.get(depth + stop, 0) | holders
            if ended:
                stops[depth] = stops.get(depth, 0) | ended
            lanes = onward
        depth += blocks
        if not lanes:
            break
    stops[depth] = stops.get(depth, 0) | lanes
    for stop, stopped in stops.items():
        if stop and stopped:
            into[_chosen(stopped, width)] = stop


def _table(run: Run, width: int) -> NDArray[np.uint16]:
    if run.reaches is None or run.reaches.shape[1] < width:
        run.reaches = np.zeros((STORAGE + 1, width + width // 8), np.uint16)
        for bits, lanes in run.holders.items():
            chosen = _chosen(lanes, width)
            for tiers, row in enumerate(run.reaches[:, :width]):
                row[chosen] = reach(bits, tiers)
    return run.reaches


def _chosen(lanes: int, width: int) -> int | NDArray[np.bool_]:
    return _unpack(lanes, width) if lanes & (lanes - 1) else lanes.bit_length() - 1


def _unpack(lanes: int, width: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(lanes.to_bytes(width // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=width, bitorder="little").view(np.bool_)
