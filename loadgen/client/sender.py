"""The client. Requests leave at their own times, or in a closed loop after the answer before."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import msgspec
from yarl import URL

from loadgen.client.bodies import PATHS, Api, Bodies
from loadgen.pod import POD_HEADER
from loadgen.vocabulary import load_vocabulary
from picker.analysis.traces import Clients, ClosedLoop, Request, Workload
from picker.errors import InputError

MAX_IN_FLIGHT = 10_000
_FAILED_PAUSE_S = 1.0  # or a client whose every request fails would spin
_MODELS_TIMEOUT_S = 10
_STREAM_TAIL_BYTES = 4096  # holds the usage chunk and the end marker
_MAX_BODY_BYTES = 64 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientSettings:
    model: str | None = None  # the first that the server lists
    api: Api = "completions"
    streamed: bool = True
    time_scale: float = 1.0
    tokenizer: str | None = None
    seed: int = 0  # of the text: a new one finds the caches cold
    api_key: str | None = None
    timeout_s: float = 1800.0


@dataclass(slots=True)
class Result:
    """Times are on the workload's clock, which is wall time × the time scale."""

    arrival_s: float
    late_s: float = 0.0  # how long after its time the client sent it; counted in the latencies
    ttft_s: float | None = None
    duration_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    simulated_pod: str | None = None
    error: str | None = None
    reads: int = 0  # pieces in which the answer arrived
    chunks: int = 0  # server-sent events so far, if it is streamed


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Reply(msgspec.Struct):
    usage: _Usage | None = None
    error: object = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


async def play_workload(
    url: str,
    workload: Workload,
    settings: ClientSettings,
    on_result: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    if workload.closed_loop:
        return await _play_closed_loop(url, workload, workload.closed_loop, settings, on_result)
    return await play(url, workload.requests, settings, on_result)


async def play(
    url: str,
    requests: list[Request],
    settings: ClientSettings,
    on_result: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """Sends each request at its time, whether or not earlier ones are back. Results keep order."""
    async with _connected(url, settings, on_result) as (bodies, sender):
        results = [Result(request.arrival_s) for request in requests]
        start_s = time.monotonic()
        async with asyncio.TaskGroup() as in_flight:
            for request, result in zip(requests, results, strict=True):
                body = bodies.make(request)
                due_s = start_s + request.arrival_s / settings.time_scale
                await asyncio.sleep(due_s - time.monotonic())
                in_flight.create_task(sender.send(body, due_s, result))
                await asyncio.sleep(0)  # let it leave before the next body is made
    return results


async def _play_closed_loop(
    url: str,
    workload: Workload,
    loop: ClosedLoop,
    settings: ClientSettings,
    on_result: Callable[[Result], None],
) -> list[Result]:
    """No turn starts after the loop's end, and those that are open then are waited for."""
    clients, scale = Clients(workload, loop), settings.time_scale
    results: list[Result] = []
    async with _connected(url, settings, on_result) as (bodies, sender):
        start_s = time.monotonic()

        async def converse(client: int) -> None:
            now_s = 0.0
            while request := clients.next_turn(client, now_s):
                body, due_s = bodies.make(request), start_s + request.arrival_s / scale
                await asyncio.sleep(due_s - time.monotonic())
                results.append(result := Result(request.arrival_s))
                await sender.send(body, due_s, result)
                now_s = (time.monotonic() - start_s) * scale
                now_s += _FAILED_PAUSE_S if result.error else 0.0

        async with asyncio.TaskGroup() as conversing:
            for client in range(loop.clients):
                conversing.create_task(converse(client))
    return results


@asynccontextmanager
async def _connected(
    url: str, settings: ClientSettings, on_result: Callable[[Result], None]
) -> AsyncIterator[tuple[Bodies, "Sender"]]:
    url = _base_url(url)
    async with client_session(settings) as session:
        bodies = Bodies(
            load_vocabulary(settings.tokenizer),
            model=settings.model or await _first_model(session, url),
            api=settings.api,
            streamed=settings.streamed,
            seed=settings.seed,
        )
        yield bodies, Sender(session, url + PATHS[settings.api], settings, on_result)


def client_session(settings: ClientSettings) -> aiohttp.ClientSession:
    headers = {"content-type": "application/json"}
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    return aiohttp.ClientSession(
        headers=headers,
        # Idle connections are dropped before vLLM drops them, at 5 s, under a new request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(total=settings.timeout_s),
    )


class Sender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        settings: ClientSettings,
        on_result: Callable[[Result], None],
    ) -> None:
        self._session, self._url = session, url
        self._settings, self._on_result = settings, on_result
        self._in_flight = 0

    async def send(self, body: bytes, due_s: float, result: Result) -> None:
        due_s = min(due_s, time.monotonic())  # timers can fire a little early
        result.late_s = self._since_s(due_s)
        self._in_flight += 1
        try:
            if self._in_flight > MAX_IN_FLIGHT:
                result.error = f"not sent: {MAX_IN_FLIGHT} already in flight"
            else:
                result.error = await self._exchange(body, due_s, result)
        except TimeoutError:
            result.error = "timed out"
        except aiohttp.ClientError as error:
            result.error = type(error).__name__
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            result.error = "unreadable response"
        self._in_flight -= 1
        self._on_result(result)

    async def _exchange(self, body: bytes, due_s: float, result: Result) -> str | None:
        streamed = self._settings.streamed
        received = bytearray()
        async with self._session.post(self._url, data=body, allow_redirects=False) as response:
            result.simulated_pod = response.headers.get(POD_HEADER)
            if response.status != 200:
                return f"HTTP {response.status}"
            async for data in response.content.iter_any():
                received += data
                result.reads += 1
                if streamed:
                    result.chunks += data.count(b"\n\n")
                    if result.ttft_s is None:
                        result.ttft_s = self._since_s(due_s)
                    del received[:-_STREAM_TAIL_BYTES]
                elif len(received) > _MAX_BODY_BYTES:
                    return "response too large"
        result.duration_s = self._since_s(due_s)
        if streamed:
            *events, last = received.split(b"data: ")
            if not events or last.strip() != b"[DONE]":
                return "stream cut short"
            received = events[-1]
        reply = msgspec.json.decode(received, type=_Reply)
        if usage := reply.usage:
            result.prompt_tokens = usage.prompt_tokens
            result.output_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                result.cached_tokens = usage.prompt_tokens_details.cached_tokens
        return "error in the response" if reply.error else None

    def _since_s(self, start_s: float) -> float:
        return (time.monotonic() - start_s) * self._settings.time_scale


def _base_url(given: str) -> str:
    try:
        url = URL(given if "://" in given else f"http://{given}")
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{given!r} is not an HTTP address such as http://127.0.0.1:8000")
    return str(url).rstrip("/").removesuffix("/v1")


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with (
            asyncio.timeout(_MODELS_TIMEOUT_S),
            session.get(f"{url}/v1/models", allow_redirects=False) as response,
        ):
            if response.status in (401, 403):
                raise InputError(f"{url} answers HTTP {response.status}; give --api-key-file")
            return msgspec.json.decode(await response.read(), type=_Models).data[0].id
    except (aiohttp.ClientError, TimeoutError) as error:
        raise InputError(f"cannot reach {url}: {str(error) or 'timed out'}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, IndexError):
        message = f"{url}/v1/models names no model (HTTP {response.status}); give --model"
        raise InputError(message) from None
