"""A large batch is applied in parts, with nothing lost or out of order."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import BlocksRemoved, CacheCleared
from picker.engines.events.backlog import Backlog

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


def backlog_of(batches, seen):
    steps = []
    sockets = SimpleNamespace(work_in_turns=steps.append)
    return Backlog(sockets, lambda payload: batches[payload[0]], seen.append), steps


@given(st.lists(BATCHES, max_size=4))
def test_each_step_is_small_and_together_they_are_the_batches(batches):
    seen, done = [], [0]
    backlog, steps = backlog_of(batches, seen)
    for number in range(len(batches)):
        backlog.add(bytes([number]), more_follow=False)
        done.append(len(one_by_one(seen)))
    while backlog:
        steps[-1]()
        done.append(len(one_by_one(seen)))

    assert one_by_one(seen) == one_by_one(each for batch in batches for each in batch)
    assert all(done[at + 1] - done[at] < 512 for at in range(len(done) - 1))


def test_a_restart_drops_the_rest_of_a_batch():
    seen = []
    backlog, _ = backlog_of([[BlocksRemoved("a", [*range(1000)])]], seen)
    backlog.add(b"\0", more_follow=False)
    backlog.clear()
    backlog.flush()

    assert len(one_by_one(seen)) == 256
