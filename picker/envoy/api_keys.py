"""The file of `--api-keys-file`: one `KEY [tenant=NAME] [objective=NAME]` a line.

A client sends `Authorization: Bearer KEY` or `x-api-key: KEY`. If it sends both, the first counts.
"""

import json
import re
from pathlib import Path

from msgspec import Struct

from picker.errors import InputError
from picker.files import read_small_file

_COMMENT = re.compile(r"(?:^|\s)#.*")
_NAMED = re.compile(r"(?<![^\s,;\"'])(tenant|objective)\s*[=:]\s*", re.IGNORECASE)
_WORD = re.compile(r"[^\s,;\"']+")
_VISIBLE_ASCII = re.compile(r"[!-~]{1,1024}")
# Taken for a key, a title or a rule would let in anyone who guessed it.
_NO_KEY = re.compile(
    r"(?i:(?:api[-_]?)?(?:key|token)s?|sep=)|[A-Z][a-z]{2,14}|[A-Z_]+=[^=].*|.*:|\W+|```.*|\[.*\]"
)


class Client(Struct, frozen=True):
    tenant: str | None = None
    objective: str | None = None


def read_api_keys(path: Path) -> dict[str, Client]:
    """No error quotes a line, as any word of it may be a key."""
    content = read_small_file(path)
    text = content.decode(json.detect_encoding(content), errors="replace")
    clients: dict[str, Client] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        entry = _NAMED.sub(lambda named: f"{named[1].lower()}=", _COMMENT.sub("", line))
        if words := _WORD.findall(re.sub(r"=[\"']", "=", entry)):
            try:
                client = _client(words)
                if clients.setdefault(words[0], client) != client:
                    raise InputError("an earlier line has this key, for another client")
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    return clients


def _client(words: list[str]) -> Client:
    key, *labels = words
    if not all(map(_VISIBLE_ASCII.fullmatch, words)):
        raise InputError("keys and names must be ASCII, of at most 1,024 characters")
    if _NO_KEY.fullmatch(key) or _NAMED.match(key):
        raise InputError("a line must start with a key, or with # if it is a title")
    names: dict[str, str] = {}
    for label in labels:
        field, _, name = label.partition("=")
        if field not in Client.__struct_fields__ or not name or field in names:
            raise InputError("only tenant=NAME and objective=NAME may follow the key, once each")
        names[field] = name
    return Client(**names)
