"""The index benchmark measures an index that really holds what it was sent."""

import gc

import pytest

from loadgen.bench.index.cli import _fills_table, _picks_table
from loadgen.bench.index.events import LAYOUTS
from loadgen.bench.index.picks import POOL_SIZES, Shape, measure_picks
from loadgen.bench.index.scale import fill


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
def test_every_block_offered_is_held_and_every_kind_of_call_is_timed(layout):
    try:
        filled = fill(layout._replace(pods=4, share=1), 4096)
    finally:
        gc.unfreeze()

    assert (filled.offered_blocks, filled.dropped_blocks) == (4096, 0)
    assert filled.held_blocks == 4096 + 4 * 128  # With each pod's shared prefix.
    assert len(filled.longest_cpu_ms) == 7
    assert _fills_table([filled]).row_count == 15


def test_picks_are_timed_in_every_size_of_pool():
    picks = measure_picks(Shape(800, 50, ragged=True), 1)

    assert tuple(picks.cpu_us) == POOL_SIZES
    assert _picks_table([picks]).row_count == 1
