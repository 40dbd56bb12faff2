"""Seeded mutations of valid input. `FUZZ_SCALE=100` runs a hundred times as many."""

import os
from random import Random

_EDGES = (b"\0", b"\1", b"\x7f", b"\x80", b"\xff", bytes(4), b"\x7f\xff\xff\xff", b"\xff" * 4)


def seeds(count):
    return range(count * int(os.environ.get("FUZZ_SCALE", "1")))


def mutated(random: Random, data, words=()):
    """Overwrites, inserts, drops or repeats a few bytes."""
    # Heads hold the lengths and the flags, so they get half of the changes.
    start = random.randint(0, random.choice([len(data), min(len(data), 20)]))
    end = start + random.choice([0, 1, 1, 4, 40])
    new = random.choice([*_EDGES, *words, b"", random.randbytes(1), data[start:end] * 2])
    return data[:start] + new + data[random.choice([end, start + len(new)]) :]


def cut(random: Random, data):
    while data:
        size = random.choice([1, 3, 9, 50, 1000, 1 << 18])
        yield data[:size]
        data = data[size:]
