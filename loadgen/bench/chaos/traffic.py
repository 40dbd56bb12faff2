"""Endless small chats with a steady hit rate, and clients that hang up, all checked by digest."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

import aiohttp
import msgspec

from loadgen.client import PATHS, Api, ClientSettings, client_session
from loadgen.pod import DEFAULT_MODEL, ERROR_ARGUMENT, POD_HEADER, unaltered
from loadgen.stack import HOST
from loadgen.vocabulary import load_vocabulary
from picker.extproc import REQUEST_ID, TENANT_HEADERS

# The Envoy of `--listen`; ours as the chart runs it, which outlives the picker; or a gateway.
Envoy = Literal["child", "sidecar", "gateway"]
Phase = Literal["headers", "upload", "picking", "waiting", "streaming"]

TURNS = 16
STREAM_ERROR = "error in a 200 stream"
_FIRST_TOKENS = 256
_TURN_TOKENS = 16
_SHORT_ANSWER_TOKENS = 2
_LONG_ANSWER_TOKENS = 256
_LONG_ANSWER_SHARE = 0.04
_ABORT_SHARE = 0.03
_BAD_BURST = 8
_MAX_IN_FLIGHT = 500
_MAX_LATE_S = 0.1
_TIMEOUT_S = 60
_POLL_S = 0.1
# For how long a client stays after its last byte.
_LINGER_S: dict[Phase, float] = {"headers": 0.01, "upload": 0.02, "picking": 0.002, "waiting": 0.2}
_ERROR_EVENT = re.compile(rb'^data: ?\{"error"', re.MULTILINE)
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)')
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?(\d+)')


@dataclass(slots=True, eq=False)
class Door:
    """Where clients reach one replica. One that is closed gets no new requests."""

    port: int
    envoy: Envoy = "child"
    open: bool = True


@dataclass(slots=True, eq=False)
class Sent:
    id: str
    door: Door
    sent_s: float
    abort: Phase | None = None
    is_bad: bool = False  # It asks for an error, which any pod gives it.
    is_long_plain: bool = False  # Its first byte comes only when a long answer is whole.
    first_byte_s: float | None = None
    ended_s: float | None = None
    pod: str | None = None
    error: str | None = None
    altered: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    repeated_tokens: int = 0


class Traffic:
    """Chats take turns, each at another stage, so that every round has the same mix of lengths."""

    def __init__(self, doors: list[Door], chats: int, rate_rps: float, seed: int) -> None:
        self.turns: list[Sent] = []
        self.aborts: list[Sent] = []
        self.bad: list[Sent] = []
        self._doors, self._chats, self._gap_s, self._seed = doors, chats, 1 / rate_rps, seed
        self._rng = Random(seed)
        self._vocabulary = load_vocabulary(None)
        self._in_flight: set[asyncio.Task[None]] = set()
        self._may_send = asyncio.Lock()

    @property
    def sent(self) -> list[Sent]:
        return self.turns + self.aborts + self.bad

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        try:
            async with (
                client_session(ClientSettings(timeout_s=_TIMEOUT_S)) as session,
                asyncio.TaskGroup() as group,
            ):
                sending = group.create_task(self._keep_sending(session, group))
                yield
                sending.cancel()
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None  # So that a process that does not start gets its one line.

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Entered once every open request has ended."""
        async with self._may_send:
            if self._in_flight:
                await asyncio.wait(self._in_flight)
            yield

    async def rounds(self) -> AsyncIterator[list[Sent]]:
        """From now on, one turn of every chat at a time, once they have all ended."""
        start = len(self.turns)
        while True:
            turns = self.turns[start : start + self._chats]
            if len(turns) == self._chats and all(turn.ended_s for turn in turns):
                start += self._chats
                yield turns
            else:
                await asyncio.sleep(_POLL_S)

    async def draw_errors(self, session: aiohttp.ClientSession, door: Door) -> None:
        """A burst from the bad client. It has one prompt, so that one pod fails many in a row."""
        asking = []
        for number in range(_BAD_BURST):
            self.bad.append(Sent(f"bad-{len(self.bad)}", door, time.monotonic(), is_bad=True))
            body = self._body("chat", "bad", _FIRST_TOKENS, 1, number % 2 == 0, is_bad=True)
            asking.append(self._ask(session, self.bad[-1], "chat", body))
        await asyncio.gather(*asking)

    async def _keep_sending(self, session: aiohttp.ClientSession, group: asyncio.TaskGroup) -> None:
        rng, due_s = self._rng, time.monotonic()
        while True:
            # A slow machine gets a longer run, and no burst to make up for it.
            due_s = max(due_s + self._gap_s, time.monotonic() - _MAX_LATE_S)
            await asyncio.sleep(due_s - time.monotonic())
            async with self._may_send:
                doors = [door for door in self._doors if door.open]
                if not doors or len(self._in_flight) >= _MAX_IN_FLIGHT:
                    continue
                sent = Sent("", doors[int(rng.random() * len(doors))], time.monotonic())
                if rng.random() < _ABORT_SHARE:
                    task = group.create_task(self._abort(sent, self._doomed(sent)))
                else:
                    task = group.create_task(self._ask(session, sent, *self._next_turn(sent)))
                self._in_flight.add(task)
                task.add_done_callback(self._in_flight.discard)

    def _next_turn(self, sent: Sent) -> tuple[Api, bytes]:
        sent.id = f"turn-{len(self.turns)}"
        lap, chat = divmod(len(self.turns), self._chats)
        self.turns.append(sent)
        life, turn = divmod(lap + chat, TURNS)
        tokens = _FIRST_TOKENS + turn * _TURN_TOKENS
        sent.repeated_tokens = tokens - _TURN_TOKENS if turn else 0
        api: Api = "chat" if chat % 3 else "completions"
        is_long, streamed = self._rng.random() < _LONG_ANSWER_SHARE, self._rng.random() < 0.5
        output_tokens = _LONG_ANSWER_TOKENS if is_long else _SHORT_ANSWER_TOKENS
        sent.is_long_plain = is_long and not streamed
        return api, self._body(api, f"{chat} {life}", tokens, output_tokens, streamed)

    def _doomed(self, sent: Sent) -> bytes:
        phases = get_args(Phase)
        sent.id, sent.abort = f"abort-{len(self.aborts)}", phases[len(self.aborts) % len(phases)]
        self.aborts.append(sent)
        streamed = sent.abort != "waiting"
        body = self._body("chat", sent.id, _FIRST_TOKENS, _LONG_ANSWER_TOKENS, streamed)
        head = (
            f"POST {PATHS['chat']} HTTP/1.1\r\nhost: {HOST}\r\n{REQUEST_ID}: {sent.id}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode()
        if sent.abort == "headers":
            return head[: len(head) // 2]
        return head + body[: len(body) // 2 if sent.abort == "upload" else None]

    def _body(
        self,
        api: Api,
        name: str,
        tokens: int,
        output_tokens: int,
        streamed: bool,
        *,
        is_bad: bool = False,
    ) -> bytes:
        text = self._vocabulary.text(self._vocabulary.draw(f"{self._seed} {name}", tokens))
        body: dict[str, object] = {"model": DEFAULT_MODEL, "max_tokens": output_tokens}
        if streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"messages": [{"role": "user", "content": text}]} if api == "chat" else {}
        body |= {"prompt": text} if api == "completions" else {}
        body |= {"vllm_xargs": {ERROR_ARGUMENT: 1}} if is_bad else {}
        return msgspec.json.encode(body | {"ignore_eos": True})

    async def _ask(self, session: aiohttp.ClientSession, sent: Sent, api: Api, body: bytes) -> None:
        url = f"http://{HOST}:{sent.door.port}{PATHS[api]}"
        headers = {
            REQUEST_ID: sent.id,
            TENANT_HEADERS[0]: sent.id,
            "content-type": "application/json",
        }
        try:
            async with session.post(url, data=body, headers=headers) as response:
                sent.pod = response.headers.get(POD_HEADER)
                answer = await response.content.readany()
                sent.first_byte_s = time.monotonic()
                answer += await response.content.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            sent.error = type(error).__name__
        else:
            if response.status != 200:
                sent.error = f"HTTP {response.status} {answer[:160].decode(errors='replace')}"
            else:
                sent.error = STREAM_ERROR if _ERROR_EVENT.search(answer) else None
                sent.altered = not unaltered(body, response.headers, answer)
                sent.prompt_tokens = _count(_PROMPT_TOKENS, answer)
                sent.cached_tokens = _count(_CACHED_TOKENS, answer)
        sent.ended_s = time.monotonic()

    async def _abort(self, sent: Sent, request: bytes) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                reader, writer = await asyncio.open_connection(HOST, sent.door.port)
                try:
                    writer.write(request)
                    if sent.abort == "streaming":
                        await _read_first_event(reader, sent)
                    elif sent.abort:
                        await asyncio.sleep(Random(sent.id).random() * _LINGER_S[sent.abort])
                finally:
                    writer.transport.abort()
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError) as error:
            sent.error = type(error).__name__
        sent.ended_s = time.monotonic()


async def _read_first_event(reader: asyncio.StreamReader, sent: Sent) -> None:
    status = (await reader.readline()).decode(errors="replace").split()[1:2]
    if status == ["200"]:
        await reader.readuntil(b"data:")
    else:
        sent.error = f"HTTP {status[0]}" if status else "ServerDisconnectedError"


def _count(field: re.Pattern[bytes], answer: bytes) -> int:
    found = field.search(answer)
    return int(found[1]) if found else 0


def hit_rate(turns: list[Sent]) -> float:
    return sum(t.cached_tokens for t in turns) / max(1, sum(t.prompt_tokens for t in turns))


def repeated_share(turns: list[Sent]) -> float:
    """About the hit rate of a router that never misses."""
    return sum(t.repeated_tokens for t in turns) / max(1, sum(t.prompt_tokens for t in turns))
