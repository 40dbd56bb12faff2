"""For every request of the log, how much of its prompt any earlier request had.

Sorted by their hashes, prompts lie in the order of a walk through their prefix tree, so what two
prompts share is the least that any neighbours between them share. The earlier prompt that shares
most with a given one is then the nearest earlier one to its left or its right. That takes one sort
of the requests, where a table of first sightings would take a row for each of their hashes.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.analysis.report.store import Store

_Integers: TypeAlias = NDArray[np.int64]

_CHUNK_ROWS = 8192
# DuckDB writes a list back as `["abcdefg","hijklmn"]`, so each hash has a fixed place.
_HASH_STRIDE = 10
_FIRST_HASH = 2
# A fork of the tree is one integer: its depth in hashes, above a digest of the hash at that depth.
_DEPTH_SHIFT = 40
_DIGEST_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def find_forks(store: Store, on_progress: Callable[[float], None]) -> None:
    """Adds the table `forks`: each line's depth in hashes, and a name for that shared prefix."""
    where = "FROM lines WHERE outcome IN ('served', 'cancelled') AND strlen(prefix) > 2"
    total = store.value(f"SELECT count(*) {where}")
    result = store.run(f"SELECT rowid, time, encode(prefix) {where} ORDER BY prefix")
    lines, times = array("q"), array("d")

    def chunks() -> Iterator[tuple[bytes, ...]]:
        while rows := result.fetchmany(_CHUNK_ROWS):
            chunk_lines, chunk_times, prefixes = zip(*rows, strict=True)
            lines.extend(chunk_lines)
            times.extend(chunk_times)
            on_progress(len(lines) / total)
            yield prefixes

    forks = forks_from_earlier(neighbour_forks(chunks()), times)
    columns = {"line": np.asarray(lines), "fork": forks, "depth": forks >> _DEPTH_SHIFT}
    store.connection.register("forks", columns)


def neighbour_forks(chunks: Iterable[tuple[bytes, ...]]) -> "array[int]":
    """Where each of the sorted prompts leaves the one before it."""
    forks, previous = array("q"), b"[]"
    for chunk in chunks:
        forks.frombytes(_forks_between((previous, *chunk)).tobytes())
        previous = chunk[-1]
    return forks


def _forks_between(prefixes: tuple[bytes, ...]) -> _Integers:
    lengths = np.fromiter(map(len, prefixes), np.int64, len(prefixes))
    starts = np.cumsum(lengths) - lengths + _FIRST_HASH
    text = b"".join((*prefixes, bytes(2 * _HASH_STRIDE)))
    words = np.ndarray((len(text) - 7,), "<u8", text, strides=(1,))
    hashes = lengths // _HASH_STRIDE
    # A hash stands for all before it too, so the depth can be found by halving.
    low, high = np.zeros(len(prefixes) - 1, np.int64), np.minimum(hashes[:-1], hashes[1:])
    while (low < high).any():
        middle = (low + high + 1) // 2
        offset = np.maximum(middle - 1, 0) * _HASH_STRIDE
        same = words[starts[:-1] + offset] == words[starts[1:] + offset]
        low, high = np.where(same, middle, low), np.where(same, high, np.maximum(middle - 1, low))
    last = words[starts[1:] + np.maximum(low - 1, 0) * _HASH_STRIDE]
    digest = ((last * _DIGEST_FACTOR) >> np.uint64(64 - _DEPTH_SHIFT)).astype(np.int64)
    return np.where(low > 0, low << _DEPTH_SHIFT | digest, 0)


def forks_from_earlier(neighbours: "array[int]", times: "array[float]") -> _Integers:
    forks = array("q", bytes(8 * len(times)))
    # Prompts with no earlier one to their right so far, and where each leaves the one below it.
    waiting: list[tuple[float, int, int]] = []
    for place, (fork, time) in enumerate(zip(neighbours, times, strict=True)):
        while waiting and waiting[-1][0] > time:
            _, later, its_fork = waiting.pop()
            if fork > its_fork:
                forks[later] = fork
                fork = its_fork
        forks[place] = fork = fork if waiting else 0
        waiting.append((time, place, fork))
    return np.asarray(forks, np.int64)
