"""The only changes ever made to a body: the model's name, and a tenant's cache salt."""

import json
import re
from hashlib import blake2b
from random import Random

import msgspec
from msgspec import Raw, Struct

from picker.core._traffic_rules import Rewrites
from picker.extproc._verdicts import Refusal
from picker.prompts._request import MAX_JSON_VALUES, count_bytes

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.encode
_NULL = Raw(b"null")
_MAX_NAME_CHARS = 256
_MAX_NAME_BYTES = 16 * _MAX_NAME_CHARS  # With every character escaped.
# White space, byte order marks, and the zeros of UTF-16 and UTF-32.
_LEADING_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
# Any other route may reach a cache: the engine has aliases, and unescapes the path.
_UNSALTED_PATHS = ("/tokenize", "/detokenize", "/count_tokens")
_CANNOT_SALT = Refusal(
    400, "request_too_complex", "The body's JSON is nested too deeply, or has too many values."
)


class _TooComplexError(Exception):
    pass


def takes_salt(path: str) -> bool:
    return not path.partition("?")[0].endswith(_UNSALTED_PATHS)


class Edited(Struct, frozen=True):
    body: bytes
    renamed: tuple[str, str] | None  # The client's model, and the one that serves.

    def __repr__(self) -> str:
        return "Edited(...)"


class BodyEditor:
    def __init__(self, secret: bytes, rng: Random) -> None:
        self._key = blake2b(secret, person=b"picker salt").digest()
        self._rng = rng

    def edit(
        self, body: bytes, rewrites: Rewrites, forced_model: str | None, tenant: str | None
    ) -> Edited | Refusal | None:
        """None if there is nothing to change, or if it is no JSON object: the engine judges it."""
        try:
            fields = _fields_of(body)
            name = fields.get("model", _NULL)
            model = json.loads(bytes(name)) if len(name) <= _MAX_NAME_BYTES else None
        except (_TooComplexError, RecursionError):
            # The engine might still take it, and it would then be outside its tenant's cache.
            return _CANNOT_SALT if tenant else None
        except ValueError:
            return None
        renamed = None
        if isinstance(model, str) and model.isprintable() and 0 < len(model) <= _MAX_NAME_CHARS:
            target = forced_model or rewrites.target(model, self._rng)
            if target != model:
                renamed = model, target
                fields["model"] = Raw(_encode(target))
        if tenant:
            # Keyed, so that no client can work out another's salt and send it.
            seed = json.dumps(tenant).encode() + bytes(fields.get("cache_salt", _NULL))
            salt = blake2b(seed, key=self._key, digest_size=16)
            fields["cache_salt"] = Raw(_encode(salt.hexdigest()))
        return Edited(_encode(fields), renamed) if renamed or tenant else None


def _fields_of(body: bytes) -> dict[str, Raw]:
    if body[:64].lstrip(_LEADING_BYTES)[:1] not in b"{":
        raise ValueError("not an object")
    _require_few(body, b":")
    try:
        return _decode_fields(body)
    except (msgspec.DecodeError, UnicodeError):
        # The engine also takes NaN, half an emoji and UTF-16, and those must not escape their salt.
        _require_few(body, b",[{")
        fields = json.loads(body)
    if not isinstance(fields, dict):
        raise ValueError("not an object")
    # No field that the engine knows has a name that cannot be printed.
    return {name: Raw(json.dumps(value)) for name, value in fields.items() if name.isprintable()}


def _require_few(body: bytes, marks: bytes) -> None:
    """Each of these bytes can become an object, made while the event loop waits."""
    if len(body) > MAX_JSON_VALUES and count_bytes(body, marks) > MAX_JSON_VALUES:
        raise _TooComplexError


class NameRestorer:
    """Puts the client's model name back in a response, however that is cut into chunks.

    Inside a JSON string a quote is escaped, so generated text cannot pass for the field.
    """

    def __init__(self, asked: str, served: str) -> None:
        self._fields = [key + _encode(served) for key in (b'"model":', b'"model": ')]
        self._pattern = re.compile(b"|".join(map(re.escape, self._fields)))
        self._restored = b'"model":' + _encode(asked)
        self._held = b""

    def __call__(self, chunk: bytes, is_last: bool) -> bytes:
        *parts, tail = self._pattern.split(self._held + chunk)
        cut = len(tail) if is_last else self._safe_length(tail)
        self._held = tail[cut:]
        return self._restored.join([*parts, tail[:cut]])

    def _safe_length(self, tail: bytes) -> int:
        """Up to an ending that the next chunk could make into the field."""
        start = max(0, len(tail) - len(self._fields[-1]))
        while (start := tail.find(b'"', start)) >= 0:
            if any(field.startswith(tail[start:]) for field in self._fields):
                return start
            start += 1
        return len(tail)
