"""Checks a request's body, and makes the only changes ever made to one.

Those are the model's name, a tenant's cache salt, and a priority that would outrank the operator's.
Only these fields are decoded and every other byte is kept, so a huge body costs one quick scan.
"""

import json
import re
import zlib
from hashlib import blake2b
from random import Random
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Raw, Struct

from picker.core import Rewrites
from picker.engines import EXTRAS_FIELDS, STEERING_FIELDS
from picker.extproc import Refusal

_MAX_NAME_CHARS = 256
_MAX_SMALL_VALUE_BYTES = 16 * _MAX_NAME_CHARS  # A name with every character escaped.
# Small, because the event loop waits, and a few bytes from a client can inflate to this.
_MAX_INFLATED_BYTES = 2 << 20
# A body that only Python's own parser reads is decoded whole, while the event loop waits.
_MAX_ODD_BYTES = 4 << 20
_MAX_EXTRAS_BYTES = 256 << 10
_MAX_ODD_VALUES = 200_000
# White space, byte order marks, and the zeros of UTF-16 and UTF-32.
_LEADING_BYTES = re.compile(rb"[ \t\r\n\0\xef\xbb\xbf\xfe\xff]*+")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# It may also be spelt with escapes, or in UTF-16.
_MAY_STEER = re.compile("|".join([*STEERING_FIELDS, r"\\u00[5-7]", r"\x00"]).encode())
_EMPTY = re.compile(rb"null|\{\s*\}")
_EMPTY_OBJECT = re.compile(rb"\s*\{\s*\}")

_NOT_JSON = Refusal(
    400,
    "cannot_isolate",
    "Tenants are isolated, so a body must be a JSON object, and unzip to at most 2 MiB.",
)
_TOO_COMPLEX = Refusal(
    400, "request_too_complex", "The body's JSON is nested too deeply, or has too many values."
)


class Wanted(Struct, frozen=True):
    """What is to be done to one body."""

    rewrites: Rewrites = Rewrites()
    forced_model: str | None = None
    tenant: str | None = None  # Whose salt it must get.
    best_priority: int | None = None  # In the engine's order, where lower goes first.
    may_transfer: bool = False  # Whether it may have its pod fetch from a host that it names.
    pins_priority: bool = False  # Some pod's order is the other way, so no other value is safe.


class Edited(Struct, frozen=True):
    body: bytes
    renamed: tuple[str, str] | None  # The client's model, and the one that serves.

    def __repr__(self) -> str:
        return "Edited(...)"


# Each is a view into the body, and empty if absent. Of two alike the last counts.
_FIELD_NAMES = ("model", "cache_salt", "priority", *STEERING_FIELDS, *EXTRAS_FIELDS)
_Fields: Any = msgspec.defstruct("Fields", [(name, Raw, Raw()) for name in _FIELD_NAMES])
# Plain JSON to splice into, or the values of a body that has to be written again.
_Document: TypeAlias = bytes | dict[str, object]
_decode = msgspec.json.Decoder(_Fields).decode


class _TooComplexError(Exception):
    pass


class BodyEditor:
    """Sets a body's model, salt and priority, and refuses fields that steer the engine."""

    def __init__(self, secret: bytes, rng: Random) -> None:
        self._key = blake2b(secret, person=b"picker salt").digest()
        self._rng = rng

    def edit(self, body: bytes, wanted: Wanted) -> Edited | Refusal | None:
        """None if the body passes as it is. One that is no JSON object is the engine's to judge."""
        try:
            document, fields = _parse(body)
            steering = None if wanted.may_transfer else _steering_field(fields)
        except ValueError:
            return _NOT_JSON if wanted.tenant else None
        except (_TooComplexError, RecursionError):
            # The engine might still take it, with whatever we failed to see.
            is_suspect = not wanted.may_transfer and _MAY_STEER.search(body)
            must_edit = wanted.tenant or wanted.best_priority is not None
            return _TOO_COMPLEX if must_edit or is_suspect else None
        if steering:
            return Refusal(400, "transfer_params", f"A client may not set {steering}.")
        changes: dict[str, object] = {}
        if renamed := self._renaming(fields.model, wanted):
            changes["model"] = renamed[1]
        if wanted.tenant:
            # Keyed, so that no client can work out another's salt and send it.
            seed = json.dumps(wanted.tenant).encode() + bytes(fields.cache_salt or b"null")
            changes["cache_salt"] = blake2b(seed, key=self._key, digest_size=16).hexdigest()
        if fields.priority and wanted.best_priority is not None:
            priority = _small_value(fields.priority)
            is_lower = isinstance(priority, int) and priority >= wanted.best_priority
            if wanted.pins_priority or not is_lower:
                changes["priority"] = wanted.best_priority
        return Edited(_with(document, fields, changes), renamed) if changes else None

    def _renaming(self, field: Raw, wanted: Wanted) -> tuple[str, str] | None:
        model = _small_value(field) if wanted.rewrites or wanted.forced_model else None
        if isinstance(model, str) and model.isprintable() and 0 < len(model) <= _MAX_NAME_CHARS:
            target = wanted.forced_model or wanted.rewrites.target(model, self._rng)
            return (model, target) if target != model else None
        return None


