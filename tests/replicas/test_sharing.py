"""What one replica does shows in the others, for as long as they are in touch."""

import asyncio
import socket
import time

import pytest

from picker.core.scoring.selector import Request
from picker.errors import InputError
from picker.replicas import addresses as _addresses
from picker.replicas import link as _link
from picker.replicas import mesh as _mesh
from picker.replicas.addresses import parse_peers
from tests.replicas.nodes import PODS, Relay
from tests.support.routing import tokens
from tests.support.waiting import until

PROMPT = tokens(4097)


async def pair(node, host="127.0.0.1"):
    """Each lists both, so they have two links."""
    a, b = node(host), node(host)
    await asyncio.gather(a.start(a, b), b.start(a, b))
    await asyncio.gather(a.has_peers(1), b.has_peers(1))
    return a, b


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no ::1"))],
)
async def test_peers_pick_counts_once_and_its_prefix_is_known_without_events(node, host):
    a, b = await pair(node, host)

    reservation = a.pick(PROMPT)
    await until(b.in_flight)
    assert (b.expected_hit(PROMPT), b.expected_hit(PROMPT, PODS[1])) == (4096, 0)

    a.router.first_token(reservation, time.monotonic())
    a.router.response_stored("resp_1", PODS[0])
    await until(lambda: b.router.pod_with_response("resp_1") == PODS[0])
    assert (a.in_flight(), b.in_flight(), b.router.pods[PODS[0]].own_in_flight) == (1, 1, 0)

    a.router.finish(reservation, served=True)
    await until(lambda: not b.in_flight())
    assert b.expected_hit(PROMPT) == 4096


async def test_failed_moved_and_unreadable_requests_are_followed(node):
    a, b = await pair(node)
    reservation, _ = a.pick(PROMPT), a.pick(None)
    await until(lambda: b.in_flight() == 2)

    a.router.move(reservation, Request(reservation.prompt), PODS[1], time.monotonic())

    await until(lambda: [b.in_flight(pod) for pod in PODS] == [1, 1])
    assert [b.expected_hit(PROMPT, pod) for pod in PODS] == [0, 4096]


async def test_one_sided_list_shares_both_ways_and_a_name_may_resolve_late(node, monkeypatch):
    a, b = node(), node()
    asked = []

    async def resolve(host, *_, **__):
        asked.append(host)
        if len(asked) == 1:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (a.host, 0))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    monkeypatch.setattr(_addresses, "_RESOLVE_S", 0.05)
    await a.start(a)
    await b.start(f"picker.test:{a.port}")
    await asyncio.gather(a.has_peers(1), b.has_peers(1))

    a.pick(PROMPT), b.pick(PROMPT, PODS[1])

    await until(lambda: b.in_flight() and a.in_flight(PODS[1]))


async def test_reservations_go_with_the_link_and_come_back_with_the_next(node):
    a, b = node(), node()
    await b.start(b)
    async with Relay(b) as relay:
        await a.start(relay)
        waiting, decoding, ending = (a.pick(tokens(4097, seed)) for seed in range(3))
        a.router.first_token(decoding, time.monotonic())
        await until(lambda: b.in_flight() == 3)

        relay.flowing.clear()
        relay.cut()
        await until(lambda: not b.in_flight())
        assert b.expected_hit(PROMPT) == 0
        a.router.finish(ending, served=True)
        relay.flowing.set()

        await until(lambda: b.in_flight() == 2)
        assert b.expected_hit(PROMPT) == 4096
        a.router.finish(waiting, served=True)
        a.router.finish(decoding, served=True, cached_tokens=0)
        await until(lambda: not b.in_flight())
        assert b.router.pods[PODS[0]].trust == 1


