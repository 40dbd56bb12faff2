"""Sends one pod a fresh prompt and repeats it, the way that the server would route them."""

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
from picker.doctor.facts import Hit, StreamUsage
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
    """A test request failed. The message says how, and never quotes the pod's answer."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True, slots=True)
class Rig:
    """What all trials share."""

    session: aiohttp.ClientSession
    api_key: str | None
    router: Router
    reader: PromptReader
    timeout_s: float


async def until(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True


class Trial:
    def __init__(self, rig: Rig, pod: str, model: Model, block_size: int | None) -> None:
        self.pod = pod
        self.model = model
        self.fault: str | None = None
        self.hit: Hit | None = None
        self.stream_usage: StreamUsage | None = None
        self._rig = rig
        self._headers = {"content-type": "application/json"}
        if rig.api_key:
            self._headers["authorization"] = f"Bearer {rig.api_key}"
        if (rank := rig.router.pods[pod].rank) is not None:
            self._headers["x-data-parallel-rank"] = str(rank)
        count = min(max(_MIN_WORDS, _BLOCKS * (block_size or 0)), _MAX_WORDS)
        self._text = " ".join([secrets.token_hex(4), *random.choices(_WORDS, k=count)])
        self._path = _CHAT
        self._prompt: TokenPrompt | None = None
        self._indexed = False

    async def run(self, *, expects_events: bool) -> None:
        """Three requests of one output token each, within the timeout and the wait for events."""
        try:
            async with asyncio.timeout(self._rig.timeout_s) as limit:
                unasked = await self._warm()
                if expects_events and (prompt := self._prompt):
                    limit.reschedule((limit.when() or 0) + EVENT_WAIT_S)
                    holders = self._rig.router.holders
                    self._indexed = await until(lambda: self.pod in holders(prompt), EVENT_WAIT_S)
                _, asked = await self._send(stream=True, stream_options={"include_usage": True})
                # Last, since a hybrid model may hit only from its second repeat.
                await self.repeat()
        except TimeoutError:
            self.fault = f"no answer within {self._rig.timeout_s:g} s"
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
        decision = self._rig.router.preview(request, time.monotonic())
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
        rig, body, proof = self._rig, self._body(), self.model.proof
        if proof and ("chat" if self._path == _CHAT else "completions") in proof.proven:
            ids = (await rig.reader.read("POST", self._path, None, body)).content
        elif tokenizer := self.model.pods.get(address_of(self.pod)):
            request = decode_request("POST", self._path, None, body)
            try:
                ids = await tokenizer.tokenize(request, rig.timeout_s / 2)
            except (PodError, RefusedError):
                return None
        else:
            return None
        return rig.router.prompt(ids, tokens=len(ids) // TOKEN_BYTES, model=self.model.name)

    async def _send(self, **fields: Any) -> tuple[int | None, Usage]:
        """Returns the predicted hit too. Its claim places an event whose parent is unknown."""
        router, usage = self._rig.router, None
        reservation = router.place(Request(self._prompt), self.pod, time.monotonic())
        try:
            usage = await self._post(self._body(**fields))
        finally:
            if reservation:
                router.finish(reservation, served=usage is not None)
        predicted = (
            reservation.decision.chosen.inputs.cached_tokens
            if reservation and self._prompt
            else None
        )
        return predicted, usage

    async def _post(self, body: bytes) -> Usage:
        scanner, size = ResponseScanner(None, responses_api=False), 0
        try:
            async with self._rig.session.post(
                f"http://{address_of(self.pod)}{self._path}",
                data=body,
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=self._rig.timeout_s),
            ) as response:
                if response.status != 200:
                    raise _RequestError(f"{self._path} answered {response.status}", response.status)
                async for chunk in response.content.iter_any():
                    size += len(chunk)
                    if size > _MAX_REPLY_BYTES:
                        raise _RequestError("its answer does not end")
                    scanner.feed(chunk)
        except TimeoutError:
            raise _RequestError(f"no answer within {self._rig.timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _RequestError(f"the connection broke ({type(error).__name__})") from None
        return scanner.usage
