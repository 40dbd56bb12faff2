"""ZeroMQ's wire protocol. The other tests in this folder speak it to the real libzmq."""

import asyncio
from random import Random

import pytest
import zmq

from picker.engines.events import zmtp
from tests.engines.scripted_pod import stored
from tests.support.waiting import until

OPENING = zmtp.opening(b"PUB")


def on_the_wire(rng, message):
    wire = b""
    for at, body in enumerate(message, 1):
        is_long = len(body) > 255 or rng.random() < 0.2
        flags = (at < len(message)) | is_long << 1
        wire += bytes([flags]) + len(body).to_bytes(8 if is_long else 1) + body
    return wire


def fed_in_pieces(rng, wire):
    decoder, messages, at = zmtp.Decoder(), [], 0
    while at < len(wire) and not decoder.is_broken:
        size = rng.choice([1, 2, 9, 300, 5000, decoder.missing_bytes])
        messages += decoder.feed(wire[at : at + size])
        at += size
    return decoder, messages


@pytest.mark.parametrize("seed", range(20))
def test_messages_survive_any_cuts(seed):
    rng, sizes = Random(seed), [0, 1, 8, 255, 256, 3000]
    sent = [[rng.randbytes(rng.choice(sizes)) for _ in range(rng.randint(1, 4))] for _ in range(30)]
    wire = OPENING + b"".join(on_the_wire(rng, each) for each in sent)

    decoder, messages = fed_in_pieces(rng, wire)
    assert messages == sent
    assert (decoder.is_ready, decoder.is_broken, decoder.is_mid_message) == (True, False, False)
    decoder, messages = fed_in_pieces(rng, wire[:-1])
    assert (messages, decoder.is_mid_message) == (sent[:-1], True)


def test_junk_raises_nothing_and_is_never_awaited_past_the_bound():
    for seed in range(200):
        rng = Random(seed)
        decoder, _ = fed_in_pieces(rng, OPENING + bytes(rng.choices(range(8), k=200)))
        assert decoder.is_broken or 0 < decoder.missing_bytes <= zmtp.MAX_FRAME_BYTES


@pytest.mark.parametrize(
    "wire",
    [
        b"HTTP/1.1 400 Bad Request\r\n".ljust(100),
        OPENING.replace(b"NULL\0", b"CURVE"),
        OPENING.replace(b"\x7f\x03", b"\x7f\x01"),
        OPENING.replace(b"READY", b"ERROR"),
        OPENING + b"\x02" + (zmtp.MAX_FRAME_BYTES + 1).to_bytes(8),
        OPENING + b"\x01\x00" * (zmtp.MAX_FRAMES + 1),
        OPENING + b"\x03" + zmtp.MAX_FRAME_BYTES.to_bytes(8),
    ],
    ids=["http", "encrypted", "old", "refusal", "large frame", "many frames", "large topic"],
)
def test_a_peer_that_we_cannot_follow_is_noticed(wire):
    decoder, messages = fed_in_pieces(Random(0), wire)
    assert decoder.is_broken
    assert not messages


async def test_a_port_of_another_protocol_counts_as_refused(rig):
    pod = await rig.pod(replay=False)
    await rig.watch(pod, kv_events_port=int(pod.name.rpartition(":")[2]))
    assert rig.status(pod).refused_event_ports


async def test_a_publisher_that_wants_heartbeats_keeps_the_connection(rig):
    rig.context.setsockopt(zmq.HEARTBEAT_IVL, 20)
    rig.context.setsockopt(zmq.HEARTBEAT_TIMEOUT, 400)
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    for _ in range(40):
        await asyncio.sleep(0.02)
        assert rig.status(pod).events_connected
    pod.events.publish(stored(1))
    await until(lambda: rig.handles() == [1])
