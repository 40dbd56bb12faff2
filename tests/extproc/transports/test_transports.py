"""Both transports behave alike over real sockets, to grpcio's and nghttp2's clients."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from picker import faults
from picker.errors import InputError
from picker.extproc.tls import CertificateFiles
from picker.extproc.transports.http2 import frames
from picker.extproc.transports.http2 import socket as _socket
from picker.extproc.transports.transport import READINESS_NAMES
from tests.support.programs import tool
from tests.support.protocol import extproc
from tests.support.protocol.http2 import (
    MAX_BODY_BYTES,
    OPENING,
    POD,
    PRIVATE,
    PROCESS,
    chunk,
    echoed,
    framed,
    listening,
    unframed,
)
from tests.support.waiting import until

STATUS = health_pb2.HealthCheckResponse
GRPC_HEADERS = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
both = pytest.mark.parametrize("name", ["builtin", "grpcio"])


@pytest.fixture(params=["builtin", "grpcio"])
async def server(request):
    async with listening(request.param) as transport:
        yield transport


@pytest.fixture
async def channel(server):
    async with grpc.aio.insecure_channel(server.address) as channel:
        yield channel


async def begin(channel, *messages):
    call = channel.stream_stream(PROCESS)()
    for message in messages:
        await call.write(message)
    return call


async def streaming(channel):
    call = await begin(channel, *OPENING)
    for _ in range(3):
        await call.read()
    return call


async def echo_of(call, data):
    await call.write(chunk(data))
    return echoed([await call.read()])


async def run(*command):
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output


async def test_large_bodies_pass_both_ways(server, channel):
    body = bytes(range(256)) * 20_000
    messages = [extproc.post(), extproc.body(body), extproc.response(), chunk(body, end=True)]
    call = channel.stream_stream(PROCESS)(iter(messages))
    replies = [each async for each in call]

    assert extproc.destination(extproc.parse(replies[0])) == POD
    assert echoed(replies, "request_body") == echoed(replies) == body
    assert (await call.code(), server.handlers[0].completed) == (grpc.StatusCode.OK, True)


async def test_one_message_over_the_body_limit_gets_413(channel):
    call = await begin(channel, extproc.post(), extproc.body(bytes(MAX_BODY_BYTES + 1)))

    assert extproc.parse(await call.read()).immediate_response.status.code == 413
    assert await call.code() == grpc.StatusCode.OK


async def test_a_reset_cancels_a_pick_and_closes_its_handler(server, channel):
    call = await begin(channel, extproc.post("/stall", end=True))
    await until(lambda: server.handlers and server.handlers[0].picking)
    assert (server.open_streams, server.idle_s) == (1, 0)
    call.cancel()
    await until(lambda: server.open_streams == 0)

    assert (server.handlers[0].picking, server.handlers[0].completed) == (False, False)


async def test_a_lost_connection_closes_its_handlers(server, channel):
    calls = [await streaming(channel) for _ in range(3)]
    await channel.close()
    await until(lambda: server.open_streams == 0)

    assert [each.completed for each in server.handlers] == [False] * len(calls)


async def test_a_failed_stream_says_why_and_leaves_its_neighbour(channel):
    neighbour = await streaming(channel)
    disordered = await begin(channel, extproc.body(b"{}"))
    faulty = await begin(channel, extproc.post("/fault", end=True))

    assert await disordered.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert await disordered.details() == "request_body came out of order"
    assert await faulty.code() != grpc.StatusCode.OK
    assert await channel.unary_unary("/no/method")(b"").code() == grpc.StatusCode.UNIMPLEMENTED
    assert await echo_of(neighbour, b"on") == b"on"


async def test_the_text_of_a_fault_reaches_neither_the_log_nor_the_proxy(
    server, channel, caplog, monkeypatch
):
    monkeypatch.setattr(faults, "_logged", set())
    call = await begin(channel, extproc.post("/fault", end=True))

    assert PRIVATE not in await call.details() + caplog.text
    assert "LookupError" in caplog.text
    assert (await call.code(), server.handlers[0].completed) == (grpc.StatusCode.INTERNAL, False)


@pytest.mark.parametrize("port", ["port", "health_port"])
async def test_health_can_be_checked_and_watched(server, port):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{getattr(server, port)}") as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        live, ready, other = (
            health_pb2.HealthCheckRequest(service=name) for name in ("liveness", "", "other")
        )
        assert (await stub.Check(live)).status == STATUS.SERVING
        assert await stub.Check(other).code() == grpc.StatusCode.NOT_FOUND
        assert (await stub.Watch(other).read()).status == STATUS.SERVICE_UNKNOWN
        watch = stub.Watch(ready)
        assert (await watch.read()).status == STATUS.NOT_SERVING
        await server.set_health(READINESS_NAMES, True)
        assert (await watch.read()).status == STATUS.SERVING


async def test_a_drain_finishes_open_streams_and_takes_no_new_ones(server, channel):
    call = await streaming(channel)
    draining = asyncio.create_task(server.refuse_new_streams(200))
    check = health_pb2_grpc.HealthStub(channel).Check
    while await check(health_pb2.HealthCheckRequest()).code() == grpc.StatusCode.OK:
        await asyncio.sleep(0.01)

    assert await echo_of(call, b"on") == b"on"
    assert not draining.done()
    await call.done_writing()
    assert await call.code() == grpc.StatusCode.OK
    await asyncio.wait_for(draining, 60)


async def test_the_local_socket_replaces_a_stale_one_and_outlasts_a_drain(server):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        with pytest.raises(InputError, match="No such file"):
            await server.listen_locally(Path(folder, "missing", "socket"))
        (path := Path(folder, "socket")).touch()
        await server.listen_locally(path)
        await server.refuse_new_streams(0)

        assert path.stat().st_mode & 0o777 == 0o666
        async with grpc.aio.insecure_channel(f"unix:{path}") as channel:
            assert await echo_of(await streaming(channel), b"on") == b"on"


async def test_a_drain_cuts_streams_that_outlast_it(server, channel):
    call = await streaming(channel)
    await server.refuse_new_streams(0.05)

    assert await call.code() != grpc.StatusCode.OK
    await until(lambda: server.handlers[0].completed is False)


@both
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_nghttp2_with_padding_and_small_windows(name, scheme, tmp_path):
    pieces = [str(n).encode() * 50 for n in range(300)]
    (upload := tmp_path / "upload").write_bytes(framed(*OPENING, *map(chunk, pieces)))
    async with listening(name, CertificateFiles(None) if scheme == "https" else None) as server:
        request = [*GRPC_HEADERS, "-d", upload, f"{scheme}://{server.address}{PROCESS}"]
        awkward = ["--window-bits=10", "--header-table-size=0", "--no-verify-peer"]
        # grpcio takes no padding.
        awkward += ["--padding=99", "--continuation"] * (name == "builtin")
        output = await run(tool("nghttp"), *awkward, *request)
        upload.write_bytes(framed(*OPENING, chunk(b"end", end=True)))
        report = await run(tool("h2load"), "-n100", "-c4", "-m25", *request)

    assert echoed(unframed(output)) == b"".join(pieces)
    assert b"100 succeeded" in report
    assert [each.completed for each in server.handlers[1:]] == [True] * 100


@pytest.mark.parametrize(
    ("secure", "greeting", "said"),
    [
        (True, frames.PREFACE, "it speaks no TLS"),
        (False, b"\x16\x03\x01", "it speaks TLS"),
        (False, b"GET / HTTP/1.1\r\n\r\n", "it speaks no HTTP/2"),
    ],
)
async def test_the_wrong_protocol_is_named_once(secure, greeting, said, caplog):
    async with listening(certificates=CertificateFiles(None) if secure else None) as server:
        for _ in range(2):
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(greeting)
            await reader.read()
            writer.close()

    assert caplog.text.count(said) == 1


async def test_silent_and_surplus_connections_are_dropped(monkeypatch):
    monkeypatch.setattr(_socket, "MAX_CONNECTIONS", 1)
    async with listening() as server, grpc.aio.insecure_channel(server.address) as channel:
        call = await streaming(channel)
        surplus, first = await asyncio.open_connection("127.0.0.1", server.port)
        assert await asyncio.wait_for(surplus.read(), _socket.HANDSHAKE_LIMIT_S / 2) == b""
        monkeypatch.setattr(_socket, "HANDSHAKE_LIMIT_S", 0.01)
        silent, second = await asyncio.open_connection("127.0.0.1", server.health_port)

        assert await silent.read() == b""
        assert await echo_of(call, b"on") == b"on"
        first.close()
        second.close()


@pytest.fixture
async def raw():
    """A bare socket with one response under way and wide windows, and the server's end of it."""
    block = b"\x83\x0f\x10\x10application/grpc\x04" + bytes([len(PROCESS)]) + PROCESS.encode()
    hello = frames.PREFACE + frames.settings([(4, 1 << 30)]) + frames.window_update(0, 1 << 30)
    hello += frames.frame(frames.HEADERS, frames.END_HEADERS, 1, block)
    async with listening() as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(hello + frames.frame(frames.DATA, 0, 1, framed(*OPENING)))
        await reader.readuntil(POD.encode())
        (peer,) = server._main.peers
        yield reader, writer, server.handlers[0], peer._transport
        writer.close()


