"""Joins connections to sockets: one pass over each read, and one write for it."""

import asyncio
import logging
import socket
import ssl
import time
from pathlib import Path
from typing import cast

from picker.extproc.tls import CertificateFiles
from picker.extproc.transports.http2.call import log_fault
from picker.extproc.transports.http2.cipher import Cipher
from picker.extproc.transports.http2.connection import Accept, Connection
from picker.extproc.transports.http2.frames import Code, Violation
from picker.extproc.transports.http2.stream import WRITE_BYTES, Buffers
from picker.extproc.transports.transport import local_socket
from picker.sockets import bound_socket

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096  # On each port.
HANDSHAKE_LIMIT_S = 20.0  # Up to the peer's first SETTINGS.
STALL_LIMIT_S = 60.0  # For a peer that reads nothing.
# Waking, TLS and the system calls cost ten times what a chunk does. So a connection whose read held
# several small chunks and nothing else is left alone this long, and its next read holds many.
REST_S = 0.002
_SMALL_CHUNK_BYTES = 2048
_LINGER_S = 20.0
_KEEPALIVE_IDLE_S = 60
_COMPLAINT_INTERVAL_S = 60.0  # The least time between two logged drops on one port.


class Listener:
    def __init__(self, accept: Accept, buffers: Buffers) -> None:
        self.accept = accept
        self.buffers = buffers
        self.certificates: CertificateFiles | None = None
        self.peers: set[Peer] = set()
        self.draining = False
        self._server: asyncio.Server | None = None
        self._address = ""
        self._quiet_until_s = 0.0

    @property
    def busy(self) -> bool:
        return not all(peer.done for peer in self.peers)

    async def start(self, address: str, certificates: CertificateFiles | None) -> None:
        self._address, self.certificates = address, certificates
        if address.startswith("unix:"):
            await self.start_locally(Path(address.removeprefix("unix:")))
            return
        host, _, port = address.rpartition(":")
        bound = bound_socket("gRPC", host.strip("[]"), int(port))
        # Each connection inherits these. Keep-alive frees the streams of a peer that vanishes.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Peer(self), sock=bound, backlog=MAX_CONNECTIONS
        )

    async def start_locally(self, path: Path) -> None:
        self._address = str(path)
        self._server = await asyncio.get_running_loop().create_unix_server(
            lambda: Peer(self), sock=local_socket(path), backlog=MAX_CONNECTIONS
        )

    def drain(self) -> None:
        self.draining = True
        if self._server:
            self._server.close()
        for peer in list(self.peers):
            peer.connection.drain()

    def stop(self) -> None:
        self.drain()
        for peer in list(self.peers):
            peer.cut()

    def complain(self, reason: str) -> None:
        if (now_s := time.monotonic()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + _COMPLAINT_INTERVAL_S
            _log.warning("dropped a connection to %s: %s", self._address, reason)


class Peer(asyncio.Protocol):
    _transport: asyncio.Transport
    _deadline: asyncio.TimerHandle

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self.connection = Connection(listener.accept, listener.buffers, self._flush_soon)
        self._cipher: Cipher | None = None
        self._flush_due = False
        self._stall: asyncio.TimerHandle | None = None  # While the socket takes no more.
        self._closing = False

    @property
    def done(self) -> bool:
        return self._closing and not self._transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        listener = self._listener
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = self._loop.call_later(HANDSHAKE_LIMIT_S, self._require_handshake)
        if len(listener.peers) >= MAX_CONNECTIONS:
            listener.complain(f"it has {MAX_CONNECTIONS} already")
        elif not listener.draining:
            listener.peers.add(self)
            self._transport.set_write_buffer_limits(high=WRITE_BYTES)
            if listener.certificates:
                self._cipher = Cipher(listener.certificates.current())
            return
        self.cut()

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        cipher, self._flush_due = self._cipher, True
        try:
            if cipher:
                data = cipher.decrypt(data)
            self.connection.receive(data, time.monotonic())
            if cipher and cipher.peer_closed:
                self.connection.close()
        except Violation as violation:
            self._listener.complain(str(violation))
        except ssl.SSLError as error:
            self._listener.complain(_explain(error))
            self.connection.close()
            self.connection.output.take()  # Only TLS's own alert can still be sent.
        except Exception as error:
            log_fault(error)
            self.connection.close(Code.INTERNAL_ERROR)
        self._flush()
        chunks = self.connection.chunk_frames
        if chunks > 1 and len(data) < chunks * _SMALL_CHUNK_BYTES:
            self._transport.pause_reading()
            self._loop.call_later(REST_S, self._read_on)

    def pause_writing(self) -> None:
        """A peer that does not read is not read either, or its replies would pile up here."""
        self._transport.pause_reading()
        self._stall = self._loop.call_later(STALL_LIMIT_S, self._drop_stalled)

    def resume_writing(self) -> None:
        self._end_stall()
        self._read_on()
        self._flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        self._closing = True
        self._deadline.cancel()
        self._end_stall()
        self._listener.peers.discard(self)
        self.connection.close()

    def cut(self) -> None:
        self.connection.close()
        self._flush()
        self._transport.abort()

    def _read_on(self) -> None:
        if self._stall is None and not self._transport.is_closing():
            self._transport.resume_reading()

    def _end_stall(self) -> None:
        if self._stall:
            self._stall.cancel()
        self._stall = None

    def _drop_stalled(self) -> None:
        self._listener.complain(f"it left our replies unread for {STALL_LIMIT_S:g} s")
        self.cut()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        connection, self._flush_due = self.connection, False
        data = connection.output.take()
        if self._closing or self._transport.is_closing():
            return
        if self._cipher:
            data = self._cipher.encrypt(data)
        if data:
            self._transport.write(data)
        if connection.finished:
            self._hang_up()
        elif self._stall is None:
            connection.output.make_room()

    def _hang_up(self) -> None:
        """Closing with input unread would reset the socket, and lose what we last wrote."""
        self._closing = True
        if self._cipher:
            self._transport.write(self._cipher.farewell())
        self._deadline.cancel()
        self._deadline = self._loop.call_later(_LINGER_S, self._transport.abort)
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()

    def _require_handshake(self) -> None:
        if not self.connection.established:
            self.cut()


def _explain(error: ssl.SSLError) -> str:
    if error.reason in ("WRONG_VERSION_NUMBER", "HTTP_REQUEST"):
        return "it speaks no TLS; turn TLS on there, or pass --secure-serving=false"
    return f"TLS failed: {(error.reason or 'unknown cause').lower().replace('_', ' ')}"
