"""Following a pod's KV events over real ZeroMQ sockets."""

import asyncio
import socket
import time

import pytest

from picker.core.facts import CacheCleared, EventsLost, ModelsListed
from picker.engines.events import stream as _stream
from picker.engines.events import zmtp as _zmtp
from picker.engines.events.slices import SLICE_EVENTS
from picker.engines.fleet import Fleet
from picker.engines.vllm import event_sources as _sources
from picker.errors import InputError
from tests.engines.scripted_pod import END, as_array, payload, removed, stored
from tests.support.waiting import until

G, H = [1, 2, 3, 4], [5, 6, 7, 8]


def free_ports():
    """Two neighbouring ports."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first:
            port = first.getsockname()[1]
            try:
                socket.create_server(("127.0.0.1", port + 1)).close()
            except OSError:
                continue
            return port, port + 1


async def test_first_event_after_the_probe_is_not_missed(rig):
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    assert rig.status(pod).events_connected
    pod.events.publish(stored(1))
    await until(lambda: rig.handles() == [1])


@pytest.mark.parametrize("replay_has_topic", [True, False])
async def test_history_is_replayed_before_the_pod_counts_as_probed(rig, replay_has_topic):
    pod = await rig.pod()
    pod.events.replay_has_topic = replay_has_topic
    for handle in range(5):
        pod.events.publish(stored(handle))
    await rig.watch(pod)
    assert rig.handles() == [0, 1, 2, 3, 4]


async def test_long_replay_overlapping_live_batches_applies_each_once(rig):
    pod = await rig.pod()
    for handle in range(4000):
        pod.events.publish(stored(handle))
    watching = asyncio.create_task(rig.watch(pod))
    for handle in range(4000, 4200):
        await asyncio.sleep(0.001)
        pod.events.publish(stored(handle))
    await watching
    await rig.applied(pod, 4200)
    assert rig.handles() == list(range(4200))
    assert not rig.seen(EventsLost | CacheCleared)


async def test_long_replay_lets_other_work_run(rig):
    pod = await rig.pod()
    for handle in range(1000):
        pod.events.publish(stored(handle))
    backlog, longest_run = 0, 0

    def loop_turned():
        nonlocal backlog
        backlog = 0

    def observe_slowly(observation):
        nonlocal backlog, longest_run
        busy_until = time.thread_time() + 0.0002  # Turns are measured in CPU time.
        while time.thread_time() < busy_until:
            pass
        backlog += 1
        longest_run = max(longest_run, backlog)
        asyncio.get_running_loop().call_soon(loop_turned)

    rig.observe = observe_slowly
    await rig.watch(pod)
    await rig.applied(pod, 1000)
    assert longest_run < 2 * SLICE_EVENTS


async def test_engine_upgrade_leaves_both_encodings_indexed(rig):
    old, new = await rig.pod(), await rig.pod()
    await rig.watch(old, new)
    old.events.publish([*as_array(stored(b"\x01" * 32, tokens=G)), None, 0, None, None, "extra"])
    old.events.publish(["BlockTeleported", 7], as_array(stored(2, parent=b"\x01" * 32, tokens=H)))
    new.events.publish(
        {"type": "BlockTeleported", "block_hashes": "?"}, stored(2**64 - 1, tokens=G, extra=1)
    )
    await rig.applied(old, 2)
    await rig.applied(new, 1)
    assert (rig.cached_tokens(old, G + H), rig.cached_tokens(new, G + H)) == (8, 4)
    assert not rig.seen(EventsLost)

    new.events.publish(raw=payload(removed(2**64 - 1))[:-5])
    new.events.publish(stored(3, tokens=H))
    await rig.applied(new, 3)
    assert rig.seen(EventsLost) == [EventsLost(new.name)]
    assert rig.status(new).bad_frames == 1
    assert rig.cached_tokens(new, H) == 4


async def test_duplicate_blocks_are_counted_and_repeated_batches_are_not(rig):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.publish(stored(1, tokens=H))
    pod.events.publish(stored(1, tokens=H))
    pod.events.publish(removed(1))
    pod.events.publish(stored(2, tokens=G))
    pod.events.send(3)
    pod.events.publish(removed(2))
    pod.events.publish(removed(99))
    await rig.applied(pod, 6)
    assert (rig.cached_tokens(pod, H), rig.cached_tokens(pod, G)) == (4, 0)
    assert not rig.seen(EventsLost | CacheCleared)


@pytest.mark.parametrize("frames", [[b""], [b"", b"short", b""], [b"", END, b""], [b""] * 4])
async def test_misshapen_message_is_counted_and_survived(rig, frames):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.send_frames(frames)
    pod.events.publish(stored(1))
    await until(lambda: rig.handles() == [1] and rig.status(pod).bad_frames == 1)


async def test_oversized_frame_costs_only_that_batch(rig, monkeypatch):
    monkeypatch.setattr(_zmtp, "MAX_FRAME_BYTES", 1000)
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    await pod.events.subscribed()
    pod.events.publish(stored(1))
    pod.events.publish(stored(*range(1000)))
    await pod.events.subscribed()
    pod.events.publish(stored(2))
    await until(lambda: rig.handles() == [1, 2])
    assert rig.status(pod).lost_batches == 1


@pytest.mark.parametrize("dropped", [set(), {20, 21}, {END}, {30, END}])
async def test_gap_is_filled_even_by_a_replay_with_holes(rig, dropped):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.dropped_from_next_replay = dropped
    for handle in range(52):
        pod.events.publish(stored(handle), lost=0 < handle < 51)
    await rig.applied(pod, 52)
    assert rig.handles() == list(range(52))
    status = rig.status(pod)
    assert (status.gaps, status.lost_batches, status.restarts) == (1, 0, 0)
    assert status.replays >= 1


@pytest.mark.parametrize("fault", ["no replay", "mute", "left the buffer"])
async def test_unrecoverable_gap_is_reported_and_later_batches_go_on(rig, fault):
    pod = await rig.pod(replay=fault != "no replay")
    await rig.watch(pod)
    pod.events.replay_is_mute = fault == "mute"
    for handle in range(4):
        pod.events.publish(stored(handle), lost=handle in (1, 2))
    if fault == "left the buffer":
        pod.events.buffer = {3: pod.events.buffer[3]}
    await until(lambda: rig.handles() == [0, 3])
    assert rig.seen(EventsLost | CacheCleared) == [EventsLost(pod.name)]
    assert rig.status(pod).lost_batches == 2


async def test_joining_after_the_buffer_has_moved_on_is_no_loss(rig):
    pod = await rig.pod()
    pod.events.number = 50_000
    pod.events.publish(stored(1))
    await rig.watch(pod)
    assert rig.handles() == [1]
    assert not rig.seen(EventsLost)


async def test_lost_final_batch_is_found_by_asking(rig):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.publish(stored(1))
    pod.events.publish(stored(2), lost=True)
    await until(lambda: rig.handles() == [1, 2])


async def test_lone_lost_batch_is_found_by_the_idle_poll(rig, monkeypatch):
    monkeypatch.setattr(_stream, "IDLE_POLL_S", 0.1)
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.publish(stored(1), lost=True)
    await until(lambda: rig.handles() == [1])


async def restart(pod, rig):
    """A pod that held G comes back as a new, empty process."""
    await pod.events.subscribed()
    pod.events.publish(stored(1, tokens=G))
    pod.events.publish(removed(99))
    await rig.applied(pod, 2)
    pod.events.forget_everything()
    return time.time()


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("first_signal", ["events", "metrics"])
async def test_restart_seen_twice_keeps_the_new_blocks(rig, replay, first_signal):
    pod = await rig.pod(replay=replay)
    await rig.watch(pod)
    started = await restart(pod, rig)
    if first_signal == "metrics":
        pod.start_time = started
        await until(lambda: rig.seen(CacheCleared))
    pod.events.publish(stored(2, tokens=H))
    await rig.applied(pod, 3)
    pod.start_time = started
    await pod.scraped_again()
    await until(lambda: rig.cached_tokens(pod, H) == 4)
    assert rig.cached_tokens(pod, G) == 0
    await until(lambda: len(rig.seen(ModelsListed)) >= 2)


@pytest.mark.parametrize("batches", [0, 2, 5], ids=["idle", "level", "overtaken"])
async def test_restart_while_disconnected_is_found_by_replay(rig, batches):
    pod = await rig.pod()
    await rig.watch(pod)
    await restart(pod, rig)
    for _ in range(batches):
        pod.events.publish(stored(2, tokens=H), lost=True)
    await pod.events.reopen()
    await until(lambda: rig.seen(CacheCleared))
    await rig.applied(pod, 2 + batches)
    assert (rig.cached_tokens(pod, G), rig.cached_tokens(pod, H)) == (0, 4 if batches else 0)
    assert rig.status(pod).restarts == 1


async def test_reconnecting_to_the_same_process_forgets_nothing(rig):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.publish(stored(1))
    await rig.applied(pod, 1)
    await pod.events.reopen(same_ports=False)
    pod.events.publish(stored(2))
    await until(lambda: rig.handles() == [1, 2])
    assert not rig.seen(CacheCleared | EventsLost)


async def test_late_news_of_a_restart_spares_blocks_that_are_newer(rig):
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    started = time.time()
    pod.events.publish(stored(1, tokens=H))
    await rig.applied(pod, 1)
    pod.start_time = started
    await until(lambda: rig.status(pod).restarts == 1 and len(rig.seen(ModelsListed)) == 2)
    assert rig.cached_tokens(pod, H) == 4


async def test_restart_of_a_pod_without_events_clears_it(rig):
    pod = await rig.pod(ranks=0)
    await rig.watch(pod)
    pod.start_time += 30
    await until(lambda: rig.seen(CacheCleared))
    assert rig.status(pod).restarts == 1


@pytest.mark.parametrize("pods_dial", [False, True])
async def test_ranks_are_numbered_apart(rig, pods_dial):
    port = free_ports()[0] if pods_dial else None
    pod = await rig.pod(ranks=2, dial=port)
    await rig.watch(pod, kv_events_bind=port and f"127.0.0.1:{port}")
    for publisher in pod.publishers:
        publisher.topic = f"kv@{pod.name}@smol".encode()
        await publisher.subscribed()
    for handle in range(6):
        pod.publishers[handle % 2].publish(stored(handle), lost=handle == 3)
    await until(lambda: sorted(rig.handles()) == list(range(6)))
    assert not rig.seen(CacheCleared | EventsLost)


@pytest.mark.parametrize("port_is_from", ["flag", "default"])
async def test_release_without_the_sources_route(rig, monkeypatch, port_is_from):
    pod = await rig.pod(ports=free_ports())
    pod.answer("/kv_event_sources", status=404)
    pod.events.publish(stored(1))
    if port_is_from == "default":
        monkeypatch.setattr(_sources, "DEFAULT_PORT", pod.events.port)
    await rig.watch(pod, kv_events_port=pod.events.port if port_is_from == "flag" else None)
    pod.events.publish(stored(2))
    await until(lambda: rig.handles() == [1, 2])


@pytest.mark.parametrize("pod_dials", [False, True])
async def test_replay_port_can_be_given_for_a_release_that_cannot_say_it(rig, pod_dials):
    first, second = free_ports()
    pod = await rig.pod(ports=(second, first))
    pod.answer("/kv_event_sources", status=404)
    pod.events.publish(stored(1))
    bind = {"kv_events_bind": f"127.0.0.1:{free_ports()[0]}"}
    where = bind if pod_dials else {"kv_events_port": second}
    await rig.watch(pod, kv_events_replay_port=first, **where)
    await until(lambda: rig.handles() == [1])


async def test_pod_that_refuses_the_event_port_is_named_once(rig, caplog):
    pod = await rig.pod(ranks=0)
    pod.answer("/kv_event_sources", status=404)
    await rig.watch(pod)
    await until(lambda: pod.asked("/v1/models") > 4)
    assert not rig.status(pod).events_connected
    assert caplog.text.count("--kv-events-config") == 1


async def test_socket_that_two_pods_could_own_goes_to_neither(rig, caplog):
    owner, neighbour = await rig.pod(ports=free_ports()), await rig.pod(ranks=0)
    for pod in (owner, neighbour):
        pod.answer("/kv_event_sources", status=404)
    owner.events.publish(stored(1))
    await rig.watch(owner, neighbour, kv_events_port=owner.events.port)
    assert not any(status.events_connected for status in rig.fleet.status().values())
    assert "could be that of another pod on its host" in caplog.text

    rig.set_members(owner.name)
    await until(lambda: rig.handles(owner) == [1])


async def test_advertised_socket_beats_a_neighbour_s_default(rig, monkeypatch):
    owner, neighbour = await rig.pod(), await rig.pod(ranks=0)
    neighbour.answer("/kv_event_sources", status=404)
    monkeypatch.setattr(_sources, "DEFAULT_PORT", owner.events.port)
    await rig.watch(neighbour, owner)
    owner.events.publish(stored(1))
    await until(lambda: rig.handles(owner) == [1])
    assert not rig.status(neighbour).events_connected


@pytest.mark.parametrize("topic", ["kv@{name}@org/smol", "kv@127.0.0.1@smol", "kv@{name}"])
async def test_pod_that_dials_us_is_named_by_its_topic(rig, topic):
    port = free_ports()[0]
    member = await rig.pod(dial=port)
    stranger = await rig.pod(dial=port, topic="kv@127.0.0.1:1@smol")
    member.events.topic = topic.format(name=member.name).encode()
    member.events.publish(stored(1))
    await rig.watch(member, kv_events_bind=f"tcp://127.0.0.1:{port}")
    for pod, handle in ((stranger, 9), (member, 2)):
        await pod.events.subscribed()
        pod.events.publish(stored(handle))
    await until(lambda: rig.status(member).events_connected)
    await until(lambda: rig.handles() == rig.handles(member) == [1, 2])


async def test_bare_ip_in_a_topic_names_neither_of_two_pods_on_it(rig, caplog):
    port = free_ports()[0]
    pods = [await rig.pod(dial=port, replay=False, topic="kv@127.0.0.1@smol") for _ in range(2)]
    await rig.watch(*pods, kv_events_bind=f"127.0.0.1:{port}")
    await pods[0].events.subscribed()
    pods[0].events.publish(stored(1))
    await until(lambda: "kv@ip:port@model" in caplog.text)
    assert rig.handles() == []


@pytest.mark.parametrize("address", ["127.0.0.1:{taken}", "5557", "127.0.0.1:70000", "ipc://x"])
async def test_address_that_cannot_be_bound_is_an_input_error(rig, closed_port, address):
    rig.fleet = Fleet(rig.session, rig.observe, kv_events_bind=address.format(taken=closed_port))
    with pytest.raises(InputError, match="--kv-events-bind"):
        await rig.fleet.start()
