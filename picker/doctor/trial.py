"""The doctor's trial of one pod: a fresh prompt and its repeat, placed as the server would."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Final

import aiohttp
import msgspec

from picker.core import TOKEN_BYTES, Request, Router, TokenPrompt, address_of
from picker.doctor.facts import Hit, PodFacts, StreamUsage
from picker.extproc import RANK
from picker.prompts import Model, PodError, PromptReader, RefusedError, decode_request
from picker.records import ResponseScanner, Usage

EVENT_WAIT_S: Final = 5.0

_CHAT: Final = "/v1/chat/completions"
_COMPLETIONS: Final = "/v1/completions"
# Each is one token in the usual vocabularies.
_WORDS: Final = ("the", "of", "and", "to", "in", "is", "for", "on", "it", "as", "at", "by", "or")
_MIN_WORDS: Final = 200
_BLOCKS: Final = 3
_MAX_WORDS: Final = 16_384
_MAX_REPLY_BYTES: Final = 1 << 20
_POLL_S: Final = 0.02


class _RequestError(Exception):
    """A failed test request. The message says how, and never quotes the pod's answer."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True, slots=True)
class PodClient:
    """The HTTP client that sends test requests, and reads the usage in their answers."""

    session: aiohttp.ClientSession
    api_key: str | None
    timeout_s: float

    async def post(self, pod: str, rank: int | None, path: str, body: bytes) -> Usage:
        headers = {"content-type": "application/json"}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        if rank is not None:
            headers[RANK] = str(rank)
        scanner, size = ResponseScanner(None, responses_api=False), 0
        try:
            async with self.session.post(
                f"http://{address_of(pod)}{path}",
                data=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=self.timeout_s),
            ) as response:
                if response.status != 200:
                    raise _RequestError(f"{path} answered {response.status}", response.status)
                async for chunk in response.content.iter_any():
                    size += len(chunk)
                    if size > _MAX_REPLY_BYTES:
                        raise _RequestError("its answer does not end")
                    scanner.feed(chunk)
        except TimeoutError:
            raise _RequestError(f"no answer within {self.timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _RequestError(f"the connection broke ({type(error).__name__})") from None
        return scanner.usage


async def until(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True


class Trial:
    """The test requests to one pod, and what they showed."""

    def __init__(
        self, client: PodClient, router: Router, reader: PromptReader, facts: PodFacts, model: Model
    ) -> None:
        self.pod = facts.endpoint
        self.model = model
        self.fault: str | None = None
        self.hit: Hit | None = None
        self.stream_usage: StreamUsage | None = None
        self._client = client
        self._router = router
        self._reader = reader
        self._rank = router.pods[self.pod].rank
        has_events = not (facts.events_fault or facts.refused_event_ports)
        self._expects_events = has_events and facts.prefix_caching is not False
        count = min(max(_MIN_WORDS, _BLOCKS * (facts.block_size or 0)), _MAX_WORDS)
        self._text = " ".join([secrets.token_hex(4), *random.choices(_WORDS, k=count)])
        self._path = _CHAT
        self._prompt: TokenPrompt | None = None
        self._indexed = False

    async def run(self) -> None:
        """Three requests of one output token each, within the timeout and the wait for events."""
        try:
            async with asyncio.timeout(self._client.timeout_s) as limit:
                unasked = await self._warm()
                if self._expects_events and (prompt := self._prompt):
                    limit.reschedule((limit.when() or 0) + EVENT_WAIT_S)
                    holders = self._router.pods_confirming
                    self._indexed = await until(lambda: self.pod in holders(prompt), EVENT_WAIT_S)
                _, asked = await self._send(stream=True, stream_options={"include_usage": True})
                # Last, since a hybrid model may hit only from its second repeat.
                await self.repeat()
        except TimeoutError:
            self.fault = f"no answer within {self._client.timeout_s:g} s"
        except _RequestError as error:
            self.fault = str(error)
        else:
            if unasked.prompt_tokens is not None:
                self.stream_usage = "always"
            elif asked.prompt_tokens is not None:
                self.stream_usage = "if_asked"
            else:
                self.stream_usage = "never"

    def is_routed_home(self, pods: Collection[str]) -> bool:
        request = Request(self._prompt, allowed=pods)
        decision = self._router.preview(request, time.monotonic())
        return decision is not None and decision.chosen.pod == self.pod

    async def repeat(self) -> None:
        try:
            predicted, usage = await self._send()
        except _RequestError as error:
            self.fault, self.hit = str(error), None
            return
        self.hit = Hit(self.pod, usage.prompt_tokens, self._indexed, predicted, usage.cached_tokens)

    async def _warm(self) -> Usage:
        try:
            self._prompt = await self._read()
            return (await self._send(stream=True))[1]
        except _RequestError as error:
            if error.status not in (400, 404):
                raise
        self._path = _COMPLETIONS  # A base model has no chat template.
        self._prompt = await self._read()
        return (await self._send(stream=True))[1]

    def _body(self, **fields: Any) -> bytes:
        if self._path == _CHAT:
            fields["messages"] = [{"role": "user", "content": self._text}]
        else:
            fields["prompt"] = self._text
        return msgspec.json.encode({"model": self.model.name, "max_tokens": 1, **fields})

    async def _read(self) -> TokenPrompt | None:
        """By the local tokenizer where the server would use it, else by this pod's own."""
        body, proof = self._body(), self.model.proof
        if proof and ("chat" if self._path == _CHAT else "completions") in proof.proven:
            ids = (await self._reader.read("POST", self._path, None, body)).content
        elif tokenizer := self.model.pods.get(address_of(self.pod)):
            if tokenizer.misreads_chats and self._path == _CHAT:
                return None
            request = decode_request("POST", self._path, None, body)
            try:
                ids = await tokenizer.tokenize(request, self._client.timeout_s / 2)
            except (PodError, RefusedError):
                return None
        else:
            return None
        return self._router.prompt(ids, tokens=len(ids) // TOKEN_BYTES, model=self.model.name)

    async def _send(self, **fields: Any) -> tuple[int | None, Usage]:
        """Returns the predicted hit too. Its pending blocks place an event with no known parent."""
        router, usage = self._router, None
        reservation = router.place(Request(self._prompt), self.pod, time.monotonic())
        try:
            usage = await self._client.post(self.pod, self._rank, self._path, self._body(**fields))
        finally:
            if reservation:
                router.finish(reservation, served=usage is not None)
        if reservation is None or not self._prompt:
            return None, usage
        return reservation.decision.chosen.inputs.cached_tokens, usage
