"""A transport with a scripted handler, and an HTTP/2 client joined to it without a socket."""

import asyncio
import contextlib
from collections import defaultdict

import h2.config
import h2.connection
import h2.events

from picker.extproc import messages_pb2 as wire
from picker.extproc.events import Refusal, Route
from picker.extproc.exchange import Exchange
from picker.extproc.names import SERVICE
from picker.extproc.transports.choice import new_transport
from picker.extproc.transports.http2.connection import Connection
from picker.extproc.transports.http2.frames import Violation
from picker.extproc.transports.http2.stream import Buffers
from tests.support.picker_process import free_ports
from tests.support.protocol import extproc

PROCESS = f"/{SERVICE}/Process"
POD = "10.0.0.1:8000"
PRIVATE = "text of a prompt"
MAX_BODY_BYTES = 8 << 20
OPENING = [extproc.post(), extproc.body(b"{}"), extproc.response(kind="text/event-stream")]


class Handler:
    """The path `/stall` is never picked, `/fault` raises, and so does the chunk `fault`."""

    def __init__(self):
        self.picking = False
        self.chunks = []
        self.completed = None

    async def pick(self, request):
        if request.headers.get(":path") == "/fault":
            raise LookupError(PRIVATE)
        self.picking = True
        if request.headers.get(":path") == "/stall":
            try:
                await asyncio.Event().wait()
            finally:
                self.picking = False
        return Route(POD)

    def time_needed_s(self):
        return None

    def too_large(self, request):
        return Refusal(413, "request_too_large", "Too large.")

    def response_started(self, response):
        pass

    def response_data(self, data):
        if data == b"fault":
            raise ZeroDivisionError(PRIVATE)
        self.chunks.append(data)

    def close(self, *, completed):
        if self.completed is None:
            self.completed = completed


def scripted(name="builtin", exchange=Exchange):
    """Returns the transport, and the list that gains a handler for each stream."""
    handlers = []

    def new_handler():
        handlers.append(Handler())
        return handlers[-1]

    transport = new_transport(name, lambda: exchange(MAX_BODY_BYTES), new_handler, MAX_BODY_BYTES)
    return transport, handlers


@contextlib.asynccontextmanager
async def listening(name="builtin", certificates=None):
    transport, handlers = scripted(name)
    transport.handlers = handlers
    transport.port, transport.health_port = free_ports(2)
    transport.address = f"127.0.0.1:{transport.port}"
    await transport.start(transport.address, f"127.0.0.1:{transport.health_port}", certificates)
    try:
        yield transport
    finally:
        await transport.stop()


def chunk(data, end=False):
    return extproc.body(data, phase="response_body", end=end)


def framed(*messages):
    return b"".join(b"\0" + len(each).to_bytes(4) + each for each in messages)


def unframed(data):
    messages, start = [], 0
    while start < len(data):
        end = start + 5 + int.from_bytes(data[start + 1 : start + 5])
        if end > len(data):
            break
        messages.append(bytes(data[start + 5 : end]))
        start = end
    return messages


def echoed(replies, phase="response_body"):
    parsed = map(wire.Reply.FromString, replies)
    return b"".join(extproc.echoed(each).body for each in parsed if each.HasField(phase))


def request_headers(path=PROCESS, kind="application/grpc"):
    target = [(":method", "POST"), (":scheme", "http"), (":authority", "picker"), (":path", path)]
    return [*target, ("content-type", kind), ("te", "trailers")]


class Link:
    """The `h2` package checks all that the server sends. `unread` streams give no credit."""

    def __init__(self, exchange=Exchange, buffer_bytes=1 << 30, read_bytes=1 << 18):
        self.service, self.handlers = scripted(exchange=exchange)
        self.buffers = Buffers(buffer_bytes)
        self.server = Connection(self.service.accept, self.buffers, lambda: None)
        self.client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.client.initiate_connection()
        self.read_bytes = read_bytes
        self.now_s = 0.0
        self.unsent = defaultdict(bytearray)
        self.unread = set()
        self.data = defaultdict(bytearray)
        self.headers = defaultdict(dict)
        self.resets = {}
        self.events = []

    def open(self, *messages, headers=None):
        stream = self.client.get_next_available_stream_id()
        self.client.send_headers(stream, headers or request_headers())
        self.send(stream, *messages)
        return stream

    def send(self, stream, *messages):
        self.unsent[stream] += framed(*messages)

    def replies(self, stream):
        return unframed(self.data[stream])

    def read_again(self, stream):
        self.unread.remove(stream)
        self.client.increment_flow_control_window(1 << 30, stream)

    def inject(self, data):
        """Bypasses the client."""
        with contextlib.suppress(Violation):
            for start in range(0, len(data), self.read_bytes):
                self.server.receive(data[start : start + self.read_bytes], self.now_s)

    async def settle(self):
        while True:
            self._send_what_fits()
            self.inject(sent := self.client.data_to_send())
            for _ in range(4):
                await asyncio.sleep(0)
            received = self.server.output.take()
            self.server.output.make_room()
            if not (sent or received or self.server.output.pieces):
                return
            for event in self.client.receive_data(received):
                self._note(event)

    async def close(self):
        self.server.close()
        await self.service.stop()

    def _send_what_fits(self):
        for stream, data in self.unsent.items():
            while data and stream not in self.resets:
                size = min(self.client.local_flow_control_window(stream), 16_384, len(data))
                if size <= 0:
                    break
                self.client.send_data(stream, bytes(data[:size]))
                del data[:size]

    def _note(self, event):
        self.events.append(event)
        match event:
            case h2.events.DataReceived() if event.stream_id in self.unread:
                self.data[event.stream_id] += event.data
                self.client.increment_flow_control_window(len(event.data))
            case h2.events.DataReceived():
                self.data[event.stream_id] += event.data
                self.client.acknowledge_received_data(len(event.data), event.stream_id)
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                self.headers[event.stream_id].update(event.headers)
            case h2.events.StreamReset():
                self.resets[event.stream_id] = event.error_code
