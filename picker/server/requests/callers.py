"""Who sent a request, and so what may be done to its body and whether it may pass at all."""

from msgspec import Struct

from picker.core import TrafficRules
from picker.extproc import (
    CLIENT,
    ENGINE_PRIORITY,
    FAIL_OPEN_ROUTE,
    OBJECTIVE_HEADERS,
    REWRITE_HEADERS,
    TENANT_HEADERS,
    Refusal,
    RequestRead,
    first_of,
    signed_integer,
)
from picker.server.config import LiveConfig
from picker.server.requests.edits import Wanted
from picker.server.settings import Settings

# Any other route may reach a cache: the engine has aliases, and unescapes the path.
_UNSALTED_PATHS = ("/tokenize", "/detokenize", "/count_tokens")

_NO_TENANT = Refusal(403, "no_tenant", "Tenants are isolated, and this request names none.")
_HIDDEN_BODY = Refusal(
    400, "cannot_isolate", "Tenants are isolated, and the picker is not shown this request's body."
)
_FAILS_OPEN = Refusal(
    503,
    "cannot_isolate",
    "Tenants are isolated, but Envoy's config was made without --isolate-tenants.",
    {"retry-after": "1"},
)


class Caller(Struct, frozen=True):
    tenant: str | None
    objective: str | None


def caller_of(headers: dict[str, str], own_route: str | None, settings: Settings) -> Caller:
    """What the request's API key says wins over its headers."""
    own_header = settings.tenant_header
    tenant = first_of(headers, (own_header.lower(),) if own_header else TENANT_HEADERS)
    objective = first_of(headers, OBJECTIVE_HEADERS)
    if own_route and (client := headers.get(CLIENT)):
        by_key = dict(part.partition("=")[::2] for part in client.split())
        return Caller(by_key.get("tenant") or tenant, by_key.get("objective") or objective)
    return Caller(tenant, objective)


def needs_salt(request: RequestRead, settings: Settings) -> bool:
    if not settings.isolate_tenants or not (request.body or request.body_is_hidden):
        return False
    return not request.headers.get(":path", "").partition("?")[0].endswith(_UNSALTED_PATHS)


def wanted_edits(
    request: RequestRead, tenant: str | None, config: LiveConfig, rules: TrafficRules
) -> Wanted | Refusal:
    """Where tenants are isolated, a request is salted or refused."""
    is_salted = needs_salt(request, config.settings)
    if is_salted and not tenant:
        return _NO_TENANT
    if is_salted and request.body_is_hidden:
        return _HIDDEN_BODY
    if is_salted and request.own_route == FAIL_OPEN_ROUTE:
        return _FAILS_OPEN
    # The engine lets its priority header beat the body's field, but only on some routes.
    best_priority = signed_integer(request.headers.get(ENGINE_PRIORITY))
    if best_priority is None and (config.priorities or rules.priorities):
        best_priority = 0
    return Wanted(
        rules.rewrites,
        first_of(request.headers, REWRITE_HEADERS),
        tenant if is_salted else None,
        best_priority,
        config.settings.trust_client_headers,
    )
