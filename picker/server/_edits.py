"""The only changes ever made to a body: the model's name, and a tenant's cache salt."""

import json
import re
from hashlib import blake2b
from random import Random

import msgspec
from msgspec import Raw, Struct

from picker.core._traffic_rules import Rewrites

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.encode
_NULL = Raw(b"null")
_MAX_NAME_CHARS = 256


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
    ) -> Edited | None:
        """None if there is nothing to change, or if it is no JSON object: the engine judges it."""
        try:
            fields = _fields_of(body)
            model = json.loads(bytes(fields.get("model", _NULL)))
        except (ValueError, RecursionError):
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
    try:
        return _decode_fields(body)
    except (msgspec.DecodeError, UnicodeError):
        # The engine also takes NaN, half an emoji and UTF-16, and those must not escape their salt.
        fields = json.loads(body)
    if not isinstance(fields, dict):
        raise ValueError("not an object")
    # No field that the engine knows has a name that cannot be printed.
    return {name: Raw(json.dumps(value)) for name, value in fields.items() if name.isprintable()}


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
