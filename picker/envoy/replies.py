"""The answers that our own Envoy makes itself."""

import json

from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, extension
from picker.extproc import FAIL_CLOSED_ROUTE

# Envoy's own spelling, and the right one in case that is mended.
_BAD_KEY = [
    "missing_api_key",
    "missing_credentials",
    "missing_key_sources",
    "unkonwn_api_key",
    "unknown_api_key",
]
_BAD_HEADERS = "header_mutation_.*exceeds_limit|too_many_headers|headers_too_large"
_NO_POD = "response.code_details == 'no_healthy_upstream'"
# By their `type`, which no pod gives.
_ANSWERS = {
    "invalid_api_key": (401, "The API key is missing or wrong."),
    "request_too_large": (413, "The request body is over the limit of {max_body_mb} MiB."),
    "headers_too_large": (431, "The headers are too many, or too long."),
    "pod_unreachable": (503, "No pod that was tried took the connection."),
    "pod_reset": (503, "The pod closed the connection with no answer."),
    "buffers_full": (503, "The proxy holds too many bytes. Try again."),
    "picker_away": (503, "Tenants are isolated, and the picker is away. Try again."),
    "no_endpoints": (503, "The picker is away, and no pod is known."),
}


def local_replies(settings: EnvoySettings) -> Config:
    """Gives each of Envoy's own answers OpenAI's shape. The first cause that fits is used."""
    causes = {"invalid_api_key": _when(f"response.code_details in {_BAD_KEY}")}
    if not settings.shadow:  # There it stands for the user's balancer, and answers as Envoy does.
        causes |= {
            # A body that declares no length meets Envoy's limit before the picker sees it.
            "request_too_large": _when("response.code == 413"),
            "headers_too_large": _when(f"response.code_details.matches('{_BAD_HEADERS}')"),
            "pod_unreachable": _flagged("UF"),
            "pod_reset": _flagged("UC", "UR"),
            "buffers_full": _when("response.code_details == 'overload'"),
            "picker_away": _when(f"{_NO_POD} && xds.route_name == '{FAIL_CLOSED_ROUTE}'"),
            "no_endpoints": _when(_NO_POD),
        }
    return {"mappers": [_reply(kind, when, settings.max_body_mb) for kind, when in causes.items()]}


def error_body(status: int, kind: str, message: str) -> str:
    error = {"message": message, "type": kind, "code": status}
    return json.dumps({"error": error}, separators=(",", ":"))


def _reply(kind: str, when: Config, max_body_mb: int) -> Config:
    status, message = _ANSWERS[kind]
    retry_after = {"header": {"key": "retry-after", "value": "1"}}
    return {
        "filter": when,
        "status_code": status,
        "headers_to_add": [retry_after] if status == 503 else [],
        "body": {
            "inline_string": error_body(status, kind, message.format(max_body_mb=max_body_mb))
        },
        "body_format_override": {
            "text_format_source": {"inline_string": "%LOCAL_REPLY_BODY%"},
            "content_type": "application/json",
        },
    }


def _flagged(*flags: str) -> Config:
    return {"response_flag_filter": {"flags": list(flags)}}


def _when(expression: str) -> Config:
    name = "envoy.access_loggers.extension_filters.cel"
    kind = "access_loggers.filters.cel.v3.ExpressionFilter"
    return {"extension_filter": extension(name, kind, expression=expression)}
