"""The short fields of a multipart/form-data body, as the audio routes take."""

import re
from typing import Final

_MAX_PARTS: Final = 64
_MAX_HEADER_BYTES: Final = 2048
_FIRST_BOUNDARY = re.compile(rb"(?:\r\n)?(--[^\r\n]{1,200})\r\n")
_NAME = re.compile(rb'(?im)^content-disposition:[^\r\n]*?;[ \t]*name="?(\w+)"?[ \t]*(?:;|\r?$)')


def form_fields(body: bytes, max_bytes: int) -> dict[str, str] | None:
    """The fields of up to `max_bytes`, or None if this is no form. Files are skipped, not copied.

    The standard library's parser would go through an upload line by line.
    """
    first = _FIRST_BOUNDARY.match(body)
    if first is None:
        return None
    fields, boundary, start = {}, b"\r\n" + first[1], first.end()
    for _ in range(_MAX_PARTS):
        end = body.find(boundary, start)
        headers_end = body.find(b"\r\n\r\n", start, start + _MAX_HEADER_BYTES)
        if not 0 <= headers_end < end:
            break
        name, value_start = _NAME.search(body[start:headers_end]), headers_end + 4
        if name and end - value_start <= max_bytes:
            fields[name[1].decode()] = body[value_start:end].decode(errors="replace")
        start = end + len(boundary)
    return fields
