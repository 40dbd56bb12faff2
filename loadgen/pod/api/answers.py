"""Response bodies in vLLM's shapes, plain and streamed, for each API."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import count
from typing import ClassVar

from aiohttp import web
from msgspec.json import encode

from loadgen.pod.api.chat import Json
from loadgen.pod.engine import Generation
from loadgen.pod.settings import PodSettings

EXTRA_HEADERS = web.RequestKey("extra_headers", dict[str, str])  # for the request's answer


def json_reply(body: object, status: int = 200) -> web.Response:
    data = encode(body)
    return web.Response(body=data, status=status, content_type="application/json")


class Answer(ABC):
    id_prefix: ClassVar[str]

    def __init__(
        self,
        request: Json,
        generations: list[Generation],
        settings: PodSettings,
        *,
        cut: bool,
        token_details: bool,
        samples: int,
    ) -> None:
        """`cut`: the output ends at the request's limit and not by itself."""
        self.id = self.id_prefix + secrets.token_hex(8)
        self.generations = generations
        self._request, self._settings, self._cut = request, settings, cut
        self._reports_cache = token_details
        self.prefiller_cached_tokens: int | None = None
        self._model = request.get("model") or settings.model
        self._created = int(time.time())
        self._prompt_tokens = sum(g.job.prompt_tokens for g in generations[::samples])
        self._output_tokens = sum(g.job.output_tokens for g in generations)

    @property
    def _cached_tokens(self) -> int:
        """Like vLLM, of one sequence: a stream's first, and otherwise the last."""
        return self.generations[0 if self._request.get("stream") else -1].job.cached_tokens

    @abstractmethod
    def body(self) -> Json: ...

    @abstractmethod
    def stream(self) -> AsyncIterator[bytes]: ...

    async def failed_stream(self, error: Json) -> AsyncIterator[bytes]:
        """The stream of a request that the engine fails. `error` is an error response's body."""
        yield _data(error)
        yield b"data: [DONE]\n\n"


class Completion(Answer):
    id_prefix = "cmpl-"
    _objects = ("text_completion", "text_completion")  # plain, streamed

    def body(self) -> Json:
        choices = []
        for index, generation in enumerate(self.generations):
            choice = self._choice(index, self._whole(generation.text()), last=True)
            if self._request.get("return_token_ids"):
                choice["token_ids"] = generation.token_ids[generation.job.prompt_tokens :].tolist()
            choices.append(choice)
        body = self._envelope(choices, streamed=False, last=True) | {"usage": self._usage()}
        if self._request.get("return_token_ids"):
            self._add_prompt_ids(body)
        return body

    async def stream(self) -> AsyncIterator[bytes]:
        options = self._request.get("stream_options") or {}
        with_usage = self._settings.force_usage or options.get("include_usage")
        continuous = with_usage and options.get("continuous_usage_stats")
        for index, generation in enumerate(self.generations):
            before, after = self._around_text(index)
            async for start, end in generation.chunks():
                last = end == generation.job.output_tokens
                if start and not (last or continuous):
                    yield before + encode(generation.text(start, end)) + after
                    continue
                data = b""
                for piece, made in self._pieces(generation.text(start, end), start, end):
                    ends = last and made == end
                    choices = [self._choice(index, piece, last=ends)]
                    chunk = self._envelope(choices, streamed=True, last=ends and not with_usage)
                    if continuous:
                        chunk["usage"] = _counts(generation.job.prompt_tokens, made)
                    data += _data(chunk)
                yield data
        closing = self._envelope([], streamed=True, last=True) | {"usage": self._usage()}
        yield (_data(closing) if with_usage else b"") + b"data: [DONE]\n\n"

    def _around_text(self, index: int) -> tuple[bytes, bytes]:
        """What comes before and after the text, in every chunk but a stream's first and last."""
        [(piece, _)] = self._pieces("TEXT", 1, 2)
        chunk = self._envelope([self._choice(index, piece, last=False)], streamed=True, last=False)
        before, _, after = _data(chunk).rpartition(b'"TEXT"')
        return before, after

    def _whole(self, text: str) -> Json:
        return {"text": text}

    def _pieces(self, text: str, start: int, end: int) -> list[tuple[Json, int]]:
        """The chunks for some new text, each with the count of output tokens so far."""
        return [({"text": text}, end)]

    def _add_prompt_ids(self, body: Json) -> None:
        for choice, generation in zip(body["choices"], self.generations, strict=True):
            choice["prompt_token_ids"] = list(generation.token_ids[: generation.job.prompt_tokens])

    def _token_details(self) -> Json:
        return {"cached_tokens": self._cached_tokens}

    def _usage(self) -> Json:
        details = self._token_details() if self._reports_cache else None
        if self.prefiller_cached_tokens is not None:  # llm-d's sidecar writes it in, always
            details = (details or {}) | {"cached_tokens": self.prefiller_cached_tokens}
        counts = _counts(self._prompt_tokens, self._output_tokens)
        return counts | {"prompt_tokens_details": details}

    def _choice(self, index: int, content: Json, *, last: bool) -> Json:
        reason = ("length" if self._cut else "stop") if last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _envelope(self, choices: list[Json], *, streamed: bool, last: bool) -> Json:
        body = {
            "id": self.id,
            "object": self._objects[streamed],
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }
        if last:
            body["system_fingerprint"] = f"vllm-{self._settings.release}-simulated"
        return body


