"""vLLM's HTTP application: what guards every route, and the routes about the pod itself."""

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.json import decode

from loadgen.pod.api.answers import EXTRA_HEADERS, json_reply
from loadgen.pod.api.digests import REQUEST_DIGEST_HEADER, RESPONSE_DIGEST_HEADER, digest
from loadgen.pod.api.inference import Inference
from loadgen.pod.api.requests import AdapterChange, RefusalError, refusing_malformed
from loadgen.pod.api.state import PodState
from loadgen.pod.engine import MAX_ADAPTERS, MetricsPage

MAX_BODY_BYTES = 64 << 20
POD_HEADER = "x-simulated-pod"

_GUARDED_PREFIXES = ("/v1", "/v2", "/inference", "/cohere")
_GARBLED = b'<html>\xff\x00\nvllm:num_requests_running{engine="0 many\n'


class Routes:
    def __init__(self, state: PodState) -> None:
        self._state, self._settings = state, state.settings
        self._page = MetricsPage(state.started_s, state.adapters.slots)
        self.busy: set[object] = set()  # the connections with a request under way

    def application(self) -> web.Application:
        @web.middleware
        async def around(request: web.Request, handler: Handler) -> web.StreamResponse:
            headers = request[EXTRA_HEADERS] = {POD_HEADER: self._state.endpoint}
            self.busy.add(request.protocol)
            try:
                if self._settings.digests:
                    headers[REQUEST_DIGEST_HEADER] = digest(await request.read())
                response = await self._guarded(request, handler)
            finally:
                self.busy.discard(request.protocol)
            if isinstance(response, web.Response) and not response.prepared:
                response.headers.update(headers)
                if self._settings.digests and isinstance(response.body, bytes):
                    response.headers[RESPONSE_DIGEST_HEADER] = digest(response.body)
            return response

        app = web.Application(middlewares=[around], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                *Inference(self._state).routes(),
                web.get("/v1/models", self._models),
                web.get("/kv_event_sources", self._event_sources),
                web.get("/health", self._health),
                web.get("/version", self._version),
                web.get("/metrics", self._metrics),
                web.post("/reset_prefix_cache", self._reset),
            ]
        )
        if self._state.adapters.slots:
            app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
            app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        return app

    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        fault = await self._state.faults.meet(request.path)
        if fault == "refuse" or not self._is_authorized(request):
            return json_reply({"error": "Unauthorized"}, 401)
        if fault == "garble":
            return web.Response(body=_GARBLED, content_type="text/plain")
        try:
            if fault == "fail":
                raise RefusalError(500, "EngineCore encountered an issue.")
            return await handler(request)
        except RefusalError as refusal:
            return json_reply(refusal.body, refusal.status)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            return json_reply({"detail": error.reason}, error.status)

    def _is_authorized(self, request: web.Request) -> bool:
        """vLLM's rule, which leaves /tokenize and every other route outside these prefixes open."""
        key = self._settings.api_key
        if not key or request.method == "OPTIONS" or not request.path.startswith(_GUARDED_PREFIXES):
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and token == key

    async def _models(self, request: web.Request) -> web.Response:
        settings = self._settings
        common = {"object": "model", "created": int(self._state.started_s), "owned_by": "vllm"}
        # A path, or a router would look the made-up name up on the model hub.
        base = {"id": settings.model, "root": "/models/simulated", "parent": None}
        models = [common | base | {"max_model_len": settings.max_model_len}] + [
            common | {"id": name, "root": name, "parent": settings.model, "max_model_len": None}
            for name in self._state.adapters.ids
        ]
        return json_reply({"object": "list", "data": models})

    async def _load_adapter(self, request: web.Request) -> web.Response:
        name, adapters = await _adapter_name(request), self._state.adapters
        if name in adapters.ids:
            raise RefusalError(400, f"The lora adapter '{name}' has already been loaded.")
        if len(adapters.ids) >= MAX_ADAPTERS:
            raise RefusalError(400, f"A simulated pod holds at most {MAX_ADAPTERS} adapters.")
        adapters.load(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = await _adapter_name(request)
        if name not in self._state.adapters.ids:
            raise RefusalError(404, f"The lora adapter '{name}' cannot be found.")
        self._state.adapters.unload(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _event_sources(self, request: web.Request) -> web.Response:
        return json_reply({str(p.rank): p.describe() for p in self._state.publishers})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return json_reply({"version": self._settings.release})

    async def _metrics(self, request: web.Request) -> web.Response:
        page = self._page.text([(runner.metrics, runner.live) for runner in self._state.runners])
        headers = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=page.encode(), headers=headers)

    async def _reset(self, request: web.Request) -> web.Response:
        emptied = [runner.engine.reset() for runner in self._state.runners]
        return json_reply({"success": all(emptied)})


async def _adapter_name(request: web.Request) -> str:
    with refusing_malformed():
        return decode(await request.read(), type=AdapterChange).lora_name
