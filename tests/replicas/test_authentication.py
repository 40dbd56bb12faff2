"""Only holders of the secret are heard, and only once."""

import asyncio
import contextlib
import ssl

import pytest

from picker.replicas import mesh as _mesh
from picker.replicas.messages import PROTOCOL, Hello, Picked, frame
from picker.replicas.tls import tls_contexts
from tests.replicas.nodes import PODS, SECRET, Relay
from tests.support.routing import tokens
from tests.support.waiting import until

PROMPT = tokens(4097)
GREETING = frame(Hello(PROTOCOL, 0, "stranger", 0))
PICK = frame(Picked(0, PODS[0], True, 100, 0))


async def say(node, data, tls=None):
    """Returns what the replica answers before it hangs up."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection(node.host, node.port, ssl=tls)
        with contextlib.closing(writer):
            writer.write(data)
            return await reader.read()
    return b""


async def test_wrong_secret_is_logged_once_and_counted(node, caplog):
    a, b = node(), node()
    await a.start(a)
    await b.start(a, secret=b"some other secret")

    await until(lambda: b.failures("secret") >= 3)

    (line,) = [each.message for each in caplog.records if each.levelname != "INFO"]
    assert a.address in line
    assert "the same --secret-file" in line
    assert a.metric("picker_peers") == b.metric("picker_peers") == 0


@pytest.mark.parametrize("credentials", ["plain", "no certificate", "another secret"])
async def test_caller_without_the_secret_is_told_nothing_and_not_heard(node, credentials):
    a = node()
    await a.start(a)
    tls = None
    if credentials != "plain":
        tls = ssl.create_default_context() if credentials == "no certificate" else None
        tls = tls or tls_contexts(b"some other secret")[0]
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE

    answer = await say(a, GREETING + PICK, tls)

    await until(lambda: a.failures("handshake") + a.failures("secret") == 1)
    assert b"instance" not in answer
    assert (a.metric("picker_peers"), a.in_flight()) == (0, 0)


async def test_recorded_traffic_shows_nothing_and_cannot_be_played_again(node):
    a, b = node(), node()
    await b.start(b)
    async with Relay(b) as relay:
        await a.start(relay)
        a.pick(PROMPT)
        await until(b.in_flight)
        await a.replicas.close()
    await until(lambda: not b.in_flight())

    await say(b, relay.heard)

    await until(lambda: b.failures("handshake") == 1)
    assert b.in_flight() == 0
    assert PODS[0].encode() not in relay.heard


async def test_altered_traffic_ends_the_link_and_the_next_one_mends_it(node):
    a, b = node(), node()
    await b.start(b)
    async with Relay(b) as relay:
        await a.start(relay)
        (link,) = a.replicas._mesh.speaking.values()

        def flip_one_bit(data):
            relay.alter = lambda data: data
            return data[:-1] + bytes([data[-1] ^ 1])

        relay.alter = flip_one_bit
        a.pick(PROMPT)

        await link.ended.wait()
        await until(lambda: b.in_flight() == 1)


async def test_pick_holds_no_token_id(node, monkeypatch):
    a, b = node(), node()
    await b.start(b)
    await a.start(b)
    (link,) = a.replicas._mesh.speaking.values()
    sent = []
    monkeypatch.setattr(link, "send", sent.append)
    prompt = tokens(100_000)

    a.pick(prompt)

    (data,) = sent
    assert 1000 < len(data) < 51_000
    assert not any(prompt[start : start + 8] in data for start in range(0, len(prompt), 444))


@pytest.mark.parametrize(
    "data",
    [PICK, GREETING * 2, GREETING + PICK + frame(Picked(1, PODS[0], True, 100, 0, b"no keys"))],
    ids=["no greeting", "two greetings", "bad keys"],
)
async def test_peer_that_talks_nonsense_is_dropped_with_its_reservations(node, data):
    a = node()
    await a.start(a)

    await say(a, data, tls_contexts(SECRET)[0])

    await until(lambda: a.failures("malformed") == 1)
    assert a.in_flight() == 0


async def test_idle_connections_keep_no_replica_out(node, monkeypatch):
    monkeypatch.setattr(_mesh, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(_mesh, "HANDSHAKE_S", 600)
    a, b = node(), node()
    await a.start(a)
    idle = [await asyncio.open_connection(a.host, a.port) for _ in range(12)]

    await b.start(a)

    await a.has_peers(1)
    await until(lambda: sum(reader.at_eof() for reader, _ in idle) >= 8)
    for _, writer in idle:
        writer.close()
