"""Our Envoy's route table: which paths it forwards, to whom, and who may use them.

All that can change while Envoy runs is here (keys, isolation, priorities), because Envoy takes up
a new route table without closing a connection.
"""

from picker.engines import OWN_PATHS
from picker.envoy.api_keys import Client, read_api_keys
from picker.envoy.replies import error_body
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, extension, typed
from picker.errors import InputError
from picker.extproc import (
    ATTEMPTS,
    CLIENT,
    DEBUG_ENDPOINT,
    DEBUG_HEADERS,
    FAIL_CLOSED_ROUTE,
    FAIL_OPEN_ROUTE,
    OWN_NAMESPACE,
)
from picker.files import read_api_key

# The filters that a route can turn on or off, or tell something.
API_KEY_FILTER = "envoy.filters.http.api_key_auth"
PICKER_FILTER = "envoy.filters.http.ext_proc"
POD_KEY_FILTER = "picker.pod_key"
REPORTS_FILTER = "picker.reports"

# Inference only: not a pod's metrics, cache reset, adapter loading, profiling or sleep routes.
_UNDER_V1 = (
    "/v1/(completions|chat/completions|embeddings|messages|messages/count_tokens)/?"
    "|/v1/(responses|models|audio)(/.*)?|/v1/(rerank|score|embed|classify|pooling)"
)
_REALTIME = "/v1/realtime/?"
_ENGINES_OWN = "|".join(OWN_PATHS)
_HEALTH = "/(health|ping)"
# How many pods Envoy tries while the picker is away.
_FALLBACK_TRIES = 16

