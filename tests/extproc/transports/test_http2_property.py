"""However bytes are cut, our transport answers as the plain exchange does."""

import asyncio
import contextlib

from h2.settings import SettingCodes
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.extproc.events import ProtocolError
from picker.extproc.exchange import Exchange
from picker.extproc.handler import run_exchange
from picker.extproc.watching import WatchingExchange
from tests.support.protocol import extproc
from tests.support.protocol.http2 import MAX_BODY_BYTES, Handler, Link, chunk, framed

OPENING = [
    extproc.post(extra={"x-request-id": "1"}),
    extproc.body(b"{}"),
    extproc.response(kind="text/event-stream"),
]
# Around each length at which a field's header grows.
SIZES = st.sampled_from([0, 1, 2, 119, 121, 125, 126, 127, 128, 16_370, 16_381, 16_384, 70_000])
BODIES = st.binary(max_size=20) | SIZES.map(lambda size: b"\x2a" * size)
# Metadata, observability mode, an end in a second copy of the field, another phase, and junk.
TAILS = st.sampled_from([b""] * 9 + [b"\x42\0", b"\x50\1", b"\x2a\2\x10\1", b"\x3a\0", b"\xff"])
CHUNKS = st.builds(lambda body, end, tail: chunk(body, end) + tail, BODIES, st.booleans(), TAILS)


async def without_a_transport(exchange, messages):
    handler, replies, remaining = Handler(), [], iter(messages)

    async def receive():
        return next(remaining, None)

    async def send(reply):
        replies.append(reply)

    with contextlib.suppress(ProtocolError):
        await run_exchange(exchange(MAX_BODY_BYTES), handler, receive, send)
    return replies, handler.chunks, handler.completed


@settings(max_examples=150)
@given(
    st.sampled_from([Exchange, WatchingExchange]),
    st.lists(CHUNKS, max_size=8),
    st.lists(st.integers(1, 300), max_size=8),
    st.sampled_from([7, 1000, 1 << 18]),
    st.sampled_from([900, 65_535]),
)
def test_replies_do_not_depend_on_how_bytes_are_cut(exchange, chunks, cuts, read_bytes, window):
    async def run():
        link = Link(exchange, read_bytes=read_bytes)
        await link.settle()
        link.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        stream, data = link.open(*OPENING), framed(*chunks)
        for cut in [0, *cuts, len(data)]:
            link.unsent[stream] += data[:cut]
            data = data[cut:]
            await link.settle()
        await link.close()
        seen = link.replies(stream), link.handlers[0].chunks, link.handlers[0].completed
        expected = await without_a_transport(exchange, OPENING + chunks)
        assert [extproc.parse(each) for each in seen[0]] == list(map(extproc.parse, expected[0]))
        assert seen[1:] == expected[1:]

    asyncio.run(run())
