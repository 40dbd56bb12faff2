"""The routes that read a prompt."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
from aiohttp import web
from xxhash import xxh3_128_digest

from loadgen.pod.api.answers import (
    EXTRA_HEADERS,
    Answer,
    ChatCompletion,
    Completion,
    Message,
    Response,
    json_reply,
)
from loadgen.pod.api.chat import Json, chat_from_messages, chat_from_responses, render
from loadgen.pod.api.digests import with_digest
from loadgen.pod.api.requests import (
    RANK_HEADER,
    Options,
    RefusalError,
    read_body,
    read_prompts,
    refusing_malformed,
    sampling_for,
    tokenize,
)
from loadgen.pod.api.state import PodState
from loadgen.pod.engine import Generation, Prompt, expand
from loadgen.vocabulary import load_vocabulary
from picker.analysis.sim import TooLargeError

MAX_STORED_RESPONSES = 1000
SERVING_RANK_HEADER = "x-simulated-rank"
PREFILLED_BY_HEADER = "x-simulated-prefiller"

_EMBEDDING_SIZE = 8
_MAX_RENDERED = 32
# The latest rendered chats of all pods in this process, oldest first: each one's length, and its
# token ids as JSON. vllm-router asks several pods to render each request, and real pods would not
# share a core.
_rendered: dict[object, tuple[int, msgspec.Raw]] = {}


class Inference:
    def __init__(self, state: PodState) -> None:
        self._state, self._settings = state, state.settings
        self._vocabulary = load_vocabulary(state.settings.tokenizer)
        self._stored: dict[str, tuple[Json, list[Json]]] = {}  # response and chat, oldest first

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.post("/v1/completions", self._completions),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/responses", self._responses),
            web.get("/v1/responses/{id}", self._stored_response),
            web.post("/v1/messages", self._messages),
            web.post("/v1/embeddings", self._embeddings),
            web.post("/tokenize", self._tokenize),
        ]
        if self._settings.render_route:
            routes.append(web.post("/v1/chat/completions/render", self._render))
        return routes

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body, options = await self._read(request)
        prompts = self._text_prompts(body, "prompt")
        if body.get("echo") and options.prompt_logprobs is None:
            options.prompt_logprobs = body.get("logprobs")
        answer = await self._answer(request, Completion, body, options, prompts)
        return await self._send(request, answer)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, options = await self._read(request)
        prompts = [self._chat_prompt(body)]
        if body.get("echo") and options.prompt_logprobs is None:
            options.prompt_logprobs = body.get("top_logprobs", 0)
        answer = await self._answer(request, ChatCompletion, body, options, prompts)
        return await self._send(request, answer)

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        body, options = await self._read(request)
        with refusing_malformed():
            prompt = self._chat_prompt(chat_from_messages(body))
        answer = await self._answer(request, Message, body, options, [prompt])
        return await self._send(request, answer)

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        body, options = await self._read(request)
        with refusing_malformed():
            previous = body.get("previous_response_id")
            chat = chat_from_responses(body, self._find_stored(previous)[1] if previous else [])
        answer = await self._answer(request, Response, body, options, [self._chat_prompt(chat)])
        sent = await self._send(request, answer)
        if body.get("store") is not False:
            reply = {"role": "assistant", "content": answer.generations[0].text()}
            self._stored[answer.id] = (answer.body(), [*chat["messages"], reply])
            if len(self._stored) > MAX_STORED_RESPONSES:
                del self._stored[next(iter(self._stored))]
        return sent

    async def _stored_response(self, request: web.Request) -> web.Response:
        return json_reply(self._find_stored(request.match_info["id"])[0])

    async def _embeddings(self, request: web.Request) -> web.Response:
        body, options = await self._read(request)
        prompts = self._text_prompts(body, "input")
        generations = self._generations(Options(options.model, max_tokens=1), prompts)
        self._state.check_admission(len(generations))
        async with self._running(request, generations):
            for generation in generations:
                await generation.wait()
        data = []
        for index, prompt in enumerate(prompts):
            words = self._vocabulary.draw(str(list(prompt.tokens)), _EMBEDDING_SIZE)
            data.append(
                {"index": index, "object": "embedding", "embedding": (words / 4096).tolist()}
            )
        tokens = sum(len(prompt.tokens) for prompt in prompts)
        return json_reply(
            {
                "id": f"embd-{secrets.token_hex(8)}",
                "object": "list",
                "model": options.model or self._settings.model,
                "data": data,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
            }
        )

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._read(request)
        if "messages" in body:
            tokens, _ = self._chat_prompt(body | {"reasoning_effort": None})  # vLLM ignores it here
        elif isinstance(body.get("prompt"), str):
            [(tokens, _)] = self._text_prompts(body, "prompt")
        else:
            raise RefusalError(400, "Either `messages` or a string `prompt` is required")
        limit = self._settings.max_model_len
        ids = list(tokens)
        return json_reply(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": None}
        )

    async def _render(self, request: web.Request) -> web.Response:
        body, options = await self._read(request)
        settings = self._settings
        key = (xxh3_128_digest(await request.read()), settings.tokenizer, settings.media_tokens)
        if key not in _rendered:
            tokens, _ = self._chat_prompt(body)
            _rendered[key] = len(tokens), msgspec.Raw(msgspec.json.encode(list(tokens)))
            if len(_rendered) > _MAX_RENDERED:
                del _rendered[next(iter(_rendered))]
        length, token_ids = _rendered[key]
        sampling = sampling_for(length, options, self._settings, self._state.adapters)
        return json_reply(
            {
                "request_id": f"chatcmpl-{secrets.token_hex(8)}",
                "token_ids": token_ids,
                "sampling_params": {"max_tokens": sampling.output_tokens},
                "model": options.model or self._settings.model,
                "stream": sampling.streamed,
                "cache_salt": sampling.salt,
            }
        )

    async def _read(self, request: web.Request) -> tuple[Json, Options]:
        return read_body(await request.read(), self._settings, self._state.adapters)

    def _text_prompts(self, body: Json, field: str) -> list[Prompt]:
        with refusing_malformed():
            special_tokens = bool(body.get("add_special_tokens", True))
            prompts = read_prompts(body[field], self._settings, special_tokens=special_tokens)
        return [Prompt(tokens) for tokens in prompts]

    def _chat_prompt(self, chat: Json) -> Prompt:
        with refusing_malformed():
            special_tokens = bool(chat.get("add_special_tokens"))
            encode = partial(tokenize, settings=self._settings, special_tokens=special_tokens)
            return expand(render(chat), encode, self._settings.media_tokens)

    def _find_stored(self, response_id: str) -> tuple[Json, list[Json]]:
        if response_id not in self._stored:
            raise RefusalError(404, f"Response with id '{response_id}' not found.", "response_id")
        return self._stored[response_id]

    def _generations(self, options: Options, prompts: list[Prompt]) -> list[Generation]:
        settings, adapters = self._settings, self._state.adapters
        samplings = [sampling_for(len(p.tokens), options, settings, adapters) for p in prompts]
        return [
            Generation(prompt, sampling, self._vocabulary, settings)
            for prompt, sampling in zip(prompts, samplings, strict=True)
        ]

    async def _answer(
        self,
        request: web.Request,
        api: type[Answer],
        body: Json,
        options: Options,
        prompts: list[Prompt],
    ) -> Answer:
        if prefill := await self._state.sidecar.prefill(request, body):
            options.kv_transfer_params = prefill.transfer_params
            request[EXTRA_HEADERS][PREFILLED_BY_HEADER] = prefill.pod
        omitted = self._state.faults.switches.cached_tokens == "omit"
        samples = options.n or 1 if issubclass(api, Completion) else 1
        answer = api(
            body,
            self._generations(options, [prompt for prompt in prompts for _ in range(samples)]),
            self._settings,
            cut=api is Completion or options.output_limit is not None,
            token_details=self._settings.token_details and not omitted,
            samples=samples,
        )
        if prefill:
            answer.prefiller_cached_tokens = prefill.cached_tokens
        return answer

    @asynccontextmanager
    async def _running(
        self, request: web.Request, generations: list[Generation]
    ) -> AsyncIterator[None]:
        runner = self._state.runner_for(request.headers.get(RANK_HEADER))
        request[EXTRA_HEADERS][SERVING_RANK_HEADER] = str(runner.rank)
        try:
            for generation in generations:
                if generation.job.prefilled_elsewhere:
                    await asyncio.sleep(runner.engine.transfer_s(generation.job))
                runner.submit(generation)
            yield
        except TooLargeError as error:
            raise RefusalError(400, str(error), "input_tokens") from None
        finally:
            for generation in generations:
                runner.abort(generation)  # a client that hangs up cancels its handler

    async def _send(self, request: web.Request, answer: Answer) -> web.StreamResponse:
        self._state.check_admission(len(answer.generations))
        sampling = answer.generations[0].sampling
        if sampling.fails or (sampling.streamed and self._state.faults.switches.streams == "error"):
            failure = RefusalError(500, "Internal server error")
            if not sampling.streamed:
                raise failure
            return await self._stream(request, answer.failed_stream(failure.body))
        async with self._running(request, answer.generations):
            if sampling.streamed:
                return await self._stream(request, answer.stream())
            for generation in answer.generations:
                await generation.wait()
            return json_reply(answer.body() | (self._handover() if sampling.hands_over else {}))

    async def _stream(
        self, request: web.Request, events: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        kind = {"content-type": "text/event-stream; charset=utf-8"}
        response = web.StreamResponse(headers=request[EXTRA_HEADERS] | kind)
        with suppress(ConnectionError):
            await response.prepare(request)
            async for data in with_digest(events) if self._settings.digests else events:
                await response.write(data)
        return response

    def _handover(self) -> Json:
        """What a prefill pod tells the decode pod. Ours takes it on trust, and dials nothing."""
        host, _, port = self._state.endpoint.rpartition(":")
        return {
            "kv_transfer_params": {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": [],
                "remote_engine_id": self._state.endpoint,
                "remote_host": host.strip("[]"),
                "remote_port": int(port),
                "tp_size": 1,
            }
        }
