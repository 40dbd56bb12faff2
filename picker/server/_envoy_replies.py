"""The answers that our own Envoy makes itself."""

import json

from picker.server._envoy_parts import Config, extension
from picker.server._settings import Settings


def local_replies(settings: Settings) -> Config:
    """Each is in OpenAI's shape, with a type that no pod gives."""

    def flagged(*flags: str) -> Config:
        return {"response_flag_filter": {"flags": list(flags)}}

    is_413 = {"op": "EQ", "value": {"default_value": 413, "runtime_key": "picker.too_large"}}
    overloaded = extension(
        "envoy.access_loggers.extension_filters.cel",
        "access_loggers.filters.cel.v3.ExpressionFilter",
        expression="response.code_details == 'overload'",
    )
    too_large = f"The request body is over the limit of {settings.max_body_mb} MiB."
    answers = [
        # A body that declares no length meets Envoy's limit before the picker sees it.
        ({"status_code_filter": {"comparison": is_413}}, 413, "request_too_large", too_large),
        (flagged("UF"), 503, "pod_unreachable", "No pod that was tried took the connection."),
        (flagged("UC", "UR"), 503, "pod_reset", "The pod closed the connection with no answer."),
        (
            {"extension_filter": overloaded},
            503,
            "buffers_full",
            "The proxy holds too many bytes. Try again.",
        ),
        (flagged("UH"), 503, "no_endpoints", "The picker is away, and no pod is known."),
    ]
    as_json = {
        "text_format_source": {"inline_string": "%LOCAL_REPLY_BODY%"},
        "content_type": "application/json",
    }
    mappers = [
        {
            "filter": when,
            "status_code": status,
            "body": {"inline_string": error_body(status, kind, text)},
            "body_format_override": as_json,
        }
        for when, status, kind, text in answers
    ]
    return {"mappers": mappers}


def error_body(status: int, kind: str, message: str) -> str:
    error = {"message": message, "type": kind, "code": status}
    return json.dumps({"error": error}, separators=(",", ":"))