async def test_many_open_requests_are_told_counted_and_released_between_other_work(
    node, monkeypatch
):
    monkeypatch.setattr(_link, "SLICE_S", 0)
    a, b = node(), node()
    await a.start(a)
    await b.start(b)
    reservations = [a.pick(tokens(100, seed)) for seed in range(200)]
    counts = [0]

    async def watch_until(count):
        while counts[-1] != count:
            await asyncio.sleep(0)
            counts.append(b.in_flight())

    b.replicas._mesh.dial({a.address})
    await watch_until(1)
    for reservation in reservations[100:]:
        a.router.finish(reservation, served=True)
    a.pick(PROMPT, PODS[1])
    await watch_until(100)
    await until(lambda: b.in_flight(PODS[1]) and b.in_flight() == 100)
    closing = asyncio.create_task(a.replicas.close())
    await watch_until(0)
    await closing

    assert len(set(counts)) > 50


async def test_reserve_link_takes_over(node):
    a, b = await pair(node)
    await until(lambda: len(a.replicas._mesh._links) == 2)
    reservation = a.pick(PROMPT)
    (spoken_on,) = a.replicas._mesh.speaking.values()

    spoken_on.close()

    await spoken_on.ended.wait()
    assert a.metric("picker_peers") == 1
    a.pick(PROMPT, PODS[1])
    await until(lambda: [b.in_flight(pod) for pod in PODS] == [1, 1])
    a.router.finish(reservation, served=True)
    await until(lambda: not b.in_flight())


async def test_silent_peers_reservations_are_released(node, monkeypatch):
    monkeypatch.setattr(_link, "HEARTBEAT_S", 0.05)
    a, b = node(), node()
    await b.start(b)
    async with Relay(b) as relay:
        await a.start(relay)
        a.pick(PROMPT)
        await until(b.in_flight)

        relay.flowing.clear()

        await until(lambda: b.failures("silent") and not b.in_flight())


async def test_peer_that_reads_nothing_gets_only_load_and_then_is_dropped(node, monkeypatch):
    monkeypatch.setattr(_link, "CONGESTED_BYTES", 100_000)
    monkeypatch.setattr(_link, "MAX_UNSENT_BYTES", 200_000)
    a, b = await pair(node)
    (link,) = a.replicas._mesh.speaking.values()
    long_prompt = tokens(100_000)

    for _ in range(20):  # With no turn of the loop, nothing leaves.
        a.router.finish(a.pick(long_prompt), served=False)
    assert (link.takes_keys, link.failure) == (False, None)
    for _ in range(2000):
        a.router.finish(a.pick(None), served=False)

    await until(lambda: a.failures("slow") == 1)
    a.pick(PROMPT)
    await until(lambda: b.in_flight() == 1)


async def test_release_with_other_keys_shares_load_alone(node, monkeypatch):
    a, b = node(), node()
    await a.start(a)
    monkeypatch.setattr(_mesh, "KEY_FORMAT", 1000)
    await b.start(a)
    await a.has_peers(1)

    reservation = a.pick(PROMPT)

    await until(b.in_flight)
    assert b.expected_hit(PROMPT) == 0
    a.router.finish(reservation, served=True, cached_tokens=0)
    await until(lambda: not b.in_flight())


async def test_release_with_another_protocol_is_routed_without(node, monkeypatch, caplog):
    a, b = node(), node()
    await a.start(a)
    monkeypatch.setattr(_mesh, "PROTOCOL", 1000)  # What each says, and not what it expects.
    await b.start(a)

    await until(lambda: "protocol differs" in caplog.text)
    assert b.failures("version") >= 1
    assert b.metric("picker_peers") == 0


def test_list_takes_addresses_and_names():
    assert parse_peers("10.0.0.4:9004, [::1]:1,picker.prod.svc:9004,10.0.0.4:9004,") == [
        *(("10.0.0.4", 9004), ("::1", 1), ("picker.prod.svc", 9004))
    ]


@pytest.mark.parametrize(
    "text", ["10.0.0.4", "10.0.0:9004", "::1:9004", "0.0.0.0:9004", "a:0", "a:70000", "[a]:1"]
)
def test_mistake_in_the_list_is_named(text):
    with pytest.raises(InputError, match=r"--peers: .* is not ip:port"):
        parse_peers(text)
