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


def local_replies(settings: EnvoySettings) -> Config:
    """Each is in OpenAI's shape, with a type that no pod gives. The first that fits is used."""
    bad_key = _when(f"response.code_details in {_BAD_KEY}")
    replies = [_reply(bad_key, 401, "invalid_api_key", "The API key is missing or wrong.")]
    if settings.shadow:  # It stands for the user's balancer, and answers as Envoy does.
        return {"mappers": replies}
    no_pod = "response.code_details == 'no_healthy_upstream'"
    replies += [
        _reply(
            # A body that declares no length meets Envoy's limit before the picker sees it.
            _when("response.code == 413"),
            413,
            "request_too_large",
            f"The request body is over the limit of {settings.max_body_mb} MiB.",
        ),
        _reply(
            _when(f"response.code_details.matches('{_BAD_HEADERS}')"),
            431,
            "headers_too_large",
            "The headers are too many, or too long.",
        ),
        _reply(
            _flagged("UF"), 503, "pod_unreachable", "No pod that was tried took the connection."
        ),
        _reply(
            _flagged("UC", "UR"), 503, "pod_reset", "The pod closed the connection with no answer."
        ),
        _reply(
            _when("response.code_details == 'overload'"),
            503,
            "buffers_full",
            "The proxy holds too many bytes. Try again.",
        ),
        _reply(
            _when(f"{no_pod} && xds.route_name == '{FAIL_CLOSED_ROUTE}'"),
            503,
            "picker_away",
            "Tenants are isolated, and the picker is away. Try again.",
        ),
        _reply(_when(no_pod), 503, "no_endpoints", "The picker is away, and no pod is known."),
    ]
    return {"mappers": replies}


def error_body(status: int, kind: str, message: str) -> str:
    error = {"message": message, "type": kind, "code": status}
    return json.dumps({"error": error}, separators=(",", ":"))


def _reply(when: Config, status: int, kind: str, message: str) -> Config:
    retry_after = {"header": {"key": "retry-after", "value": "1"}}
    return {
        "filter": when,
        "status_code": status,
        "headers_to_add": [retry_after] if status == 503 else [],
        "body": {"inline_string": error_body(status, kind, message)},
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
