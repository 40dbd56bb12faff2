"""Events wait while the router has no use for them, and never once it has."""

import pytest

from picker.core.scoring.selector import Request
from picker.engines.events import sockets as _sockets
from picker.engines.events import stream as _stream
from picker.engines.events import subscription as _subscription
from tests.engines.scripted_pod import BLOCK_SIZE, packed, stored
from tests.engines.test_faults import show_prefills
from tests.support.waiting import until

G, H, K = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]


@pytest.fixture
async def pod(rig, monkeypatch):
    """One that holds G and H. The event for H has come, and has not been read."""
    monkeypatch.setattr(_sockets, "LONGEST_GATHER_S", 600)
    monkeypatch.setattr(_stream, "QUIET_S", 600)
    pod = await rig.pod()
    show_prefills(pod, 0, 0)
    await rig.watch(pod)
    rig.fleet.pace_events_by(rig.router)
    await pod.events.subscribed()
    pod.events.publish(stored(1, tokens=G))
    await rig.applied(pod, 1)
    pod.events.publish(stored(2, tokens=H))
    for _ in range(2):
        await pod.scraped_again()
    assert rig.handles() == [1]
    return pod


async def test_a_pick_sees_what_has_gathered(rig, pod):
    assert rig.cached_tokens(pod, H) == BLOCK_SIZE


async def test_a_pick_follows_a_restart_with_another_block_size_that_had_gathered(rig, pod):
    pod.events.forget_everything()
    pod.events.publish(stored(7, tokens=K + G, block_size=2 * BLOCK_SIZE))
    await pod.scraped_again()
    assert rig.cached_tokens(pod, K + G) == 2 * BLOCK_SIZE
    assert rig.cached_tokens(pod, H) == 0


async def test_asking_who_holds_a_prompt_sees_what_has_gathered(rig, pod):
    assert rig.router.pods_confirming(rig.router.prompt(packed(H))) == {pod.name}


async def test_events_do_not_wait_while_a_prefill_is_open(rig, pod, monkeypatch):
    reservation = rig.router.route(Request(rig.router.prompt(packed([*K, 0]))), 0.0)
    monkeypatch.setattr(rig.fleet._sockets, "_woken_at", -1e6)  # The prefill is a long one.
    for handle, tokens in enumerate([G + H, H + G, K], 3):
        pod.events.publish(
            stored(*range(10 * handle, 10 * handle + len(tokens) // 4), tokens=tokens)
        )
        await rig.applied(pod, handle)
    assert rig.router.index.pending_prompts == 0
    assert not reservation.finished


async def test_events_that_wait_are_not_taken_for_silence(rig, pod, monkeypatch):
    monkeypatch.setattr("picker.engines.events.silence._METRICS_LAG_S", 0)
    monkeypatch.setattr(_subscription, "MUTE_S", 0)
    await pod.scraped_again()
    replays = len(pod.events.requests)
    show_prefills(pod, 25_000, 1)
    for _ in range(2):
        await pod.scraped_again()
    assert len(pod.events.requests) == replays
    assert rig.status(pod).events_connected


async def test_a_batch_larger_than_the_kernels_buffers_is_read_to_its_end(rig, pod):
    pod.events.publish(stored(3, tokens=K, padding=bytes(12 << 20)))
    await pod.scraped_again()
    rig.cached_tokens(pod, K)
    await until(lambda: rig.handles() == [1, 2, 3])


def serve(rig, tokens):
    reservation = rig.router.route(Request(rig.router.prompt(packed([*tokens, 0]))), 0.0)
    rig.router.finish(reservation, served=True)


async def test_events_that_wait_are_not_blamed_for_trailing_quick_responses(rig, pod):
    for handle in (10, 20):
        pod.events.publish(stored(handle, tokens=[handle] * BLOCK_SIZE))
        serve(rig, [handle + 10] * BLOCK_SIZE)
    assert not rig.router.pods[pod.name].cache.audit.has_doubt


async def test_events_that_never_announce_our_prompts_are_still_found_out(rig, pod):
    for handle in range(10, 60):
        serve(rig, [handle] * BLOCK_SIZE)
        pod.events.publish(stored(handle, tokens=[1000 + handle] * BLOCK_SIZE))
        await rig.applied(pod, handle - 7)
        if rig.router.index.distrusted_pods:
            break
    assert rig.router.index.distrusted_pods == 1
