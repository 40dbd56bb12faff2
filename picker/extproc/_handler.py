"""Drives one exchange: the seam between the protocol, its transport and the routing."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from picker.extproc._events import (
    Event,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
)
from picker.extproc._exchange import Exchange
from picker.extproc._verdicts import Refusal, Route


class RequestHandler(Protocol):
    """The routing's side of one request."""

    async def pick(self, request: RequestRead) -> Route | Refusal: ...

    def too_large(self, request: RequestTooLarge) -> Refusal: ...

    def response_started(self, response: ResponseStarted) -> None: ...

    def response_data(self, data: bytes) -> None: ...

    def close(self, *, completed: bool) -> None:
        """Called at the response's end and again at the stream's; the first call counts."""


async def run_exchange(
    exchange: Exchange,
    handler: RequestHandler,
    receive: Callable[[], Awaitable[object]],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    """Runs until `receive` gives something other than bytes, which marks the stream's end.

    We never end a forwarded stream ourselves: the proxy would drop the chunks on their way to us.
    """
    try:
        while not exchange.refused and isinstance(message := await receive(), bytes):
            await _act_on(exchange.receive(message), exchange, handler, send)
            # The wait for a response is long, and must not hold the request's body.
            del message
    finally:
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
            case _:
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
        return exchange.refuse(verdict.status, verdict.kind, verdict.message)
    return exchange.forward(verdict.endpoint)