def chunk_frame(size):
    return frames.frame(frames.DATA, 0, 1, framed(chunk(bytes(size))))


async def fill(writer, handler, socket):
    """Sends until the server stops reading. Returns how many chunks of 16,000 bytes that took."""
    sent = 0
    while socket.is_reading():
        assert sent < 10_000
        writer.write(chunk_frame(16_000) * 10)
        sent += 10
        await until(lambda count=sent: len(handler.chunks) == count or not socket.is_reading())
    return sent


async def test_a_peer_that_reads_nothing_is_not_read_until_it_does(raw):
    reader, writer, handler, socket = raw
    sent = await fill(writer, handler, socket)
    assert socket.get_write_buffer_size() < 2 << 20

    writer.write(chunk_frame(16_000))
    await reader.readexactly((sent + 1) * 16_000)
    await until(lambda: len(handler.chunks) == sent + 1)


async def test_a_peer_that_goes_on_reading_nothing_is_dropped(raw, monkeypatch, caplog):
    monkeypatch.setattr(_socket, "STALL_LIMIT_S", 0.01)
    _, writer, handler, socket = raw
    await fill(writer, handler, socket)
    await until(lambda: handler.completed is False)

    assert "left our replies unread" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "also", "rests"),
    [
        ([200, 200], b"", True),
        ([200], b"", False),
        ([200, 200], frames.frame(frames.DATA, 0, 1, framed(chunk(b"", end=True))), False),
        ([9000, 9000], b"", False),
        ([200, 200], frames.frame(frames.PING, 0, 0, bytes(8)), False),
    ],
)
async def test_only_a_read_of_several_small_chunks_is_followed_by_a_rest(
    raw, monkeypatch, sizes, also, rests
):
    monkeypatch.setattr(_socket, "REST_S", 3600)
    reader, writer, _, socket = raw
    writer.write(b"".join(map(chunk_frame, sizes)) + also)
    for size in sizes:
        await reader.readuntil(bytes(size))

    assert socket.is_reading() != rests


def test_our_own_transport_does_not_load_grpcio():
    code = "import sys, picker.extproc.transports.http2.service; sys.exit('grpc' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
