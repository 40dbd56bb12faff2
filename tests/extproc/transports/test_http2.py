"""Our own HTTP/2 at its edges, against the `h2` client and against frames that no client sends."""

import gc
import weakref

import h2.events
import hpack
import pytest
from h2.settings import SettingCodes

from picker.extproc import messages_pb2 as wire
from picker.extproc import names
from picker.extproc.exchange import Exchange
from picker.extproc.transports.http2 import connection as _connection
from picker.extproc.transports.http2 import floods as _floods
from picker.extproc.transports.http2 import frames
from picker.extproc.transports.http2 import service as _service
from picker.extproc.transports.http2.frames import Code, frame
from picker.extproc.transports.http2.stream import RECEIVE_WINDOW
from tests.support.protocol import extproc
from tests.support.protocol.http2 import (
    OPENING,
    PRIVATE,
    Link,
    chunk,
    echoed,
    framed,
    request_headers,
)


@pytest.fixture
async def link():
    link = Link()
    await link.settle()
    yield link
    await link.close()
    assert link.buffers.total_bytes == link.service.open_streams == 0
    assert None not in [each.completed for each in link.handlers]


async def streaming(link):
    stream = link.open(*OPENING)
    await link.settle()
    return stream


async def assert_echoes(link, stream):
    link.send(stream, chunk(b"still here"))
    await link.settle()
    assert echoed(link.replies(stream)).endswith(b"still here")


def goaways(link):
    return [each for each in link.events if isinstance(each, h2.events.ConnectionTerminated)]


async def test_a_chunk_is_echoed_as_it_is_read_without_the_exchange(link, monkeypatch):
    stream = await streaming(link)
    monkeypatch.setattr(Exchange, "receive", None)
    metadata = b"\x42\x00"
    link.client.send_data(stream, framed(chunk(b"one") + metadata, chunk(b"two" * 99) + metadata))
    link.inject(link.client.data_to_send())

    assert link.handlers[0].chunks == [b"one", b"two" * 99]
    assert link.server.output.pieces
    await link.settle()
    assert echoed(link.replies(stream)) == b"one" + b"two" * 99


async def test_padding_priorities_and_unknown_frames_are_skipped(link):
    link.client.send_headers(1, request_headers(), priority_weight=9)
    link.client.prioritize(1, weight=3)
    link.client.send_data(1, framed(*OPENING), pad_length=200)
    await link.settle()
    link.inject(frame(0xEE, 0xFF, 1, b"extension"))
    link.client.send_data(1, b"", pad_length=0)
    link.client.send_data(1, framed(chunk(b"padded")), pad_length=255)
    await link.settle()

    assert echoed(link.replies(1)) == b"padded"


async def test_headers_can_be_padded_and_continued(link):
    long = link.open(*OPENING, headers=[*request_headers(), ("x-long", "~" * 30_000)])
    await link.settle()
    await assert_echoes(link, long)
    block = hpack.Encoder().encode([(*each, True) for each in request_headers()])
    link.inject(frame(frames.HEADERS, frames.PADDED | frames.END_HEADERS, 3, b"\2" + block + b"00"))

    assert len(link.handlers) == 2


async def test_a_repeated_header_block_is_read_against_the_table_as_it_now_is(link):
    # Both blocks add the path to the table and then name the entry before it.
    plain = hpack.Encoder().encode([(*each, True) for each in request_headers()])
    add = lambda path: b"\x44" + bytes([len(path)]) + path  # noqa: E731
    blocks = [plain + add(request_headers()[3][1].encode()), *[plain + add(b"/x") + b"\xbf"] * 2]
    for stream, block in zip((1, 3, 5), blocks, strict=True):
        link.inject(frame(frames.HEADERS, frames.END_HEADERS, stream, block))

    assert len(link.handlers) == 2


async def test_header_blocks_that_take_turns_are_decoded_once(link, monkeypatch):
    def open_two():
        for length in ("1", "2"):
            sized = hpack.NeverIndexedHeaderTuple("content-length", length)
            link.open(headers=[*request_headers(), sized])
        link.inject(link.client.data_to_send())

    open_two()
    open_two()
    monkeypatch.setattr(hpack.Decoder, "decode", None)
    open_two()

    assert len(link.handlers) == 6


async def test_a_smaller_header_table_is_acknowledged_in_the_next_block(link):
    link.client.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    await link.settle()

    await assert_echoes(link, await streaming(link))


async def test_a_ping_is_answered(link):
    link.client.ping(b"12345678")
    await link.settle()

    assert link.events[-1].ping_data == b"12345678"


