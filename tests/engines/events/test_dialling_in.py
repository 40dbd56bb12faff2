"""Pods that dial the picker, and dial it again."""

import asyncio
import socket

import pytest

from picker.core.facts import CacheCleared, EventsLost
from picker.engines.events import sockets as _sockets
from picker.engines.events import subscription, zmtp
from tests.engines.scripted_pod import payload, stored
from tests.support.picker_process import free_ports
from tests.support.waiting import until


@pytest.fixture
def port():
    return free_ports(1)[0]


async def test_batches_that_a_pod_queued_while_the_picker_restarted_are_read(rig, port):
    pod = await rig.pod(dial=port, replay=False)
    pod.events.topic = f"kv@{pod.name}@smol".encode()
    await rig.watch(pod, kv_events_bind=f"127.0.0.1:{port}")
    await pod.events.subscribed()
    await rig.fleet.close()
    await asyncio.sleep(0.05)  # The pod notices, and keeps its subscriber's queue.
    for handle in range(20):
        pod.events.publish(stored(handle))
    await rig.watch(pod, kv_events_bind=f"127.0.0.1:{port}")
    await until(lambda: rig.handles() == list(range(20)))


async def test_publishers_past_the_bound_are_hung_up_on_until_one_leaves(rig, port, monkeypatch):
    monkeypatch.setattr(subscription, "MAX_PUBLISHERS", 1)
    await rig.watch(await rig.pod(), kv_events_bind=f"127.0.0.1:{port}")

    async def dial():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        return await reader.read(1), writer

    (greeting, first), (nothing, second) = await dial(), await dial()
    assert (greeting, nothing) == (b"\xff", b"")
    first.close()
    second.close()
    for _ in range(1000):
        greeting, writer = await dial()
        writer.close()
        if greeting:
            break
    assert greeting == b"\xff"


def message(pod, number):
    return zmtp.encode([f"kv@{pod.name}".encode(), number.to_bytes(8), payload(stored(number))])


async def test_a_batch_in_the_same_read_as_the_handshake_is_read(rig, port):
    pod = await rig.pod(ranks=0)
    await rig.watch(pod, kv_events_bind=f"127.0.0.1:{port}")
    with socket.create_connection(("127.0.0.1", port)) as publisher:
        publisher.sendall(zmtp.opening(b"PUB") + message(pod, 0))
        await until(lambda: rig.handles() == [0])


async def test_a_new_connection_does_not_overtake_what_waits_on_the_old_one(rig, port, monkeypatch):
    monkeypatch.setattr(_sockets, "LONGEST_GATHER_S", 600)
    pod = await rig.pod(ranks=0)
    await rig.watch(pod, kv_events_bind=f"127.0.0.1:{port}")
    rig.fleet.pace_events_by(rig.router)
    with socket.create_connection(("127.0.0.1", port)) as old:
        old.sendall(zmtp.opening(b"PUB"))
        await pod.scraped_again()
        old.sendall(message(pod, 0))
        await until(lambda: rig.handles() == [0])
        old.sendall(b"".join(message(pod, number) for number in range(1, 200)))
        old.shutdown(socket.SHUT_WR)
        with socket.create_connection(("127.0.0.1", port)) as new:
            new.sendall(zmtp.opening(b"PUB"))
            await pod.scraped_again()
            new.sendall(message(pod, 200))
            await until(lambda: rig.router.index.before_lookup() or 200 in rig.handles())
    assert rig.handles() == list(range(201))
    assert not rig.seen(CacheCleared | EventsLost)
