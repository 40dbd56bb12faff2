"""Following a pod's events on from where another replica has got to."""

import pytest

from picker.core.facts import CacheCleared, EventsLost
from picker.discovery.pool import PoolMember
from picker.engines.events import sockets as _sockets
from picker.engines.events.stream import RECENT_BATCHES
from picker.engines.fleet import Fleet
from tests.engines.conftest import Rig
from tests.engines.scripted_pod import stored
from tests.support.waiting import until


@pytest.fixture
async def newcomer(rig):
    other = Rig(rig.session)
    other.fleet = Fleet(rig.session, other.observe)
    other.fleet.hold_events()
    yield other
    await other.fleet.close()
    other.context.destroy(0)


async def join(newcomer, pod, identity=None):
    newcomer.fleet.set_members({pod.name: PoolMember(identity)})
    await until(lambda: newcomer.fleet.probed)


@pytest.mark.parametrize("replay", [True, False])
async def test_newcomer_applies_only_what_the_donor_had_not(rig, newcomer, replay):
    pod = await rig.pod(replay=replay)
    await rig.watch(pod)
    pod.events.publish(stored(1))
    await rig.applied(pod, 1)
    await join(newcomer, pod)
    pod.events.publish(stored(2))
    await rig.applied(pod, 2)
    position = rig.fleet.event_position(pod.name)
    pod.events.publish(stored(3))
    await rig.applied(pod, 3)
    assert newcomer.handles() == []
    assert newcomer.fleet.resume_events(pod.name, position)
    newcomer.fleet.release_events()
    pod.events.publish(stored(4))
    await until(lambda: newcomer.handles() == [3, 4])
    assert not newcomer.seen(CacheCleared | EventsLost)


@pytest.mark.parametrize("fault", ["junk", "another pod", "another process", "other batches"])
async def test_position_that_does_not_fit_clears_the_cache_and_starts_over(rig, newcomer, fault):
    pod = await rig.pod()
    pod.events.publish(stored(1))
    await rig.watch(pod)
    position = b"\xc1" if fault == "junk" else rig.fleet.event_position(pod.name)
    pod.start_time += 30 * (fault == "another process")
    if fault == "other batches":
        pod.events.forget_everything()
        pod.events.publish(stored(1))
    await join(newcomer, pod, "new" if fault == "another pod" else None)
    assert newcomer.fleet.resume_events(pod.name, position) == (fault == "other batches")
    await until(lambda: newcomer.handles() == [1])
    assert newcomer.seen(CacheCleared)


async def test_released_pod_is_replayed_from_its_start(rig, newcomer):
    pod = await rig.pod()
    pod.events.publish(stored(1))
    await join(newcomer, pod)
    assert not pod.events.requests
    newcomer.fleet.release_events()
    await until(lambda: newcomer.handles() == [1])


async def test_batches_that_arrive_long_after_the_donors_position_are_no_restart(rig, newcomer):
    pod = await rig.pod()
    for handle in range(RECENT_BATCHES + 10):
        pod.events.publish(stored(handle), lost=True)
    await rig.watch(pod)
    await rig.applied(pod, RECENT_BATCHES + 10)
    position = rig.fleet.event_position(pod.name)
    await pod.events.subscribed()
    await join(newcomer, pod)
    await pod.events.subscribed()
    assert newcomer.fleet.resume_events(pod.name, position)
    pod.events.send(1)
    pod.events.publish(stored(1000))
    await until(lambda: 1000 in newcomer.handles())
    assert newcomer.handles() == [1000]
    assert not newcomer.seen(CacheCleared)


async def test_the_donors_position_covers_the_events_that_wait_to_be_read(
    rig, newcomer, monkeypatch
):
    monkeypatch.setattr(_sockets, "LONGEST_GATHER_S", 600)
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    rig.fleet.pace_events_by(rig.router)
    pod.events.publish(stored(1))
    await rig.applied(pod, 1)
    pod.events.publish(stored(2))  # Before the newcomer listens, and with no replay to ask.
    await pod.scraped_again()
    await join(newcomer, pod)
    assert newcomer.fleet.resume_events(pod.name, rig.fleet.event_position(pod.name))
    pod.events.publish(stored(3))
    await until(lambda: newcomer.handles() == [3])
    assert not newcomer.seen(CacheCleared | EventsLost)


async def test_events_that_wait_at_the_newcomer_are_no_restart(rig, newcomer, monkeypatch):
    monkeypatch.setattr(_sockets, "LONGEST_GATHER_S", 600)
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    newcomer.fleet.pace_events_by(newcomer.router)
    await join(newcomer, pod)
    for batches in (1, RECENT_BATCHES + 10):
        while pod.events.number < batches:
            pod.events.publish(stored(pod.events.number))
        await rig.applied(pod, batches)
        await pod.scraped_again()
    assert newcomer.fleet.resume_events(pod.name, rig.fleet.event_position(pod.name))
    pod.events.publish(stored(1000))
    await until(lambda: newcomer.router.index.before_lookup() or 1000 in newcomer.handles())
    assert newcomer.handles() == [1000]
    assert not newcomer.seen(CacheCleared | EventsLost)
