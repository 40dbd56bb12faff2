"""One replica's index, and its picks, taken over by another."""

from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import decode, encode

from picker.core.facts import BlocksOffloaded, BlocksRemoved, CacheCleared, TokensStored
from picker.core.index.snapshot import (
    MAX_PIECE_BYTES,
    CacheRestorer,
    export_cache,
    pack_prompt,
    unpack_prompt,
)
from picker.core.scoring.selector import Request
from tests.support.routing import expected_hit, router_with, serve, store, tokens


def restore(router, pieces):
    with closing(CacheRestorer(router.pods["a"].cache)) as restorer:
        for piece in pieces:
            restorer.add(piece)


def test_a_restored_cache_predicts_the_same_and_follows_later_events():
    old, new = router_with("a"), router_with("other", "a")
    prompt = tokens(32 * 600)
    store(new, "other", prompt[: 4 * 32 * 100] + tokens(64, seed=9), block_size=32)
    hashes = store(old, "a", prompt, block_size=32)
    store(old, "a", prompt[: 4 * 32 * 200], block_size=32)
    old.observe(BlocksRemoved("a", [hashes[400]]), 0)
    serve(old, tokens(100, seed=1))
    serve(old, tokens(200, seed=2), exact=False)

    restore(new, export_cache(old.pods["a"].cache))

    assert expected_hit(new, "a", prompt) == 32 * 400
    assert expected_hit(new, "a", tokens(100, seed=1)) == 96
    assert expected_hit(new, "a", tokens(200, seed=2), exact=False) == 192
    new.observe(TokensStored("a", [1], hashes[399], prompt[4 * 32 * 400 : 4 * 32 * 401], 32), 0)
    assert expected_hit(new, "a", prompt) == 32 * 599
    new.observe(BlocksRemoved("a", hashes[::-1]), 0)
    assert expected_hit(new, "a", prompt) == 32 * 200


def test_offloaded_blocks_are_handed_over():
    old, new = router_with("a"), router_with("a")
    hashes = store(old, "a", tokens(64))
    old.observe(BlocksOffloaded("a", hashes, "cpu"), 0)
    old.observe(BlocksRemoved("a", hashes[1:]), 0)
    restore(new, export_cache(old.pods["a"].cache))

    inputs = new.preview(Request(new.prompt(tokens(70))), 0).chosen.inputs

    assert inputs == old.preview(Request(old.prompt(tokens(70))), 0).chosen.inputs
    assert new.pods["a"].indexed_blocks == 5


def test_an_export_is_small_pieces_that_leave_later_events_to_the_receiver_and_hold_no_token_ids():
    old, new = router_with("a"), router_with("a")
    for seed in range(400):
        hashes = store(old, "a", tokens(32, seed))
    export = export_cache(old.pods["a"].cache)
    pieces = [next(export)]
    old.observe(TokensStored("a", [1], hashes[-1], tokens(48, 399)[4 * 32 :], 16), 0)
    store(old, "a", tokens(32, "later"))
    pieces += export
    restore(new, pieces)

    assert len(pieces) > 2
    assert all(len(piece) <= MAX_PIECE_BYTES and tokens(2) not in piece for piece in pieces)
    assert {expected_hit(new, "a", tokens(49, seed)) for seed in range(400)} == {32}
    assert expected_hit(new, "a", tokens(33, "later")) == 0


def test_a_restore_stops_when_the_pod_restarts_meanwhile():
    old, new = router_with("a"), router_with("a")
    store(old, "a", tokens(32))
    with closing(CacheRestorer(new.pods["a"].cache)) as restorer:
        new.observe(CacheCleared("a"), 0)
        with pytest.raises(ValueError, match="cleared"):
            restorer.add(next(export_cache(old.pods["a"].cache)))


@given(st.data())
def test_a_damaged_piece_is_refused_or_leaves_a_sound_index(data):
    old, new = router_with("a"), router_with("a")
    store(old, "a", tokens(64))
    store(old, "a", tokens(32) + tokens(32, seed=1))
    serve(old, tokens(100))
    [piece] = export_cache(old.pods["a"].cache)
    records = decode(piece)
    record = data.draw(st.sampled_from(records))
    values = st.none() | st.integers(-1, 5) | st.just(256) | st.binary(max_size=17)
    record[data.draw(st.integers(0, len(record) - 1))] = data.draw(values)
    with suppress(ValueError):
        restore(new, [encode(records)])

    assert expected_hit(new, "a", tokens(100)) < 100
    new.observe(CacheCleared("a"), 0)
    assert len(new.index) == 0


@pytest.mark.parametrize("exact", [True, False])
def test_a_peers_pick_is_reserved_from_its_keys_alone(exact):
    ours, theirs = router_with("a"), router_with("a")
    reservation = theirs.route(Request(theirs.prompt(tokens(200), exact=exact)), 0)
    packed = pack_prompt(reservation.pending)

    ours.route(Request(unpack_prompt(packed)), 0)

    assert expected_hit(ours, "a", tokens(200), exact=exact) == 192
    assert tokens(2) not in packed


@pytest.mark.parametrize(
    "data", [b"", encode([9, True, None, 0, b""]), encode([9, True, None, 16, b"x"])]
)
def test_a_malformed_prompt_is_refused(data):
    with pytest.raises(ValueError, match="a prompt from a peer"):
        unpack_prompt(data)