async def test_a_stream_that_is_not_read_stops_its_sender_and_no_other(link):
    slow, other = await streaming(link), await streaming(link)
    link.unread.add(slow)
    pieces = [bytes([n % 256]) * 10_000 for n in range(400)]
    link.send(slow, *map(chunk, pieces))
    await link.settle()

    assert len(link.unsent[slow]) > 2 << 20
    assert link.buffers.total_bytes < 1.2 * RECEIVE_WINDOW
    await assert_echoes(link, other)
    link.read_again(slow)
    await link.settle()
    assert echoed(link.replies(slow)) == b"".join(pieces)


async def test_a_slow_pick_stops_its_sender(link):
    stream = link.open(extproc.post("/stall", end=True), *[chunk(bytes(10_000))] * 400)
    await link.settle()

    assert len(link.unsent[stream]) > 2 << 20


async def test_a_large_body_gets_more_time_once_the_picker_has_caught_up(link):
    head = wire.ProxyMessage.FromString(extproc.post(mode=wire.BUFFERED))
    head.attributes["envoy.filters.http.ext_proc"][names.ROUTE_NAME] = names.FAIL_CLOSED_ROUTE
    stream, body = link.open(head.SerializeToString()), framed(extproc.body(bytes(2 << 20)))
    link.unsent[stream] += body[:20_000]
    await link.settle()
    assert len(link.replies(stream)) == 1

    link.handlers[0].time_needed_s = lambda: 15
    link.unsent[stream] += body[20_000:100_000]
    await link.settle()
    [_, asking] = link.replies(stream)
    assert extproc.parse(asking).override_message_timeout.seconds == 15


async def test_an_open_stream_is_charged_for_nothing_that_has_passed(link):
    # Messages that come in pieces, wait for a pick, and then wait for room to be echoed.
    chunks = [chunk(bytes(size)) for size in (0, 5, 16_380, 70_000, 200_000)]
    stream = link.open(extproc.post(), extproc.body(bytes(100_000)), OPENING[-1], *chunks)
    link.unread.add(stream)
    await link.settle()
    assert link.buffers.total_bytes > 0

    link.read_again(stream)
    await link.settle()
    assert (link.buffers.total_bytes, link.service.open_streams) == (0, 1)


@pytest.mark.parametrize(
    "messages",
    [
        [extproc.post(extra={"expect": "100-continue"})],
        [extproc.post("/stall"), extproc.body(b"{}"), chunk(b"unread")],
        [extproc.post("/fault", end=True)],
        [*OPENING, chunk(bytes(200_000))],
        [*OPENING, b"\xff"],
    ],
    ids=["before the body", "in the pick", "after a fault", "unread", "after a bad message"],
)
async def test_a_call_that_has_ended_is_freed_without_the_collector(link, messages):
    stream = link.open()
    await link.settle()
    (call,) = map(weakref.ref, link.service._exchanges)
    link.unread.add(stream)
    gc.disable()
    try:
        link.send(stream, *messages)
        await link.settle()
        link.inject(frames.reset(stream, Code.NO_ERROR))
        await link.settle()
        assert call() is None
    finally:
        gc.enable()


async def test_a_window_can_shrink_below_zero_and_grow_again(link):
    stream = await streaming(link)
    link.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1})
    await link.settle()
    link.unread.add(stream)
    link.send(stream, chunk(b"held"))
    link.client.send_data(stream, bytes(link.unsent.pop(stream)), end_stream=True)
    await link.settle()
    assert (echoed(link.replies(stream)), link.headers[stream].get("grpc-status")) == (b"", None)

    link.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 65_535})
    await link.settle()
    assert (echoed(link.replies(stream)), link.headers[stream]["grpc-status"]) == (b"held", "0")


async def test_the_connections_window_is_renewed(monkeypatch):
    monkeypatch.setattr(_connection, "_CONNECTION_WINDOW", 100_000)
    link = Link()
    stream = link.open(extproc.post(), extproc.body(bytes(3 << 20)))
    await link.settle()

    assert echoed(link.replies(stream), "request_body") == bytes(3 << 20)
    await link.close()


async def test_a_sender_that_ignores_its_window_loses_that_stream(link):
    other, stream = await streaming(link), link.open(extproc.post("/stall", end=True))
    await link.settle()
    link.inject(frame(frames.DATA, 0, stream, framed(chunk(bytes(16_000)))) * 70)
    await link.settle()

    assert link.resets == {stream: Code.FLOW_CONTROL_ERROR}
    await assert_echoes(link, other)