class ChatCompletion(Completion):
    id_prefix = "chatcmpl-"
    _objects = ("chat.completion", "chat.completion.chunk")

    def _whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _pieces(self, text: str, start: int, end: int) -> list[tuple[Json, int]]:
        role: Json = {"delta": {"role": "assistant", "content": ""}}
        return ([] if start else [(role, 0)]) + [({"delta": {"content": text}}, end)]

    def _add_prompt_ids(self, body: Json) -> None:
        body["prompt_token_ids"] = self.generations[0].token_ids[: self._prompt_tokens].tolist()

    def _token_details(self) -> Json:
        created = self.generations[0].newly_cached_tokens
        return {"cached_tokens": self._cached_tokens, "created_cache_tokens": created}


class Response(Answer):
    id_prefix = "resp_"

    def body(self) -> Json:
        cached = self._cached_tokens
        return self._opening() | {
            "status": "incomplete" if self._cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut else None,
            "output": [self._item("completed", [_output_text(self.generations[0].text())])],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": cached if self._reports_cache else 0,
                    "cache_write_tokens": self.generations[0].newly_cached_tokens,
                },
                "output_tokens": self._output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self._prompt_tokens + self._output_tokens,
            },
        }

    async def stream(self) -> AsyncIterator[bytes]:
        numbers = count()

        def event(kind: str, **fields: object) -> bytes:
            return _event(f"response.{kind}", **fields, sequence_number=next(numbers))

        # These two leave before prefill: the first bytes of this stream are not its first token.
        opening = self._opening()
        yield event("created", response=opening) + event("in_progress", response=opening)
        generation = self.generations[0]
        place = {"content_index": 0, "item_id": self._item_id, "output_index": 0}
        async for start, end in generation.chunks():
            data = b""
            if not start:
                data += event("output_item.added", item=self._item("in_progress"), output_index=0)
                data += event("content_part.added", **place, part=_output_text(""))
            text = generation.text(start, end)
            yield data + event("output_text.delta", **place, delta=text, logprobs=[])
        body, text = self.body(), generation.text()
        yield (
            event("output_text.done", **place, text=text, logprobs=[])
            + event("content_part.done", **place, part=_output_text(text))
            + event("output_item.done", item=body["output"][0], output_index=0)
            + event("completed", response=body)
        )

    @property
    def _item_id(self) -> str:
        return self.id.replace(self.id_prefix, "msg_")

    def _item(self, status: str, content: list[Json] | None = None) -> Json:
        return {
            "id": self._item_id,
            "content": content or [],
            "role": "assistant",
            "status": status,
            "type": "message",
        }

    def _opening(self) -> Json:
        echoed = ("instructions", "max_output_tokens", "previous_response_id")
        return {
            "id": self.id,
            "created_at": self._created,
            "model": self._model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto" if self._request.get("tools") else "none",
            "tools": self._request.get("tools") or [],
            **{key: self._request.get(key) for key in echoed},
            "status": "in_progress",
            "usage": None,
        }


class Message(Answer):
    id_prefix = "chatcmpl-"

    def body(self) -> Json:
        content = [{"type": "text", "text": self.generations[0].text()}]
        return self._message(content, self._stop_reason, self._usage())

    async def stream(self) -> AsyncIterator[bytes]:
        generation = self.generations[0]
        async for start, end in generation.chunks():
            data = b""
            if not start:
                usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
                data += _event("message_start", message=self._message([], None, usage))
                block = {"type": "text", "text": ""}
                data += _event("content_block_start", content_block=block, index=0)
            delta = {"type": "text_delta", "text": generation.text(start, end)}
            yield data + _event("content_block_delta", delta=delta, index=0)
        stop = {"stop_reason": self._stop_reason, "stop_sequence": None}
        yield (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=stop, usage=self._usage())
            + _event("message_stop")
        )

    async def failed_stream(self, error: Json) -> AsyncIterator[bytes]:
        message = error["error"]["message"]
        yield _event("error", error={"type": "internal_error", "message": message})

    @property
    def _stop_reason(self) -> str:
        return "max_tokens" if self._cut else "end_turn"

    def _message(self, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._model,
            "stop_reason": stop_reason,
            "usage": usage,
        }

    def _usage(self) -> Json:
        if not self._reports_cache:
            return {"input_tokens": self._prompt_tokens, "output_tokens": self._output_tokens}
        created = self.generations[0].newly_cached_tokens
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens - created,
            "output_tokens": self._output_tokens,
            "cache_creation_input_tokens": created,
            "cache_read_input_tokens": self._cached_tokens,
        }


def _counts(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }


def _output_text(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}


def _data(chunk: Json) -> bytes:
    return b"data: %b\n\n" % encode(chunk)


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})
