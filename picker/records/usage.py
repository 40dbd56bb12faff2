"""Reads a response as it passes, in constant memory, however it is cut into chunks.

It looks for the few keys that it needs and parses no framing. Inside a JSON string a quote is
escaped, so generated text cannot pass for a key.
"""

import json
import re
import zlib
from typing import Any

from msgspec import Struct

MAX_INFLATED_BYTES = 16 << 20
_MAX_USAGE_BYTES = 8192
# After this many in one chunk only its last bytes are read, so no chunk holds up the event loop.
_LEADING_USAGES = 256
_HEAD_BYTES = 1024
# Longer than any marker below, so that one cut in two is whole in the next window.
_OVERLAP_BYTES = 48

_EVENT_END = b"}\n\n"  # No marker that we look for can go on after this.
_find_usage = re.compile(rb'"usage"\s{0,8}:\s{0,8}\{').search
_find_notable = re.compile(rb'"(?:usage"\s{0,8}:\s{0,8}\{|error"|response\.failed)').search
_ID = re.compile(rb'"id"\s{0,8}:\s{0,8}"([\w.:-]{1,200})"')
_ANY_EVENT = re.compile(rb"data:")
# The Responses API sends its first events before the prompt is prefilled.
_OUTPUT_EVENT = re.compile(rb'"response\.(?:output_|content_|reasoning|completed|incomplete)')
_LAST_EVENT = re.compile(rb'data: ?(?:\[DONE\]|\{"type": ?"message_stop"\})\s*\Z')
# An error inside a stream, as the completions, Messages and Responses APIs each send one.
_find_error = re.compile(
    rb'data: ?\{ ?"(?:error": ?[{"]|(?:object|type)": ?"error")|"type": ?"response\.failed"'
).search
_ERROR_KIND = re.compile(rb'"type": ?"(?!error")([\w.]{1,64})"')
_ERROR_CODE = re.compile(rb'"(?:status_)?code": ?(\d{3})\b')
_MAX_ERROR_BYTES = 8192
# SGLang's /generate has no usage. Its counts are in `meta_info`, which every event of a stream has
# and which can hold any amount of log-probabilities, so they are found one by one.
_GENERATE_STARTS = (b'{"text":', b'data: {"text":', b'{"output_ids":', b'data: {"output_ids":')
_START_BYTES = max(map(len, _GENERATE_STARTS))
_GENERATE_KEYS = {
    name: b'"%s":' % name.encode()
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens")
}
# It ends a stream so when its queue is full, for one.
_find_abort = re.compile(rb'"finish_reason": ?\{"type": ?"abort"').search
_WHOLE_NUMBER = re.compile(rb" ?(\d{1,12})[,}]")
_DECODER = json.JSONDecoder()
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Usage(Struct, frozen=True):
    """The token counts that a response reported. None where it gave none."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class StreamError(Struct, frozen=True):
    """An error that a pod sent after its 200. Its message can quote a prompt, so it is not kept."""

    kind: str
    status: int | None


class ResponseScanner:
    """Reads one response's chunks for its first output, usage, id, error and end."""

    def __init__(self, content_encoding: str | None, *, responses_api: bool) -> None:
        encoding = (content_encoding or "identity").strip().lower()
        compressed = encoding in ("gzip", "deflate")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if compressed else None
        self._inflated_bytes = 0
        self._readable = compressed or encoding == "identity"
        self._responses_api = responses_api
        self._first_byte = b""
        self._head: bytes | None = b""
        self._start = b""
        self._generated: dict[str, int] | None = None  # The counts, if this is from /generate.
        self._carry = b""
        self._fields: dict[str, Any] = {}
        self.saw_output = False
        self._last_bytes = b""
        self.response_id: str | None = None
        self._between_events = False
        self._error = b""  # From the start of the first error event.

    def feed(self, data: bytes) -> None:
        # Nearly every chunk of a stream is whole events of plain output, and changes nothing.
        if self._between_events and data[-3:] == _EVENT_END and not _find_notable(data):
            self._carry = self._last_bytes = data[-_OVERLAP_BYTES:]
        else:
            self._scan(data)

    def _scan(self, data: bytes) -> None:
        if self._inflater is not None and self._readable:
            data = self._inflate(data)
        if not self._readable:
            self.saw_output = True
            return
        if self._head is not None:
            self._find_id(self._head + data[:_HEAD_BYTES])
        self._first_byte = self._first_byte or data[:1]
        window = self._carry + data
        if len(self._start) < _START_BYTES:
            self._start += data[:_START_BYTES]
            self._generated = {} if self._start.startswith(_GENERATE_STARTS) else None
        if self._generated is not None:
            _take_counts(window, self._generated)
        if self._error:
            self._error += data[: _MAX_ERROR_BYTES - len(self._error)]
        elif self._first_byte != b"{" and (found := self._error_in(window)):
            self._error = window[found.start() : found.start() + _MAX_ERROR_BYTES]
        if not self.saw_output:
            marker = _OUTPUT_EVENT if self._responses_api else _ANY_EVENT
            self.saw_output = marker.search(window) is not None
        self._carry = window[self._take_usages(window) :]
        self._last_bytes = window[-_OVERLAP_BYTES:]
        settled = self.saw_output and not (self._error or self._inflater) and self._head is None
        settled = settled and self._generated is None
        self._between_events = (
            settled and window.endswith(_EVENT_END) and not _find_usage(self._carry)
        )

    def _error_in(self, window: bytes) -> re.Match[bytes] | None:
        return _find_error(window) or (None if self._generated is None else _find_abort(window))

    @property
    def saw_end(self) -> bool:
        """Whether a stream's last event has passed. The Responses API's has the usage."""
        if self._responses_api:
            return bool(self._fields)
        return _LAST_EVENT.search(self._last_bytes) is not None

    @property
    def error(self) -> StreamError | None:
        if not self._error:
            return None
        kind, code = _ERROR_KIND.search(self._error), _ERROR_CODE.search(self._error)
        return StreamError(kind[1].decode() if kind else "unknown", int(code[1]) if code else None)

    @property
    def usage(self) -> Usage:
        fields = self._fields if self._readable else {}
        if self._generated and self._readable and not fields:
            return Usage(*map(self._generated.get, _GENERATE_KEYS))
        if "prompt_tokens" in fields:
            cached = _count(fields.get("prompt_tokens_details"), "cached_tokens")
            return Usage(
                _count(fields, "prompt_tokens"), _count(fields, "completion_tokens"), cached
            )
        prompt = _count(fields, "input_tokens")
        cached = _count(fields, "cache_read_input_tokens")
        if prompt is not None:
            # The Messages API leaves cached tokens out of its input count.
            prompt += (cached or 0) + (_count(fields, "cache_creation_input_tokens") or 0)
        if cached is None:
            cached = _count(fields.get("input_tokens_details"), "cached_tokens")
        return Usage(prompt, _count(fields, "output_tokens"), cached)

    def _take_usages(self, window: bytes) -> int:
        """Returns where the next window has to start."""
        position, count, following = 0, 0, _find_usage(window)
        while found := following:
            position, count = found.end(), count + 1
            following = _find_usage(window, position)
            # No real usage holds another, and ending at the next keeps the work linear.
            stop = position - 1 + _MAX_USAGE_BYTES
            text = window[position - 1 : min(stop, following.start()) if following else stop]
            try:
                self._keep(_DECODER.raw_decode(text.decode("latin-1"))[0])
            except (ValueError, RecursionError):
                if len(text) < _MAX_USAGE_BYTES and not following:
                    return found.start()
            if count == _LEADING_USAGES:
                following = _find_usage(window, max(position, len(window) - _MAX_USAGE_BYTES))
        return max(position, len(window) - _OVERLAP_BYTES)

    def _keep(self, usage: dict[str, Any]) -> None:
        fields = {name: usage[name] for name in _USAGE_FIELDS if usage.get(name) is not None}
        # A Messages stream reports its input first and its output last. Anywhere else the last
        # usage is whole, and an earlier one can be a client's: in a tool's schema or its input.
        if self._responses_api or self._first_byte == b"{":
            self._fields = fields or self._fields
        else:
            self._fields |= fields

    def _find_id(self, head: bytes) -> None:
        found = _ID.search(head, 0, _HEAD_BYTES)
        self.response_id = found[1].decode() if found else None
        self._head = None if found or len(head) >= _HEAD_BYTES else head

    def _inflate(self, data: bytes) -> bytes:
        assert self._inflater is not None
        if self._inflater.eof:
            return b""
        try:
            data = self._inflater.decompress(data, MAX_INFLATED_BYTES - self._inflated_bytes + 1)
        except zlib.error:
            self._readable = False
            return b""
        self._inflated_bytes += len(data)
        self._readable = self._inflated_bytes <= MAX_INFLATED_BYTES
        return data


_USAGE_FIELDS = (
    "prompt_tokens",
    "prompt_tokens_details",
    "completion_tokens",
    "input_tokens",
    "input_tokens_details",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


def _take_counts(window: bytes, counts: dict[str, int]) -> None:
    """Keeps the last whole value of each. One that is cut short is whole in the next window."""
    for name, key in _GENERATE_KEYS.items():
        last = window.rfind(key)
        for at in (window.rfind(key, 0, max(0, last)), last):
            if at >= 0 and (number := _WHOLE_NUMBER.match(window, at + len(key))):
                counts[name] = int(number[1])


def _count(fields: object, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int and 0 <= value < 1 << 40 else None
