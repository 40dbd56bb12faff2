"""A large batch is applied in parts, with nothing lost or out of order."""

from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import BlocksRemoved, CacheCleared
from picker.engines.events.stream import EventStream
from picker.engines.vllm.engine import VLLM

EVENTS = st.integers(1, 1500).map(lambda count: BlocksRemoved("a", [*range(count)], "cpu"))
BATCHES = st.lists(EVENTS | st.just(CacheCleared("a")), max_size=4) | st.just(
    [CacheCleared("a")] * 1000
)


def one_by_one(observations):
    return [
        (type(each), getattr(each, "tier", None), handle)
        for each in observations
        for handle in getattr(each, "hashes", [None])
    ]


def stream_of(batches, seen):
    """A stream whose message `[n]` is batch n, and the steps that it defers."""
    steps = []
    sockets = SimpleNamespace(work_in_turns=steps.append)
    reader = SimpleNamespace(
        unframe=lambda frames: (frames[0], bytes(frames)), read=lambda payload: batches[payload[0]]
    )
    engine = replace(VLLM, event_reader=lambda *_: reader)
    hooks = dict.fromkeys(("on_batch", "on_bad_frame", "on_restart"), lambda: None)
    return EventStream("a", engine, str, sockets, seen.append, held=False, **hooks), steps


@given(st.lists(BATCHES, max_size=4))
def test_each_step_is_small_and_together_they_are_the_batches(batches):
    seen, done = [], [0]
    stream, steps = stream_of(batches, seen)
    for number in range(len(batches)):
        stream.receive([number])
        done.append(len(one_by_one(seen)))
    while not stream.caught_up:
        steps[-1]()
        done.append(len(one_by_one(seen)))

    assert one_by_one(seen) == one_by_one(each for batch in batches for each in batch)
    assert all(done[at + 1] - done[at] < 512 for at in range(len(done) - 1))


def test_a_restart_drops_the_rest_of_a_batch():
    seen = []
    stream, steps = stream_of([[BlocksRemoved("a", [*range(1000)])]], seen)
    stream.receive([0])
    stream.rewind()
    steps[-1]()

    assert len(one_by_one(seen)) == 256


def test_a_closed_stream_applies_nothing_more():
    seen = []
    stream, steps = stream_of([[BlocksRemoved("a", [*range(1000)])]], seen)
    stream.receive([0])
    stream.close()
    stream.receive([0])
    steps[-1]()

    assert len(one_by_one(seen)) == 256
