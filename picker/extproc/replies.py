"""Encodes the replies that the picker sends."""

import functools
from collections.abc import Iterable, Mapping

import msgspec

from picker.extproc import messages_pb2 as wire
from picker.extproc.events import OwnAnswer, Refusal
from picker.extproc.names import DESTINATION, LB_NAMESPACE, OWN_NAMESPACE

# Envoy's advice for a streamed chunk is 64 KiB, framing included.
MAX_CHUNK_BYTES = 62_000


@functools.cache
def unchanged(phase: str) -> bytes:
    reply = wire.Reply()
    getattr(reply, phase).SetInParent()
    return reply.SerializeToString()


def changed(
    phase: str,
    *,
    remove: Iterable[str] = (),
    overwrite: Mapping[str, str] | None = None,
    destination: str | None = None,
    body: bytes | None = None,
    for_own_envoy: Mapping[str, str] | None = None,
) -> bytes:
    reply = wire.Reply()
    if for_own_envoy:
        fields = reply.dynamic_metadata.fields[OWN_NAMESPACE].struct_value.fields
        for name, value in for_own_envoy.items():
            fields[name].string_value = value
    if destination is not None:
        namespace = reply.dynamic_metadata.fields[LB_NAMESPACE].struct_value
        namespace.fields[DESTINATION].string_value = destination
    if phase == "request_trailers":
        # The headers are out of reach by now, so the metadata alone names the pod.
        reply.request_trailers.SetInParent()
        return reply.SerializeToString()
    changes = getattr(reply, phase).response
    changes.header_mutation.remove_headers.extend(remove)
    changes.clear_route_cache = bool(destination or for_own_envoy)
    _overwrite(changes.header_mutation, overwrite or {})
    if destination is not None:
        _overwrite(changes.header_mutation, {DESTINATION: destination})
    if body is not None:
        changes.body_mutation.body = body
    return reply.SerializeToString()


def echo(phase: str, body: bytes, *, ends: bool) -> list[bytes]:
    """In full duplex the proxy sends on only the bytes that come back."""
    if len(body) <= MAX_CHUNK_BYTES:
        return [_echo_one(phase, body, ends)]
    # A long body's full chunks go around protobuf, which would copy each of them three times.
    head, view = echo_head(phase, MAX_CHUNK_BYTES), memoryview(body)
    *starts, last = range(0, len(body), MAX_CHUNK_BYTES)
    replies = [head + view[start : start + MAX_CHUNK_BYTES] for start in starts]
    return [*replies, _echo_one(phase, body[last:], ends)]


@functools.lru_cache(maxsize=4096)
def echo_head(phase: str, length: int) -> bytes:
    """An echo is these bytes and then the chunk, for any chunk that does not end its body."""
    return _echo_one(phase, bytes(length), False)[:-length]


def _echo_one(phase: str, body: bytes, ends: bool) -> bytes:
    reply = wire.Reply()
    chunk = getattr(reply, phase).response.body_mutation.streamed_response
    chunk.body, chunk.end_of_stream = body, ends
    return reply.SerializeToString()


def more_time(seconds: int) -> bytes:
    """Restarts the proxy's timeout for the message that we have yet to answer."""
    reply = wire.Reply()
    reply.override_message_timeout.seconds = seconds
    return reply.SerializeToString()


def own_answer(verdict: OwnAnswer) -> bytes:
    """A refusal is shaped like an OpenAI error, so that clients show its message."""
    reply = wire.Reply()
    answer = reply.immediate_response
    if isinstance(verdict, Refusal):
        answer.status.code, answer.details = verdict.status, f"picker_{verdict.kind}"
        error = {"message": verdict.message, "type": verdict.kind, "code": verdict.status}
        answer.body = msgspec.json.encode({"error": error})
    else:
        answer.status.code, answer.details, answer.body = 200, "picker_answer", verdict.body
    _overwrite(answer.headers, {"content-type": "application/json", **verdict.headers})
    return reply.SerializeToString()


def _overwrite(changes: wire.HeaderChanges, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        entry = changes.set_headers.add()
        entry.header.key = name.encode()
        entry.header.raw_value = value.encode()
        entry.append_action = wire.SetHeader.OVERWRITE
