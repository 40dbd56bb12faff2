"""TLS over memory buffers. It costs a fraction of the event loop's own TLS for each read."""

import contextlib
import functools
import os
import ssl
import tempfile
from collections.abc import Iterator

from picker.extproc.tls import Identity

_RECORD_BYTES = 16_384


class Cipher:
    def __init__(self, identity: Identity) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(identity).wrap_bio(self._incoming, self._outgoing, server_side=True)
        self.peer_closed = False

    def decrypt(self, data: bytes) -> bytes:
        """Also drives the handshake, whose answers come out of `encrypt`."""
        incoming, records = self._incoming, []
        incoming.write(data)
        try:
            # Each read takes one whole record. Asking first spares the cost of an exception.
            while incoming.pending:
                if not (record := self._tls.read(_RECORD_BYTES)):
                    self.peer_closed = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self._tls.write(data)
        return self._outgoing.read()

    def farewell(self) -> bytes:
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        return self._outgoing.read()


def check_identity(identity: Identity) -> None:
    """Raises `ssl.SSLError` if OpenSSL will not serve with it."""
    _context(identity)


@functools.lru_cache(maxsize=2)
def _context(identity: Identity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AES128+AESGCM:ECDHE+AESGCM:ECDHE+CHACHA20")
    context.set_alpn_protocols(["h2"])
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    with _as_file(identity.key + b"\n" + identity.chain) as path:
        context.load_cert_chain(path)
    if identity.client_authorities:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=identity.client_authorities.decode("ascii", "ignore"))
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads keys only from files, and a container may have nowhere to write one."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("tls"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name
