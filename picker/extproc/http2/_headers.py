"""Header blocks: gathering and decoding the peer's, and encoding ours."""

import hpack

from picker.extproc.http2._frames import Code, Violation

MAX_HEADER_BYTES = 64 << 10  # Both as sent and as decoded.
MAX_HEADER_FRAMES = 64

Headers = dict[bytes, bytes]


class HeaderReader:
    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._fragments: list[bytes] = []
        # A proxy opens every stream with the same block, and decoding one is slow.
        self._repeatable: tuple[bytes, Headers] | None = None

    def add(self, fragment: bytes) -> None:
        fragments = self._fragments
        fragments.append(fragment)
        if len(fragments) > MAX_HEADER_FRAMES or sum(map(len, fragments)) > MAX_HEADER_BYTES:
            raise Violation(Code.ENHANCE_YOUR_CALM, "the headers are too long")

    def finish(self) -> Headers:
        block = b"".join(self._fragments)
        self._fragments.clear()
        if self._repeatable and self._repeatable[0] == block:
            return self._repeatable[1]
        table_before = self._table()
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.OversizedHeaderListError:
            raise Violation(Code.ENHANCE_YOUR_CALM, "the headers are too long") from None
        except (hpack.HPACKError, ValueError):
            raise Violation(Code.COMPRESSION_ERROR, "the headers cannot be decoded") from None
        headers = {bytes(name): bytes(value) for name, value in fields}
        self._repeatable = (block, headers) if self._table() == table_before else None
        return headers

    def _table(self) -> tuple[object, ...]:
        table = self._decoder.header_table
        return table.maxsize, *table.dynamic_entries


def encode(*fields: tuple[str, str]) -> bytes:
    """Never indexed, so a block holds no state and can be made once for every connection."""
    return hpack.Encoder().encode([(*field, True) for field in fields], huffman=False)
