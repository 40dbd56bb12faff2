"""Whole sessions, bent at random: nothing faults, passes a bound or is left behind."""

import asyncio
from random import Random

import hpack

from picker.extproc.exchange import Exchange
from picker.extproc.transports.http2 import call as _call
from picker.extproc.transports.http2 import frames
from picker.extproc.transports.http2.frames import Code, frame
from picker.extproc.watching import WatchingExchange
from tests.support.protocol import extproc
from tests.support.protocol.fuzz import cut, mutated, seeds
from tests.support.protocol.http2 import OPENING, PROCESS, Link, chunk, framed, request_headers

BUFFER_BYTES = 60_000
HEALTH = "/grpc.health.v1.Health/"
MESSAGES = [
    *(chunk(b"x" * size, end) for size in (0, 5, 200, 20_000) for end in (False, False, True)),
    *OPENING,
    extproc.post("/stall", end=True),
    extproc.trailers("request_trailers"),
    extproc.trailers("response_trailers"),
]


def opening(random, encoder, stream):
    path = random.choice([PROCESS] * 6 + [HEALTH + "Check", HEALTH + "Watch", "/other"])
    block = encoder.encode(request_headers(path), huffman=random.random() < 0.5)
    split = random.randrange(len(block))
    return [
        frame(frames.HEADERS, 0, stream, block[:split]),
        frame(frames.CONTINUATION, frames.END_HEADERS, stream, block[split:]),
        frame(frames.DATA, 0, stream, framed(*OPENING) if path == PROCESS else framed(b"")),
    ]


def message(random, stream):
    content = random.choice(MESSAGES)
    data = framed(mutated(random, content) if random.random() < 0.1 else content)
    size, padded = random.choice([100, 16_000]), random.random() < 0.2
    return [
        frame(frames.DATA, frames.PADDED, stream, b"\2" + piece + bytes(2))
        if padded
        else frame(frames.DATA, 0, stream, piece)
        for piece in (data[start : start + size] for start in range(0, len(data), size))
    ]


def control(random, stream):
    size = random.choice([0, 1, 1, 100, 100, 70_000, 70_000, frames.MAX_WINDOW - 70_000])
    return random.choice(
        [
            frames.window_update(stream, size),
            frames.window_update(0, size or 1),
            frames.settings([(4, size), (1, 0)]),
            frames.reset(stream, Code.NO_ERROR),
            frame(frames.DATA, frames.END_STREAM, stream),
            frame(frames.HEADERS, frames.END_HEADERS | random.randrange(2), stream),
            frame(frames.PING, random.randrange(2), 0, b"draining"),
        ]
    )


def session(random):
    encoder, streams = hpack.Encoder(), []
    sent = [frames.PREFACE, frames.settings([(4, random.choice([0, 50, 65_535]))])]
    for _ in range(random.randrange(1, 40)):
        if not streams or random.random() < 0.15:
            streams.append(2 * len(streams) + 1)
            sent += opening(random, encoder, streams[-1])
        elif random.random() < 0.6:
            sent += message(random, random.choice(streams))
        else:
            sent.append(control(random, random.choice(streams)))
    for _ in range(random.choice([0, 0, 1, 3])):
        place = random.randrange(len(sent))
        sent[place] = mutated(random, sent[place])
    return sent


def assert_well_formed(output):
    """Each stream gets headers before data, and after its end a reset at most."""
    started, ended, position = set(), set(), 0
    while position < len(output):
        word, flags, stream = frames.HEAD.unpack_from(output, position)
        length, kind = divmod(word, 256)
        position += frames.HEAD_BYTES + length
        assert length <= frames.FRAME_BYTES
        assert stream not in ended or kind == frames.RST_STREAM
        assert stream in started or kind != frames.DATA
        if kind == frames.HEADERS:
            started.add(stream)
        if kind == frames.RST_STREAM or (kind == frames.HEADERS and flags & frames.END_STREAM):
            ended.add(stream)
    assert position == len(output)


async def play(random):
    link = Link(random.choice([Exchange, Exchange, WatchingExchange]), BUFFER_BYTES)
    server, output, pending = link.server, bytearray(), b""
    for sent in [*session(random), b""]:
        pending += sent
        if sent and random.random() < 0.5:
            continue
        for piece in cut(random, pending):
            if not server.finished:
                link.inject(piece)
        pending = b""
        for _ in range(random.randrange(3)):
            await asyncio.sleep(0)
        output += server.output.take()
        server.output.make_room()
        if random.random() < 0.02:
            server.drain()
        assert 0 <= link.buffers.total_bytes <= BUFFER_BYTES
        assert server.output.window >= 0
    await link.close()

    assert_well_formed(output + server.output.take())
    assert link.buffers.total_bytes == link.service.open_streams == 0
    assert None not in [each.completed for each in link.handlers]


async def test_bent_sessions(monkeypatch):
    faults = []
    monkeypatch.setattr(_call, "log_fault", faults.append)
    for seed in seeds(400):
        try:
            await play(Random(seed))
            if faults:
                raise faults[0]
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
