"""vLLM's HTTP routes."""

import secrets
import time
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from loadgen._vocabulary import load_vocabulary
from loadgen.pod._answers import Answer, ChatCompletion, Completion, Message, Response
from loadgen.pod._chat import Json, chat_from_messages, chat_from_responses, render
from loadgen.pod._events import Publisher
from loadgen.pod._generation import Generation
from loadgen.pod._requests import (
    Options,
    RefusalError,
    read_body,
    read_prompts,
    refusing_malformed,
    sampling_for,
    tokenize,
)
from loadgen.pod._runner import Runner
from loadgen.pod._settings import PodSettings
from picker.sim._engine import TooLargeError

MAX_BODY_BYTES = 64 << 20
MAX_STORED_RESPONSES = 1000
POD_HEADER = "x-simulated-pod"

_EMBEDDING_SIZE = 8


class Routes:
    def __init__(
        self, settings: PodSettings, endpoint: str, runner: Runner, publisher: Publisher | None
    ) -> None:
        self._settings, self._runner, self._publisher = settings, runner, publisher
        self._headers = {POD_HEADER: endpoint}
        self._vocabulary = load_vocabulary(settings.tokenizer)
        self._stored: dict[str, tuple[Json, list[Json]]] = {}  # response and chat, oldest first
        self._created = int(time.time())

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            key = self._settings.api_key
            allowed = not key or request.headers.get("authorization") == f"Bearer {key}"
            if not allowed and request.path.startswith("/v1"):
                return self._json({"error": "Unauthorized"}, 401)
            try:
                return await handler(request)
            except RefusalError as refusal:
                return self._json(refusal.body, refusal.status)
            except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
                return self._json({"detail": error.reason}, error.status)

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                web.post("/v1/completions", self._completions),
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/responses", self._responses),
                web.get("/v1/responses/{id}", self._stored_response),
                web.post("/v1/messages", self._messages),
                web.post("/v1/embeddings", self._embeddings),
                web.post("/tokenize", self._tokenize),
                web.get("/v1/models", self._models),
                web.get("/kv_event_sources", self._event_sources),
                web.get("/health", self._health),
                web.get("/version", self._version),
                web.get("/metrics", self._metrics),
                web.post("/reset_prefix_cache", self._reset),
            ]
        )
        if self._settings.render_route:
            app.router.add_post("/v1/chat/completions/render", self._render)
        return app

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body, options = read_body(await request.read(), self._settings)
        prompts = self._text_prompts(body, "prompt")
        return await self._send(request, self._answer(Completion, body, options, prompts))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, options = read_body(await request.read(), self._settings)
        answer = self._answer(ChatCompletion, body, options, [self._chat_prompt(body)])
        return await self._send(request, answer)

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        body, options = read_body(await request.read(), self._settings)
        with refusing_malformed():
            prompt = self._chat_prompt(chat_from_messages(body))
        return await self._send(request, self._answer(Message, body, options, [prompt]))

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        body, options = read_body(await request.read(), self._settings)
        with refusing_malformed():
            previous = body.get("previous_response_id")
            chat = chat_from_responses(body, self._find_stored(previous)[1] if previous else [])
        answer = self._answer(Response, body, options, [self._chat_prompt(chat)])
        sent = await self._send(request, answer)
        if body.get("store") is not False:
            reply = {"role": "assistant", "content": answer.generations[0].text()}
            self._stored[answer.id] = (answer.body(), [*chat["messages"], reply])
            if len(self._stored) > MAX_STORED_RESPONSES:
                del self._stored[next(iter(self._stored))]
        return sent

    async def _stored_response(self, request: web.Request) -> web.Response:
        return self._json(self._find_stored(request.match_info["id"])[0])

    async def _embeddings(self, request: web.Request) -> web.Response:
        body, options = read_body(await request.read(), self._settings)
        prompts = self._text_prompts(body, "input")
        generations = self._generations(Options(options.model, max_tokens=1), prompts)
        try:
            self._submit(generations)
            for generation in generations:
                await generation.wait()
        finally:
            self._abort(generations)
        data = []
        for index, prompt in enumerate(prompts):
            words = self._vocabulary.draw(str(prompt), _EMBEDDING_SIZE)
            data.append(
                {"index": index, "object": "embedding", "embedding": (words / 4096).tolist()}
            )
        tokens = sum(map(len, prompts))
        return self._json(
            {
                "id": f"embd-{secrets.token_hex(8)}",
                "object": "list",
                "model": options.model or self._settings.model,
                "data": data,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
            }
        )

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, _ = read_body(await request.read(), self._settings)
        if "messages" in body:
            tokens = self._chat_prompt(body | {"reasoning_effort": None})  # vLLM ignores it here
        elif isinstance(body.get("prompt"), str):
            [tokens] = self._text_prompts(body, "prompt")
        else:
            raise RefusalError(400, "Either `messages` or a string `prompt` is required")
        limit = self._settings.max_model_len
        return self._json(
            {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None}
        )

    async def _render(self, request: web.Request) -> web.Response:
        body, options = read_body(await request.read(), self._settings)
        tokens = self._chat_prompt(body)
        sampling = sampling_for(len(tokens), options, self._settings)
        return self._json(
            {
                "request_id": f"chatcmpl-{secrets.token_hex(8)}",
                "token_ids": tokens,
                "sampling_params": {"max_tokens": sampling.output_tokens},
                "model": options.model or self._settings.model,
                "stream": sampling.streamed,
                "cache_salt": sampling.salt,
            }
        )

    async def _models(self, request: web.Request) -> web.Response:
        settings = self._settings
        common = {"object": "model", "created": self._created, "owned_by": "vllm"}
        # A path, or a router would look the made-up name up on the model hub.
        base = {"id": settings.model, "root": "/models/simulated", "parent": None}
        models = [common | base | {"max_model_len": settings.max_model_len}] + [
            common | {"id": name, "root": name, "parent": settings.model, "max_model_len": None}
            for name in settings.adapters
        ]
        return self._json({"object": "list", "data": models})

    async def _event_sources(self, request: web.Request) -> web.Response:
        return self._json({"0": self._publisher.describe()} if self._publisher else {})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return self._json({"version": self._settings.release})

    async def _metrics(self, request: web.Request) -> web.Response:
        page = self._runner.metrics.page(list(self._runner.live))
        headers = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=page.encode(), headers=headers)

    async def _reset(self, request: web.Request) -> web.Response:
        return self._json({"success": self._runner.engine.reset()})

    def _text_prompts(self, body: Json, field: str) -> list[list[int]]:
        with refusing_malformed():
            special_tokens = bool(body.get("add_special_tokens", True))
            return read_prompts(body[field], self._settings, special_tokens=special_tokens)

    def _chat_prompt(self, chat: Json) -> list[int]:
        with refusing_malformed():
            special_tokens = bool(chat.get("add_special_tokens"))
            return tokenize(render(chat), self._settings, special_tokens=special_tokens)

    def _find_stored(self, response_id: str) -> tuple[Json, list[Json]]:
        if response_id not in self._stored:
            raise RefusalError(404, f"Response with id '{response_id}' not found.", "response_id")
        return self._stored[response_id]

    def _generations(self, options: Options, prompts: list[list[int]]) -> list[Generation]:
        settings = self._settings
        return [
            Generation(p, sampling_for(len(p), options, settings), self._vocabulary, settings)
            for p in prompts
        ]

    def _answer(
        self, api: type[Answer], body: Json, options: Options, prompts: list[list[int]]
    ) -> Answer:
        cut = api is Completion or options.output_limit is not None
        return api(body, self._generations(options, prompts), self._settings, cut=cut)

    def _submit(self, generations: list[Generation]) -> None:
        try:
            for generation in generations:
                self._runner.submit(generation)
        except TooLargeError as error:
            raise RefusalError(400, str(error), "input_tokens") from None

    def _abort(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._runner.abort(generation)

    async def _send(self, request: web.Request, answer: Answer) -> web.StreamResponse:
        try:
            self._submit(answer.generations)
            if not answer.generations[0].sampling.streamed:
                for generation in answer.generations:
                    await generation.wait()
                return self._json(answer.body())
            kind = {"content-type": "text/event-stream; charset=utf-8"}
            response = web.StreamResponse(headers=self._headers | kind)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for data in answer.stream():
                    await response.write(data)
            return response
        finally:
            self._abort(answer.generations)  # a client that hangs up cancels this handler

    def _json(self, body: object, status: int = 200) -> web.Response:
        data = msgspec.json.encode(body)
        return web.Response(
            body=data, status=status, content_type="application/json", headers=self._headers
        )
