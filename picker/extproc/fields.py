"""Reads values out of the proxy's messages."""

from google.protobuf.struct_pb2 import Value

from picker.extproc import messages_pb2 as wire
from picker.extproc.names import FILTER_NAMESPACE


def read_headers(headers: wire.Headers) -> dict[str, str]:
    return {
        each.key.decode("latin-1").lower(): (each.raw_value or each.value).decode(errors="replace")
        for each in headers.headers.headers
    }


def addresses(lists: list[str]) -> tuple[str, ...]:
    return tuple(filter(None, (part.strip() for each in lists for part in each.split(","))))


def metadata(message: wire.ProxyMessage, namespace: str, key: str) -> Value | None:
    if not message.HasField("metadata_context"):
        return None
    values = message.metadata_context.filter_metadata.get(namespace)
    return None if values is None else values.fields.get(key)


def integer(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 20 else None


def signed_integer(text: str | None) -> int | None:
    if text and text.startswith("-"):
        size = integer(text[1:])
        return size and -size
    return integer(text)


def attribute(message: wire.ProxyMessage, name: str) -> str | None:
    values = message.attributes.get(FILTER_NAMESPACE)
    value = None if values is None else values.fields.get(name)
    return None if value is None else value.string_value or None
