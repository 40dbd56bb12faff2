"""Who sent a request, whether it may pass at all, and what must be changed in its body."""

from collections.abc import Callable

from picker.core import Pod, TrafficRules
from picker.engines import PRIORITY_HEADERS, PodEngines
from picker.extproc import (
    CLIENT,
    FAIL_OPEN_ROUTE,
    OBJECTIVE_HEADERS,
    REWRITE_HEADERS,
    TENANT_HEADERS,
    Refusal,
    RequestRead,
    RequestTooLarge,
    first_of,
    signed_integer,
)
from picker.faults import surviving
from picker.server.config import LiveConfig
from picker.server.requests.destination_only import (
    CANNOT_ISOLATE,
    CANNOT_REWRITE,
    CANNOT_SPLIT,
    guess_method_and_path,
    refuse_change,
)
from picker.server.requests.edits import BodyEditor, Edited, Wanted, with_field
from picker.server.requests.result import RequestResult

CHECK_FAILED = Refusal(500, "picker_fault", "The picker failed to check this request.")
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


class RequestChecker:
    """Identifies a request's tenant, and refuses or edits its body.

    Unlike routing, it refuses a request if it faults.
    """

    def __init__(
        self,
        config: LiveConfig,
        rules: Callable[[], TrafficRules],
        editor: BodyEditor,
        engines: PodEngines | None = None,
    ) -> None:
        self._config = config
        self._rules = rules
        self._editor = editor
        self._engines = engines

    def identify(self, request: RequestRead | RequestTooLarge, result: RequestResult) -> None:
        """Notes its route, tenant and objective. What its API key says wins over its headers."""
        headers, own_header = request.headers, self._config.settings.tenant_header
        if isinstance(request, RequestRead) and request.destination_only:
            result.destination_only = True
            headers = headers | guess_method_and_path(request)
        result.arrived(headers, self._config.policy)
        result.tenant = first_of(headers, (own_header.lower(),) if own_header else TENANT_HEADERS)
        result.objective = first_of(headers, OBJECTIVE_HEADERS)
        if request.own_route and (client := headers.get(CLIENT)):
            result.has_own_key = True
            by_key = dict(part.partition("=")[::2] for part in client.split())
            result.tenant = by_key.get("tenant") or result.tenant
            result.objective = by_key.get("objective") or result.objective

    def takes_runners_up(self, request: RequestRead) -> bool:
        """Whether its proxy can fall back on other pods. Most gateways fail on a list of them."""
        if request.own_route is not None:
            return True
        return self._config.settings.fallback_list and not request.destination_only

    def priority_of(self, objective: str | None) -> int:
        name = objective or ""
        return self._rules().priorities.get(name, self._config.priorities.get(name, 0))

    def check(self, request: RequestRead, result: RequestResult) -> Edited | Refusal | None:
        """None if the request passes as it is."""
        with surviving("checking a request"):
            result.is_salted = self._needs_salt(request)
            if result.is_salted and (obstacle := _obstacle_to_salt(request, result.tenant)):
                return obstacle
            edited = None
            if request.body:
                wanted = self._wanted(request.headers, result.tenant if result.is_salted else None)
                edited = self._editor.edit(request.body, wanted)
            if isinstance(edited, Refusal):
                return edited
            if obstacle := self._obstacle_in_gateway(request, edited):
                return obstacle
            if edited and edited.renamed:
                result.requested_model = edited.renamed[0]
            return edited
        return CHECK_FAILED

    def with_rank(self, body: bytes, path: str, pod: Pod) -> bytes | None:
        """The body with its pod's rank, on a route that ignores the rank header. Else None."""
        if self._engines and (
            field := dict(self._engines.engine_of(pod.name).rank_fields).get(path)
        ):
            with surviving("naming a rank"):
                return with_field(body, field, pod.rank)
        return None

    def too_large(self, request: RequestTooLarge) -> Refusal:
        if request.for_now:
            message = "Too many bytes of other requests are waiting. Try again."
            return Refusal(503, "buffers_full", message, {"retry-after": "1"})
        message = f"The request body is over the limit of {self._config.settings.max_body_mb} MiB."
        return Refusal(413, "request_too_large", message)

    def _obstacle_in_gateway(self, request: RequestRead, edited: Edited | None) -> Refusal | None:
        """A feature that is on, and that this request's gateway would drop in silence."""
        headers = request.headers
        if request.destination_only:
            must_split = request.body and self._config.settings.split == "always"
            return CANNOT_SPLIT if must_split else refuse_change(headers, edited)
        if request.body_is_hidden and not request.own_route and headers.get(":method") == "POST":
            may_rewrite = self._rules().rewrites or first_of(headers, REWRITE_HEADERS)
            return CANNOT_REWRITE if may_rewrite else None
        return None

    def _needs_salt(self, request: RequestRead) -> bool:
        if not (self._config.settings.isolate_tenants and (request.body or request.body_is_hidden)):
            return False
        return not request.headers.get(":path", "").partition("?")[0].endswith(_UNSALTED_PATHS)

    def _wanted(self, headers: dict[str, str], tenant: str | None) -> Wanted:
        rules, settings = self._rules(), self._config.settings
        # The engine lets its priority header beat the body's field, but only on some routes.
        best_priority = signed_integer(first_of(headers, PRIORITY_HEADERS))
        if best_priority is None and (self._config.priorities or rules.priorities):
            best_priority = 0
        engines = self._engines if best_priority is not None else None
        pins_priority = engines is not None and engines.any_puts_high_priority_first()
        forced_model = first_of(headers, REWRITE_HEADERS)
        return Wanted(
            rules.rewrites,
            forced_model,
            tenant,
            best_priority,
            settings.trust_client_headers,
            pins_priority,
        )


def _obstacle_to_salt(request: RequestRead, tenant: str | None) -> Refusal | None:
    if request.destination_only:
        return CANNOT_ISOLATE
    if not tenant:
        return _NO_TENANT
    if request.body_is_hidden:
        return _HIDDEN_BODY
    return _FAILS_OPEN if request.own_route == FAIL_OPEN_ROUTE else None