def with_field(body: bytes, name: str, value: object) -> bytes | None:
    """Sets one of the steering fields. None if the body is no JSON object that we can read."""
    try:
        return _with(*_parse(body), {name: value})
    except (ValueError, _TooComplexError, RecursionError):
        return None


def _parse(body: bytes) -> tuple[_Document, Any]:
    """Raises ValueError if the body is no JSON object.

    It goes by the bytes and not by `content-encoding`, which the engine ignores.
    """
    if body.startswith((b"\x1f\x8b", b"\x78")):
        body = _inflate(body)
    try:
        return body, _decode(body)
    except (msgspec.DecodeError, UnicodeError):
        pass
    # The engine also takes NaN, half an emoji and UTF-16, and those must not escape our checks.
    leading = _LEADING_BYTES.match(body)
    if not body.startswith(b"{", leading.end() if leading else 0):
        raise ValueError("not an object")
    if len(body) > _MAX_ODD_BYTES or sum(map(body.count, b",[{")) > _MAX_ODD_VALUES:
        raise _TooComplexError
    values = json.loads(body)
    known = [name for name in _FIELD_NAMES if name in values]
    return values, _Fields(**{name: Raw(json.dumps(values[name]).encode()) for name in known})


def _inflate(body: bytes) -> bytes:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = stream.decompress(body, _MAX_INFLATED_BYTES)
    except zlib.error:
        raise ValueError("not compressed") from None
    if not stream.eof or stream.unused_data:
        raise ValueError("cut short, or too large")
    return plain


def _steering_field(fields: Any) -> str | None:
    for name in STEERING_FIELDS:
        if (value := getattr(fields, name)) and not _EMPTY.fullmatch(value):
            return name
    for name in EXTRAS_FIELDS:
        value = getattr(fields, name)
        is_suspect = value and _MAY_STEER.search(value)
        if is_suspect and (len(value) > _MAX_EXTRAS_BYTES or _steers(_decode_leniently(value))):
            return f"these {name}"
    return None


def _decode_leniently(value: Raw) -> object:
    """Never raises ValueError, which would pass for a body that is no JSON."""
    return json.loads(bytes(value).decode(errors="replace"), strict=False, parse_int=float)


def _steers(extras: object) -> bool:
    """Looks only where engines do. Deeper down, as in a JSON schema, the names are the user's."""
    if isinstance(extras, list):
        return any(map(_steers, extras))
    if not isinstance(extras, dict):
        return False
    return any(name in extras for name in STEERING_FIELDS) or any(
        _steers(extras.get(name)) for name in EXTRAS_FIELDS
    )


def _small_value(field: Raw) -> object:
    try:
        return json.loads(bytes(field)) if len(field) <= _MAX_SMALL_VALUE_BYTES else None
    except (ValueError, RecursionError):
        return None


def _with(document: _Document, fields: Any, changes: dict[str, object]) -> bytes:
    if isinstance(document, dict):
        return json.dumps(document | changes).encode()
    body = document
    end = body.rindex(b"}")
    splices = []
    for name, value in changes.items():
        if old := getattr(fields, name):
            start = _address(old) - _address(body)
            splices.append((start, start + len(old), msgspec.json.encode(value)))
        else:
            comma = b"" if _EMPTY_OBJECT.match(body) else b","
            splices.append((end, end, comma + msgspec.json.encode({name: value})[1:-1]))
    view, pieces, position = memoryview(body), [], 0
    for start, stop, text in sorted(splices):
        pieces += [view[position:start], memoryview(text)]
        position = stop
    return b"".join([*pieces, view[position:]])


def _address(data: bytes | Raw) -> int:
    """Where it lies in memory, which is how a view's place in its body can be told."""
    return int(np.frombuffer(data, np.uint8).ctypes.data)