async def test_when_buffers_are_full_the_largest_holder_goes():
    link = Link(buffer_bytes=500_000)
    hoarder = link.open()
    link.unsent[hoarder] += framed(bytes(5 << 20))[:490_000]
    await link.settle()
    modest = link.open(extproc.post(), extproc.body(bytes(40_000)))
    await link.settle()

    assert link.resets == {hoarder: Code.ENHANCE_YOUR_CALM}
    assert echoed(link.replies(modest), "request_body") == bytes(40_000)
    await link.close()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x01\0\0\0\x01x", "12"),
        (b"\0\xff\xff\xff\xff", "8"),
        (b"\0\0\0\0\x09cut", "13"),
        (framed(b"\xff"), "3"),
        (framed(chunk(b"fault")), "13"),
    ],
    ids=["compressed", "huge", "cut short", "not protobuf", "our own fault"],
)
async def test_a_bad_message_fails_only_its_stream(link, data, status, caplog):
    stream, other = await streaming(link), await streaming(link)
    link.client.send_data(stream, data, end_stream=True)
    await link.settle()

    assert link.headers[stream]["grpc-status"] == status
    assert link.handlers[0].completed is False
    assert PRIVATE not in caplog.text + str(link.headers)
    await assert_echoes(link, other)


async def test_a_request_that_is_not_grpc_is_no_success(link):
    stream = link.open(headers=request_headers(kind="text/plain"))
    await link.settle()

    assert (link.headers[stream][":status"], link.handlers) == ("415", [])


async def test_what_came_just_before_a_reset_is_still_heard(link):
    stream = await streaming(link)
    link.client.send_data(stream, framed(chunk(b"last", end=True)))
    link.client.reset_stream(stream)
    await link.settle()

    assert (link.handlers[0].chunks, link.handlers[0].completed) == ([b"last"], True)


async def test_frames_for_a_stream_that_has_ended_are_dropped(link):
    other, stream = await streaming(link), link.open(b"\xff")
    await link.settle()
    link.inject(frame(frames.DATA, 0, stream, b"late") + frames.window_update(stream, 1))
    link.inject(frames.reset(stream, Code.NO_ERROR))

    await assert_echoes(link, other)


@pytest.mark.parametrize(
    ("module", "name"), [(_connection, "MAX_STREAMS"), (_service, "MAX_CALLS")]
)
async def test_streams_over_the_limit_are_refused_until_one_ends(link, monkeypatch, module, name):
    monkeypatch.setattr(module, name, 2)
    first, _, third = [await streaming(link) for _ in range(3)]
    assert link.resets == {third: Code.REFUSED_STREAM}

    link.client.reset_stream(first)
    await link.settle()
    await assert_echoes(link, await streaming(link))


@pytest.mark.parametrize("with_data", [True, False])
async def test_rapid_resets_end_a_connection_unless_they_are_clients_leaving(
    link, monkeypatch, with_data
):
    monkeypatch.setattr(_floods, "MAX_IDLE_FRAMES_PER_S", 50)
    for _ in range(100):
        stream = link.open()
        if with_data:
            link.client.send_data(stream, framed(extproc.post()))
        link.client.reset_stream(stream)
    await link.settle()

    assert [each.error_code for each in goaways(link)] == [Code.ENHANCE_YOUR_CALM] * (not with_data)


@pytest.mark.parametrize(
    "offence",
    [
        lambda stream: frames.window_update(stream, 0),
        lambda stream: frames.window_update(stream, frames.MAX_WINDOW),
        lambda stream: frame(frames.DATA, frames.END_STREAM, stream, framed(*OPENING)) * 2,
    ],
)
async def test_resets_that_a_peer_provokes_count_as_its_own(link, monkeypatch, offence):
    monkeypatch.setattr(_floods, "MAX_IDLE_FRAMES_PER_S", 50)
    for _ in range(100):
        stream = link.open()
        link.inject(link.client.data_to_send() + offence(stream))

    assert link.server.finished
    assert len(link.handlers) <= 50


async def test_long_header_blocks_are_decoded_only_so_often(link):
    block = hpack.Encoder().encode([(*each, True) for each in request_headers()])
    # Changes of the table's size are slow to decode, and count towards no header list's size.
    block = b"\x20" * 16_000 + block
    for stream in range(1, 200, 2):
        link.inject(frame(frames.HEADERS, frames.END_HEADERS, stream, block))

    assert link.server.finished
    assert len(link.handlers) * len(block) < 400_000


async def test_keep_alive_pings_never_add_up_to_a_flood(link):
    for _ in range(3):
        link.now_s += 1
        link.inject(frame(frames.PING, frames.ACK, 0, bytes(8)) * 6000)

    assert not link.server.finished


