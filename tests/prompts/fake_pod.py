"""A pod that only gives token ids, and can be told to misbehave."""

import asyncio
import json

from aiohttp import web

from picker.prompts.offline import read_offline
from tests.prompts.cases import CHAT, COMPLETIONS, ids_of


class FakePod:
    def __init__(self, tokenizer, *, renders=False, generates_with=None):
        self.tokenizer = tokenizer
        self.renders = renders
        self.generates_with = generates_with
        self.generations = 0
        self.fault = None  # "hang", "garbage" or an HTTP status.
        self.delay_s = 0
        self.edit = lambda fields: fields  # Stands for server flags that change a prompt.
        self.seen = []
        self.authorization = None

    async def start(self):
        app = web.Application(client_max_size=16 << 20)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.address = f"127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.path not in ("/tokenize", CHAT) and not self.renders:
            raise web.HTTPNotFound
        fields = await request.json()
        self.seen.append((request.path, fields))
        self.authorization = request.headers.get("Authorization")
        await asyncio.sleep(600 if self.fault == "hang" else self.delay_s)
        if self.fault == "garbage":
            return web.json_response({"tokens": [-1]})
        if self.fault:
            return web.Response(status=self.fault)
        tokenizer = self.tokenizer
        if request.path == CHAT:
            self.generations += 1
            key, path, tokenizer = "prompt_token_ids", CHAT, self.generates_with or tokenizer
        elif request.path == "/tokenize":
            key, path = "tokens", CHAT if "messages" in fields else COMPLETIONS
        else:
            key, path = "token_ids", request.path.removesuffix("/render")
        parsed = read_offline(path, json.dumps(self.edit(fields)).encode(), tokenizer)
        if parsed.source != "local":
            raise web.HTTPBadRequest
        return web.json_response({key: ids_of(parsed)})
