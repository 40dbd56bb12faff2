"""Header blocks: gathering and decoding the peer's, and encoding ours."""

import hpack

from picker.extproc.transports.http2.frames import Code, Violation

MAX_HEADER_BYTES = 64 << 10  # Both as sent and as decoded.
MAX_HEADER_FRAMES = 64  # In one header block.
_MAX_KEPT_BLOCKS = 128
_MAX_KEPT_BLOCK_BYTES = 1024  # As sent and as decoded, together.

Headers = dict[bytes, bytes]


class HeaderReader:
    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._fragments: list[bytes] = []
        # A proxy opens its streams with a few blocks, and decoding one is slow. What a block
        # means holds only until the table changes.
        self._kept: dict[bytes, Headers] = {}

    def add(self, fragment: bytes) -> int:
        """Returns the block's size so far."""
        self._fragments.append(fragment)
        size = sum(map(len, self._fragments))
        if len(self._fragments) > MAX_HEADER_FRAMES or size > MAX_HEADER_BYTES:
            raise Violation(Code.ENHANCE_YOUR_CALM, "the headers are too long")
        return size

    def finish(self) -> Headers:
        block = b"".join(self._fragments)
        self._fragments.clear()
        if block in self._kept:
            return self._kept[block]
        table_before = self._table()
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.OversizedHeaderListError:
            raise Violation(Code.ENHANCE_YOUR_CALM, "the headers are too long") from None
        except (hpack.HPACKError, ValueError):
            raise Violation(Code.COMPRESSION_ERROR, "the headers cannot be decoded") from None
        headers = {bytes(name): bytes(value) for name, value in fields}
        size = len(block) + sum(len(name) + len(value) + 32 for name, value in headers.items())
        if self._table() != table_before or len(self._kept) >= _MAX_KEPT_BLOCKS:
            self._kept.clear()
        elif size <= _MAX_KEPT_BLOCK_BYTES:
            self._kept[block] = headers
        return headers

    def _table(self) -> tuple[object, ...]:
        table = self._decoder.header_table
        return table.maxsize, *table.dynamic_entries


def encode(*fields: tuple[str, str]) -> bytes:
    """Never indexed, so a block holds no state and can be made once for every connection."""
    return hpack.Encoder().encode([(*field, True) for field in fields], huffman=False)
