"""Drives one exchange: the seam between the protocol, its transport and the routing."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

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


class Driver:
    """Hands an exchange's events to its handler, and gathers the replies.

    Only a pick can wait, so all else is a plain call. After each `receive`, a transport sends the
    replies. If `needs_pick`, it then awaits `pick` and sends its replies before the next message.
    """

    def __init__(
        self, exchange: Exchange, handler: RequestHandler, send_now: Callable[[bytes], None]
    ) -> None:
        """`send_now` is for a reply that cannot wait for the next message or the pick's end."""
        self._exchange = exchange
        self._handler = handler
        self._send_now = send_now
        self._continue_timer: asyncio.TimerHandle | None = None
        self._request: RequestRead | None = None
        self._after_pick: list[Event] = []
        self._response_ended = False

    @property
    def needs_pick(self) -> bool:
        return self._request is not None

    def receive(self, message: bytes) -> list[bytes]:
        self._stop_waiting_for_body()
        replies = self._act_on(self._exchange.receive(message))
        if self._exchange.awaits_continue:
            loop = asyncio.get_running_loop()
            self._continue_timer = loop.call_later(CONTINUE_WAIT_S, self._send_headers_ahead)
        return replies

    async def pick(self) -> list[bytes]:
        assert self._request
        timer = None
        if self._exchange.is_timed:
            timer = asyncio.get_running_loop().call_later(_SLOW_PICK_S, self.ask_for_time)
        try:
            verdict = await self._handler.pick(self._request)
        finally:
            self._request = None  # The wait for a response is long, and must not hold the body.
            if timer:
                timer.cancel()
        events, self._after_pick = self._after_pick, []
        return self._answer(verdict) + self._act_on(events)

    def ask_for_time(self) -> None:
        """Keeps our own Envoy waiting, if the pick is worth the wait."""
        if self._exchange.is_timed and (seconds := self._handler.time_needed_s()):
            self._send_now(self._exchange.ask_for_time(seconds))

    def close(self) -> None:
        """Called at the stream's end, however it ends."""
        self._stop_waiting_for_body()
        self._exchange.release()
        if not INBOX.await_last(self._exchange.report_key):
            self._handler.close(completed=self._response_ended)

    def _act_on(self, events: list[Event]) -> list[bytes]:
        handler, replies = self._handler, []
        for place, event in enumerate(events):
            if isinstance(event, bytes):
                replies.append(event)
            elif isinstance(event, RequestRead):
                self._request, self._after_pick = event, events[place + 1 :]
                break
            elif isinstance(event, ResponseData):
                handler.response_data(event.data)
            elif isinstance(event, ResponseStarted):
                handler.response_started(event)
            elif isinstance(event, ResponseEnded):
                # Its reply leaves first. No request that follows from it can be picked sooner.
                self._response_ended = True
                asyncio.get_running_loop().call_soon(partial(handler.close, completed=True))
            else:
                replies += self._answer(handler.too_large(event))
        return replies

    def _answer(self, verdict: Route | OwnAnswer) -> list[bytes]:
        exchange = self._exchange
        if not isinstance(verdict, Route):
            return exchange.answer(verdict)
        replies = exchange.forward(verdict)
        if exchange.report_key:
            INBOX.expect(exchange.report_key, self._handler)
        return replies

    def _send_headers_ahead(self) -> None:
        """For a client that keeps its body back until it hears `100 Continue`.

        Istio leaves that answer to the pod, and no reply of ours can stand in for it. So the
        headers go ahead to a pod that is picked by load.
        """
        exchange = self._exchange
        verdict = self._handler.pick_before_body(exchange.request_without_body())
        if isinstance(verdict, Route):
            self._send_now(exchange.send_headers_ahead(verdict))
        else:
            self._send_now(*exchange.answer(verdict))

    def _stop_waiting_for_body(self) -> None:
        if self._continue_timer:
            self._continue_timer.cancel()
            self._continue_timer = None


async def run_exchange(
    exchange: Exchange,
    handler: RequestHandler,
    receive: Callable[[], Awaitable[object]],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    """Drives a stream whose reads and writes are awaited, until `receive` gives no bytes.

    We never end a forwarded stream ourselves: the proxy would drop the chunks on their way to us.
    """
    early_writes: list[asyncio.Future[None]] = []
    driver = Driver(
        exchange, handler, lambda r: early_writes.append(asyncio.ensure_future(send(r)))
    )

    async def send_all(replies: list[bytes]) -> None:
        if early_writes:  # A stream takes one write at a time.
            await asyncio.gather(early_writes.pop(), return_exceptions=True)
        for reply in replies:
            await send(reply)

    try:
        while not exchange.over:
            message = await receive()
            if exchange.over or not isinstance(message, bytes):
                break
            await send_all(driver.receive(message))
            del message  # It may be the request's body.
            if driver.needs_pick:
                await send_all(await driver.pick())
    finally:
        driver.close()
        await asyncio.gather(*early_writes, return_exceptions=True)
