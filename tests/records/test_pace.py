from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from picker.records import SNAPSHOT_TICK_S, SnapshotPace, longest_snapshot_gap_s

POOL = frozenset(range(1000))


def written(pools, **worker):
    pace = SnapshotPace(**worker)
    return [tick for tick, pods in enumerate(pools) if pace.tick(pods)]


@given(st.lists(st.integers(0, 64)))
def test_a_small_pool_gets_a_snapshot_at_every_tick(sizes):
    assert written([set(range(size)) for size in sizes]) == list(range(len(sizes)))


def test_a_change_brings_the_next_snapshot_forward():
    assert written([POOL] * 50) == [0, 16, 32, 48]
    assert written([POOL] * 3 + [POOL - {7}] * 47) == [0, 3, 32, 48]
    assert written([POOL] * 3 + [{7}] * 17) == [0, 3, 17, 18, 19]


def test_the_first_worker_speaks_for_all_unless_the_pool_is_small():
    small, larger = [set(range(16))] * 2, [set(range(17))] * 2
    assert written(small, worker=3, workers=4) == written(larger, worker=0, workers=4) == [0, 1]
    assert written(larger, worker=3, workers=4) == []


@given(st.integers(1, 700), st.lists(st.integers(0, 2), min_size=30, max_size=90))
def test_however_pods_change_snapshots_are_neither_too_many_nor_too_far_apart(size, versions):
    pools = [{*range(1, size), -version} for version in range(3)]
    ticks = written([pools[version] for version in versions])
    assert len(ticks) * size <= 64 * len(versions) + 2 * size
    gap = max(later - tick for tick, later in pairwise([*ticks, len(versions)]))
    assert gap * SNAPSHOT_TICK_S <= longest_snapshot_gap_s(size)