_FILTER_CONFIG = "type.googleapis.com/envoy.config.route.v3.FilterConfig"
_TURNED_OFF = {"@type": _FILTER_CONFIG, "disabled": True}
_NO_PICKER = typed("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
_WEBSOCKET = {"upgrade_configs": [{"upgrade_type": "websocket", "enabled": True}]}
_ON_ANOTHER_POD = {
    "retry_host_predicate": [
        extension(
            "envoy.retry_host_predicates.previous_hosts",
            "retry.host.previous_hosts.v3.PreviousHostsPredicate",
        )
    ],
    "host_selection_retry_max_attempts": 50,
}


def route_table(settings: EnvoySettings) -> Config:
    keys = read_api_keys(settings.api_keys_file) if settings.api_keys_file else None
    host: Config = {
        "name": "pool",
        "domains": ["*"],
        "routes": [*_picked_routes(settings), *_routes(settings, keys is not None), _not_found()],
        "request_headers_to_remove": [CLIENT],
    }
    if keys is not None:
        host["typed_per_filter_config"] = {API_KEY_FILTER: _turned_on(_credentials(keys))}
        host["request_headers_to_remove"] += ["authorization", "x-api-key"]
        if path := settings.pod_api_key_file:
            # Envoy would read a lone % as the start of a variable.
            bearer = f"Bearer {read_api_key(path)}".replace("%", "%%")
            host["request_headers_to_add"] = [_header("authorization", bearer)]
    return {"name": "routes", "virtual_hosts": [host]}


def check_api_keys(settings: EnvoySettings) -> None:
    """At start-up only: later on, an empty file revokes every key."""
    if (path := settings.api_keys_file) is None:
        return
    if not (clients := read_api_keys(path).values()):
        raise InputError(f"--api-keys-file: {path} holds no key")
    by_header = settings.tenant_header or settings.trust_client_headers
    if settings.isolate_tenants and not (by_header or any(each.tenant for each in clients)):
        raise InputError(f"--isolate-tenants needs tenant=NAME after the keys in {path}")


def _picked_routes(settings: EnvoySettings) -> list[Config]:
    """A request matches one of these once the picker has named its pods: one try for each."""
    if settings.shadow:
        return []
    upstream = _header("x-picker-upstream", "%UPSTREAM_HOST% %RESPONSE_CODE_DETAILS%")
    # After a retry, the reason and the predicted hit are still those of the first pod.
    debug = [_header(name, f"%DYNAMIC_METADATA({OWN_NAMESPACE}:{name})%") for name in DEBUG_HEADERS]
    debug.append(_header(DEBUG_ENDPOINT, "%UPSTREAM_HOST%"))
    routes = []
    for tries in range(len(ATTEMPTS), 1, -1):
        # Only the picker can write this metadata, and it sees only inference routes.
        has_pick = {
            "filter": OWN_NAMESPACE,
            "path": [{"key": ATTEMPTS[tries - 1]}],
            "value": {"present_match": True},
        }
        action = {"cluster": "picked", "timeout": "0s", "retry_policy": _retries(tries)}
        routes.append(
            {
                "match": {"prefix": "/", "dynamic_metadata": [has_pick]},
                "route": action,
                "request_body_buffer_limit": settings.max_body_mb << 20,
                # The first is for reports.lua, which removes it.
                "response_headers_to_add": [upstream, *(debug if settings.debug_headers else ())],
            }
        )
    return routes


def _routes(settings: EnvoySettings, has_keys: bool) -> list[Config]:
    """The routes that a request starts on, and stays on if the picker gives no answer."""
    # Where clients need keys, one that has none takes up nothing of the picker's, and little room.
    keyless = {API_KEY_FILTER: _TURNED_OFF, PICKER_FILTER: _NO_PICKER} if has_keys else {}
    small = {"request_body_buffer_limit": 4096} if has_keys else {}
    # With keys of our own every route is guarded. Otherwise the pods' key has to do it.
    pod_keyed = {} if has_keys else {POD_KEY_FILTER: _turned_on()}
    every_path = "|".join((_UNDER_V1, _REALTIME, _ENGINES_OWN))
    return [
        _route(settings, _HEALTH, keyless, reaches_cache=False) | small,
        # A browser sends no key with its preflight request.
        _route(settings, every_path, keyless, reaches_cache=False, method="OPTIONS") | small,
        _route(settings, "/v1/models(/.*)?", reaches_cache=False, method="GET"),
        _route(settings, _UNDER_V1),
        _route(settings, _REALTIME, method="GET", websocket=True),
        _route(settings, _ENGINES_OWN, pod_keyed),
    ]


def _route(
    settings: EnvoySettings,
    paths: str,
    filters: Config | None = None,
    *,
    reaches_cache: bool = True,
    method: str | None = None,
    websocket: bool = False,
) -> Config:
    route: Config = {
        "name": FAIL_CLOSED_ROUTE if settings.isolate_tenants else FAIL_OPEN_ROUTE,
        "match": {"safe_regex": {"regex": paths}},
        "typed_per_filter_config": filters or {},
        "metadata": {
            "filter_metadata": {REPORTS_FILTER: {"has_priorities": settings.has_priorities}}
        },
    }
    if method:
        route["match"]["headers"] = [{"name": ":method", "string_match": {"exact": method}}]
    if not settings.shadow:
        route["request_body_buffer_limit"] = settings.max_body_mb << 20
    if settings.isolate_tenants and reaches_cache:
        return route | {"route": {"cluster": "nowhere"} | (_WEBSOCKET if websocket else {})}
    action: Config = {"cluster": "pods", "timeout": "0s"}
    if balancer := settings.watched_balancer:
        action["host_rewrite_literal"] = balancer  # It may route by the name that it is called.
    if not settings.shadow:
        # A pod that lacks the model or the stored response answers 404 at once.
        retries = _retries(_FALLBACK_TRIES, 404) if reaches_cache else _retries(len(ATTEMPTS))
        action["retry_policy"] = retries | _ON_ANOTHER_POD
    return route | {"route": action | _WEBSOCKET if websocket else action}


def _not_found() -> Config:
    body = error_body(404, "not_found", "Not an inference route.")
    return {
        "match": {"prefix": "/"},
        "typed_per_filter_config": {PICKER_FILTER: _NO_PICKER},
        "direct_response": {"status": 404, "body": {"inline_string": body}},
    }


def _retries(tries: int, *statuses: int) -> Config:
    """Only what no pod can have begun to work on. With 503, vLLM says that it is full."""
    return {
        "retry_on": "connect-failure,reset-before-request,retriable-status-codes",
        "retriable_status_codes": [503, *statuses],
        "num_retries": tries - 1,
        "retry_back_off": {"base_interval": "0.005s"},
    }


def _credentials(keys: dict[str, Client]) -> Config:
    return typed(
        "filters.http.api_key_auth.v3.ApiKeyAuthPerRoute",
        key_sources=[{"header": "authorization"}, {"header": "x-api-key"}],
        forwarding={"header": CLIENT, "hide_credentials": True},
        credentials=[
            {"key": sent, "client": f"tenant={each.tenant or ''} objective={each.objective or ''}"}
            for key, each in keys.items()
            for sent in (key, f"bearer {key}")  # Envoy strips only `Bearer`.
        ],
    )


def _header(name: str, value: str) -> Config:
    return {"header": {"key": name, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}


def _turned_on(config: Config | None = None) -> Config:
    return {"@type": _FILTER_CONFIG, "config": config or {}}
