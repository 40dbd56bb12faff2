"""What the exchange says to our own Envoy and to no gateway."""

import secrets

from picker.extproc._events import Failure, NotesPromised
from picker.extproc._fields import integer
from picker.extproc._names import ATTEMPTS
from picker.extproc._verdicts import Route

_SMALL_RESPONSE_BYTES = 32 << 10


def attempts(route: Route) -> dict[str, str]:
    """With too few runners-up, the pods are tried again in turn."""
    pods = (route.endpoint, *route.runners_up)
    return {name: pods[number % len(pods)] for number, name in enumerate(ATTEMPTS)}


def is_small(response: dict[str, str]) -> bool:
    """Such a body costs less as one more message than as a note, which takes a stream."""
    length = integer(response.get("content-length"))
    return length is not None and length <= _SMALL_RESPONSE_BYTES


def ask_for_notes(
    request: dict[str, str], response: dict[str, str]
) -> tuple[NotesPromised, dict[str, str]]:
    """Gives the event for the driver, and the metadata that wakes Envoy's script."""
    path = request.get(":path", "")
    if not response.get("content-type", "").startswith("text/event-stream"):
        shape = "plain"
    elif path.startswith("/v1/responses"):
        shape = "responses"
    elif path.startswith("/v1/messages"):
        shape = "messages"
    else:
        shape = "stream"
    key = secrets.token_hex(8)
    return NotesPromised(key.encode()), {"key": key, "shape": shape}


def failure(cause: str | None) -> Failure | None:
    """Reads Envoy's response code details."""
    if not cause or not cause.startswith("upstream_reset_before_response_started"):
        return None
    unreachable = "connection_failure" in cause or "connection_timeout" in cause
    return "pod_unreachable" if unreachable else "pod_reset"
