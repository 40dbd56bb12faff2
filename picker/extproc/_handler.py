"""Drives one exchange: the seam between the protocol, its transport and the routing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from picker.extproc._events import (
    Event,
    Note,
    NotesPromised,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
)
from picker.extproc._exchange import Exchange
from picker.extproc._verdicts import Refusal, Route

# A response's last note comes on another stream, and so can be seen after its own stream's end.
_LAST_NOTE_GRACE_S = 0.25


class RequestHandler(Protocol):
    """The routing's side of one request."""

    async def pick(self, request: RequestRead) -> Route | Refusal: ...

    def too_large(self, request: RequestTooLarge) -> Refusal: ...

    def response_started(self, response: ResponseStarted) -> None: ...

    def response_data(self, data: bytes) -> None: ...

    def close(self, *, completed: bool) -> None:
        """Called at the response's end and again at the stream's; the first call counts."""


_awaiting_notes: dict[bytes, RequestHandler] = {}


async def run_exchange(
    exchange: Exchange,
    handler: RequestHandler,
    receive: Callable[[], Awaitable[object]],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    """Runs until `receive` gives something other than bytes, which marks the stream's end.

    We never end a forwarded stream ourselves: the proxy would drop the chunks on their way to us.
    """
    notes_key = b""
    try:
        while not exchange.over and isinstance(message := await receive(), bytes):
            events = exchange.receive(message)
            if keys := [each.key for each in events if isinstance(each, NotesPromised)]:
                _awaiting_notes.pop(notes_key, None)
                notes_key = keys[0]
                _awaiting_notes[notes_key] = handler
            await _act_on(events, exchange, handler, send)
            # The wait for a response is long, and must not hold the request's body.
            del message, events
    finally:
        exchange.release()
        if notes_key in _awaiting_notes:
            asyncio.get_running_loop().call_later(_LAST_NOTE_GRACE_S, _give_up_on, notes_key)
        else:
            handler.close(completed=False)


def _take_note(note: Note) -> None:
    if handler := _awaiting_notes.get(note.key):
        handler.response_data(note.excerpt)
        if note.last:
            del _awaiting_notes[note.key]
            handler.close(completed=True)


def _give_up_on(key: bytes) -> None:
    if handler := _awaiting_notes.pop(key, None):
        handler.close(completed=False)


async def _act_on(
    events: list[Event],
    exchange: Exchange,
    handler: RequestHandler,
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    for event in events:
        match event:
            case bytes():
                await send(event)
            case ResponseData():
                handler.response_data(event.data)
            case ResponseStarted():
                handler.response_started(event)
            case ResponseEnded():
                handler.close(completed=True)
            case Note():
                _take_note(event)
            case RequestRead() | RequestTooLarge():
                for reply in await _decide(exchange, handler, event):
                    await send(reply)


async def _decide(
    exchange: Exchange, handler: RequestHandler, request: RequestRead | RequestTooLarge
) -> list[bytes]:
    if isinstance(request, RequestRead):
        verdict = await handler.pick(request)
    else:
        verdict = handler.too_large(request)
    if isinstance(verdict, Refusal):
        return exchange.refuse(verdict)
    return exchange.forward(verdict)
