"""A kept-alive GET for the one answer that scrapes nearly always get: 200, with a length.

It costs a fraction of aiohttp's, which reads every other answer and names every fault.
"""

import asyncio
import re

_MAX_HEAD_BYTES = 16 << 10
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,10})[ \t]*(?=\r\n)")


def body_length(head: bytes) -> int | None:
    """None unless the answer is of the plain kind. The head ends in one line break."""
    head = head.lower()
    lengths = _LENGTH.findall(head)
    if not head.startswith(b"http/1.1 200 ") or len(lengths) != 1 or b"-encoding:" in head:
        return None
    return int(lengths[0])


class PlainConnection(asyncio.Protocol):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._transport: asyncio.Transport | None = None
        self._answer: asyncio.Future[bytes | None] | None = None
        self._chunks: list[bytes] = []
        self._missing: int | None = None  # None until the head has been read.

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    async def ask(self, request: bytes) -> bytes | None:
        """None for any other answer. That closes the connection, as does being cancelled."""
        if self._transport is None:
            return None
        self._answer = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        try:
            return await self._answer
        except asyncio.CancelledError:
            self.close()
            raise

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()
            self._transport = None
        self._finish(None)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._answer is None or not self._take(data):
            self.close()
        elif self._missing == 0:
            self._finish(b"".join(self._chunks))

    def _take(self, data: bytes) -> bool:
        """Whether the answer can still be a plain one."""
        if self._missing is None:
            data = self._chunks.pop() + data if self._chunks else data
            end = data.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES)
            if end < 0:
                self._chunks.append(data)
                return len(data) < _MAX_HEAD_BYTES
            self._missing, data = body_length(data[: end + 2]), data[end + 4 :]
        if self._missing is None or not len(data) <= self._missing <= self._max_bytes:
            return False
        self._missing -= len(data)
        self._chunks.append(data)
        return True

    def _finish(self, body: bytes | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(body)
        self._answer, self._chunks, self._missing = None, [], None