async def test_a_drain_takes_streams_on_their_way_and_refuses_later_ones(link):
    link.server.drain()
    on_its_way = link.open()
    link.inject(link.client.data_to_send())
    notice = link.server.output.take()
    assert notice.startswith(frames.goaway(frames.MAX_STREAM_ID, Code.NO_ERROR))

    link.inject(frame(frames.PING, frames.ACK, 0, notice[-8:]))
    link.open()
    link.inject(link.client.data_to_send())
    expected = frames.goaway(on_its_way, Code.NO_ERROR) + frames.reset(3, Code.REFUSED_STREAM)
    assert link.server.output.take() == expected
    assert not link.server.finished
    link.inject(frames.reset(on_its_way, Code.NO_ERROR))
    assert link.server.finished


_BEGUN = frame(frames.HEADERS, 0, 3)
_BOMB = b"\x40\x01a\x7f\x81\x1e" + bytes(3968) + b"\xbe" * 100
VIOLATIONS = {
    "long frame": (frame(frames.DATA, 0, 1, bytes(16_385))[:9], Code.FRAME_SIZE_ERROR),
    "short ping": (frame(frames.PING, 0, 0, b"1"), Code.FRAME_SIZE_ERROR),
    "short reset": (frame(frames.RST_STREAM, 0, 1), Code.FRAME_SIZE_ERROR),
    "ragged settings": (frame(frames.SETTINGS, 0, 0, b"1"), Code.FRAME_SIZE_ERROR),
    "tiny frames": (frames.settings([(5, 1)]), Code.PROTOCOL_ERROR),
    "huge stream window": (frames.settings([(4, 1 << 31)]), Code.FLOW_CONTROL_ERROR),
    "huge window": (frames.window_update(0, frames.MAX_WINDOW), Code.FLOW_CONTROL_ERROR),
    "empty update": (frames.window_update(0, 0), Code.PROTOCOL_ERROR),
    "ping on a stream": (frame(frames.PING, 0, 1, bytes(8)), Code.PROTOCOL_ERROR),
    "data on no stream": (frame(frames.DATA, 0, 0, b"x"), Code.PROTOCOL_ERROR),
    "data before headers": (frame(frames.DATA, 0, 9, b"x"), Code.PROTOCOL_ERROR),
    "even stream": (frame(frames.HEADERS, frames.END_HEADERS, 4), Code.PROTOCOL_ERROR),
    "push": (frame(frames.PUSH_PROMISE, 0, 1, bytes(4)), Code.PROTOCOL_ERROR),
    "all padding": (frame(frames.DATA, frames.PADDED, 1, b"\x01"), Code.PROTOCOL_ERROR),
    "stray continuation": (frame(frames.CONTINUATION, 0, 1), Code.PROTOCOL_ERROR),
    "data inside headers": (_BEGUN + frame(frames.DATA, 0, 1, b"x"), Code.PROTOCOL_ERROR),
    "bad index": (frame(frames.HEADERS, frames.END_HEADERS, 3, b"\xfe"), Code.COMPRESSION_ERROR),
    "header bomb": (frame(frames.HEADERS, frames.END_HEADERS, 3, _BOMB), Code.ENHANCE_YOUR_CALM),
    "endless headers": (_BEGUN + frame(frames.CONTINUATION, 0, 3) * 64, Code.ENHANCE_YOUR_CALM),
    "long headers": (
        _BEGUN + frame(frames.CONTINUATION, 0, 3, bytes(16_384)) * 5,
        Code.ENHANCE_YOUR_CALM,
    ),
    "ping flood": (frame(frames.PING, frames.ACK, 0, bytes(8)) * 10_001, Code.ENHANCE_YOUR_CALM),
    "settings flood": (frames.settings([]) * 10_001, Code.ENHANCE_YOUR_CALM),
    "priority flood": (frame(frames.PRIORITY, 0, 1, bytes(5)) * 10_001, Code.ENHANCE_YOUR_CALM),
    "window grown past its limit by a setting": (
        frames.window_update(1, 70_000) + frames.settings([(4, frames.MAX_WINDOW)]),
        Code.FLOW_CONTROL_ERROR,
    ),
    "empty data flood": (frame(frames.DATA, 0, 1) * 10_001, Code.ENHANCE_YOUR_CALM),
}


@pytest.mark.parametrize("name", VIOLATIONS)
async def test_a_violation_ends_the_connection_with_its_code_and_releases_its_streams(link, name):
    data, code = VIOLATIONS[name]
    await streaming(link)
    link.inject(data)
    await link.settle()

    assert [(each.error_code, each.last_stream_id) for each in goaways(link)] == [(code, 1)]
    assert link.server.finished
    assert link.handlers[0].completed is False
