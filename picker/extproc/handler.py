"""Drives one exchange: the seam between the protocol, its transport and the routing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

from picker.extproc.events import (
    Event,
    OwnAnswer,
    Refusal,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
    Route,
)
from picker.extproc.exchange import Exchange
from picker.extproc.reports import INBOX, ResponseHandler

# A pick that takes longer than this asks our own Envoy for more time.
_SLOW_PICK_S = 0.1
# Most clients that ask for `100 Continue` send their body after 1 s without it.
CONTINUE_WAIT_S = 1.25


class RequestHandler(ResponseHandler, Protocol):
    """The routing's side of one request."""

    async def pick(self, request: RequestRead) -> Route | OwnAnswer: ...

    def pick_before_body(self, request: RequestRead) -> Route | Refusal:
        """Promises a pod to a request whose body has yet to come. `pick` follows when it has."""

    def time_needed_s(self) -> float | None:
        """How long the pick may still take. None if the proxy had better not wait."""

    def too_large(self, request: RequestTooLarge) -> Refusal: ...


_Send: TypeAlias = Callable[[bytes], Awaitable[None]]
_Receive: TypeAlias = Callable[[], Awaitable[object]]


async def run_exchange(
    exchange: Exchange, handler: RequestHandler, receive: _Receive, send: _Send
) -> None:
    """Runs until `receive` gives something other than bytes, which marks the stream's end.

    We never end a forwarded stream ourselves: the proxy would drop the chunks on their way to us.
    """
    try:
        while not exchange.over:
            if exchange.awaits_continue:
                message = await _receive_expected_body(exchange, handler, receive, send)
            else:
                message = await receive()
            if exchange.over or not isinstance(message, bytes):
                break
            await _act_on(exchange.receive(message), exchange, handler, send)
            del message  # The wait for a response is long, and must not hold the request's body.
    finally:
        exchange.release()
        if not INBOX.await_last(exchange.report_key):
            handler.close(completed=False)


async def _receive_expected_body(
    exchange: Exchange, handler: RequestHandler, receive: _Receive, send: _Send
) -> object:
    """The next message of a request that has `Expect: 100-continue`.

    Istio leaves the `100 Continue` to the pod, and no reply of ours can stand in for it. So if the
    client keeps waiting, its headers go ahead to a pod that is picked by load.
    """
    sending: list[asyncio.Future[None]] = []

    def go_ahead() -> None:
        verdict = handler.pick_before_body(exchange.request_without_body())
        if isinstance(verdict, Route):
            reply = exchange.send_headers_ahead(verdict)
        else:
            (reply,) = exchange.answer(verdict)
        sending.append(asyncio.ensure_future(send(reply)))

    timer = asyncio.get_running_loop().call_later(CONTINUE_WAIT_S, go_ahead)
    try:
        return await receive()
    finally:
        timer.cancel()
        await asyncio.gather(*sending, return_exceptions=True)  # One write at a time.


async def _act_on(
    events: list[Event], exchange: Exchange, handler: RequestHandler, send: _Send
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
            case RequestTooLarge():
                await _answer(handler.too_large(event), exchange, handler, send)
            case RequestRead():
                await _answer(await _pick(event, exchange, handler, send), exchange, handler, send)


async def _pick(
    request: RequestRead, exchange: Exchange, handler: RequestHandler, send: _Send
) -> Route | OwnAnswer:
    if not exchange.is_timed:
        return await handler.pick(request)
    asking: list[asyncio.Future[None]] = []

    def ask_for_time() -> None:
        if seconds := handler.time_needed_s():
            asking.append(asyncio.ensure_future(send(exchange.ask_for_time(seconds))))

    timer = asyncio.get_running_loop().call_later(_SLOW_PICK_S, ask_for_time)
    try:
        return await handler.pick(request)
    finally:
        timer.cancel()
        if asking:  # A stream takes one write at a time.
            await asyncio.gather(*asking, return_exceptions=True)


async def _answer(
    verdict: Route | OwnAnswer, exchange: Exchange, handler: RequestHandler, send: _Send
) -> None:
    replies = exchange.forward(verdict) if isinstance(verdict, Route) else exchange.answer(verdict)
    if exchange.report_key:
        INBOX.expect(exchange.report_key, handler)
    for reply in replies:
        await send(reply)
