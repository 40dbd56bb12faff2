"""One authenticated connection to another replica. Nothing here waits for the peer."""

import asyncio
import time
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal, Protocol, TypeAlias, cast

from picker.discovery import join_endpoint
from picker.faults import note_fault
from picker.replicas.messages import (
    PROTOCOL,
    FrameReader,
    Heartbeat,
    Hello,
    MalformedError,
    Message,
    frame,
)

HEARTBEAT_S = 1.0
SILENT_BEATS = 5
CONGESTED_BYTES = 4 << 20  # Past this much unsent, picks go without their block keys.
MAX_UNSENT_BYTES = 16 << 20  # Past this, the link is dropped and made anew.
# Lets a request's own reply go out first, and one write carry several messages.
_FLUSH_S = 0.001
SLICE_S = 0.002  # The longest that work for a peer holds the event loop.
_HEARTBEAT = frame(Heartbeat())

Failure: TypeAlias = Literal[
    "unreachable", "secret", "handshake", "version", "silent", "slow", "malformed"
]


class LinkOwner(Protocol):
    def greeted(self, link: "Link", hello: Hello) -> None: ...

    def received(self, link: "Link", message: Message) -> None: ...

    def lost(self, link: "Link") -> None: ...


class Link(asyncio.Protocol):
    """A connection to a peer: framing, heartbeats, and a bounded queue of bytes to send."""

    def __init__(self, own: Hello, owner: LinkOwner) -> None:
        self._loop = asyncio.get_running_loop()
        self.address = ""
        self.hello: Hello | None = None
        self.peer_started_s = 0.0  # On our clock.
        self.failure: Failure | None = None
        self.settled = asyncio.Event()  # The peer has greeted us, or never will.
        self.ended = asyncio.Event()
        self._own = own
        self._owner = owner
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._queue: list[bytes] = []
        self._unsent_bytes = 0
        self._silent_beats = 0
        self._behind = False

    @property
    def takes_keys(self) -> bool:
        """A peer that has fallen behind is told of load alone, which is far shorter."""
        return self.shares_keys and self._unsent_bytes < CONGESTED_BYTES

    @property
    def shares_keys(self) -> bool:
        """Whether the peer's block keys mean what ours do.

        If not, only load and stored responses are shared.
        """
        return self.hello is not None and self.hello.key_format == self._own.key_format

    def send(self, data: bytes) -> None:
        if self._transport is None:
            return
        if not self._queue:
            self._loop.call_later(_FLUSH_S, self._flush)
        self._queue.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self.close("slow")

    def close(self, failure: Failure | None = None) -> None:
        """The owner hears of it in a later iteration of the event loop."""
        if transport := self._transport:
            self._transport, self.failure = None, failure
            self._queue.clear()
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # A link between two workers is a pair of sockets, which has no address.
        host, port, *_ = transport.get_extra_info("peername") or ("localhost", 0)
        self.address = join_endpoint(host.removeprefix("::ffff:"), port)
        self.send(frame(self._own))
        self._loop.call_later(HEARTBEAT_S, self._beat)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        if not self._behind:
            self._take_messages()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.settled.set()
        self.ended.set()
        self._owner.lost(self)

    def _take_messages(self) -> None:
        """While we are behind nothing more is read, so the backlog is the peer's to bound."""
        if self.hello is not None:
            self._silent_beats = 0
        was_behind, self._behind = self._behind, False
        try:
            messages = takewhile(lambda _: self._transport, self._reader.messages())
            self._behind = _run_slice(map(self._receive, messages))
        except MalformedError:
            self.close("malformed")
        except Exception as error:
            note_fault(error, "taking a message from a replica")
            self.close("malformed")
        if self._transport is None:
            return
        if self._behind:
            self._loop.call_soon(self._take_messages)
        if self._behind != was_behind:
            (self._transport.pause_reading if self._behind else self._transport.resume_reading)()

    def _receive(self, message: Message) -> None:
        if isinstance(message, Hello) != (self.hello is None):
            raise MalformedError("a greeting comes first, and once")
        if not isinstance(message, Hello):
            self._owner.received(self, message)
        elif message.protocol != PROTOCOL:
            self._flush()  # So that the peer, too, can say why.
            self.close("version")
        else:
            self.hello, self.peer_started_s = message, self._loop.time() - message.age_s
            self.settled.set()
            self._owner.greeted(self, message)

    def _flush(self) -> None:
        # Emptied first: only a message that finds the queue empty sets the next timer.
        queue, self._queue = self._queue, []
        if self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(queue))
            self._unsent_bytes = self._transport.get_write_buffer_size()

    def _beat(self) -> None:
        # Counted in beats, not seconds, so that a pause of our own is not blamed on the peer.
        self._silent_beats += 1
        if self._silent_beats > SILENT_BEATS:
            self.close("silent")
        if self._transport:
            self._loop.call_later(HEARTBEAT_S, self._beat)  # First, so that no fault ends the beat.
            self.send(_HEARTBEAT)


def run_in_slices(steps: Iterator[object]) -> None:
    """Does long work a time slice at a time, so that requests are served in between."""
    if _run_slice(steps):
        asyncio.get_running_loop().call_soon(run_in_slices, steps)


def _run_slice(steps: Iterator[object]) -> bool:
    """Takes steps for `SLICE_S`, and returns whether any may be left."""
    deadline_s = time.perf_counter() + SLICE_S
    return any(time.perf_counter() > deadline_s for _ in steps)
