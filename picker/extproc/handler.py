"""Drives one exchange: the seam between the protocol, its transport and the routing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

from picker.extproc.events import (
    Event,
    OwnAnswer,
    Refusal,
    Report,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
    Route,
)
from picker.extproc.exchange import Exchange

# A pick that takes longer than this asks our own Envoy for more time.
_SLOW_PICK_S = 0.1
# A response's last report comes on another connection, and so can be read after its stream's end.
_REPORT_GRACE_S = 0.25
_MAX_GRACES = 100


class RequestHandler(Protocol):
    """The routing's side of one request."""

    async def pick(self, request: RequestRead) -> Route | OwnAnswer: ...

    def time_needed_s(self) -> float | None:
        """How long the pick may still take. None if the proxy had better not wait."""

    def too_large(self, request: RequestTooLarge) -> Refusal: ...

    def response_started(self, response: ResponseStarted) -> None: ...

    def response_data(self, data: bytes) -> None: ...

    def close(self, *, completed: bool) -> None:
        """Called at the response's end and again at the stream's; the first call counts."""


_awaiting_reports: dict[bytes, RequestHandler] = {}
_Send: TypeAlias = Callable[[bytes], Awaitable[None]]


async def run_exchange(
    exchange: Exchange,
    handler: RequestHandler,
    receive: Callable[[], Awaitable[object]],
    send: _Send,
) -> None:
    """Runs until `receive` gives something other than bytes, which marks the stream's end.

    We never end a forwarded stream ourselves: the proxy would drop the chunks on their way to us.
    """
    try:
        while not exchange.over and isinstance(message := await receive(), bytes):
            await _act_on(exchange.receive(message), exchange, handler, send)
            del message  # The wait for a response is long, and must not hold the request's body.
    finally:
        exchange.release()
        if exchange.report_key in _awaiting_reports:
            _wait_for_last_report(exchange.report_key, _MAX_GRACES)
        else:
            handler.close(completed=False)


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
            case Report():
                _take_report(event)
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
        _awaiting_reports[exchange.report_key] = handler
    for reply in replies:
        await send(reply)


def _take_report(report: Report) -> None:
    if handler := _awaiting_reports.get(report.key):
        if report.started:
            handler.response_started(report.started)
        handler.response_data(report.excerpt)
        if report.last:
            del _awaiting_reports[report.key]
            handler.close(completed=True)


def _wait_for_last_report(key: bytes, graces: int) -> None:
    """If none comes, the client left before the response ended."""
    loop = asyncio.get_running_loop()
    late_s = loop.time() + 1.5 * _REPORT_GRACE_S

    def give_up() -> None:
        if key not in _awaiting_reports:
            return
        if graces and loop.time() > late_s:  # We are behind, and the report may lie unread.
            _wait_for_last_report(key, graces - 1)
        else:
            _awaiting_reports.pop(key).close(completed=False)

    loop.call_later(_REPORT_GRACE_S, give_up)
