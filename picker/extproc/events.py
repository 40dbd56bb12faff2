"""What an exchange tells its driver, and the answers to a request: a `Route`, or one of our own.

Among the events, a bare `bytes` is a reply to send to the proxy.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

Failure: TypeAlias = Literal["pod_unreachable", "pod_reset"]


class RequestRead(Struct, frozen=True):
    """The request is whole. The driver answers with `Exchange.forward` or `Exchange.answer`."""

    headers: dict[str, str]
    body: bytes
    subset: tuple[str, ...] | None  # The gateway's binding hint. A bare IP names all its ports.
    body_is_hidden: bool = False  # The proxy needs a destination before it shows us the body.
    own_route: str | None = None  # The route's name, if the proxy is our own Envoy.
    # The gateway sends no method, path or response, and takes none of our changes but the pod.
    destination_only: bool = False

    def __repr__(self) -> str:
        return f"RequestRead({len(self.body)} bytes)"


class RequestTooLarge(Struct, frozen=True):
    """The body is over the limit, or has no room now. The driver calls `Exchange.answer`."""

    headers: dict[str, str]
    for_now: bool = False  # It is within the limit, but other bodies have taken the room.
    own_route: str | None = None


class ResponseStarted(Struct, frozen=True):
    """The response's headers have come."""

    status: int | None
    headers: dict[str, str]
    served_by: str | None
    # Set when our own Envoy made this answer itself, as `served_by` gave none.
    failure: Failure | None = None


class ResponseData(Struct, frozen=True):
    data: bytes


class ResponseEnded(Struct, frozen=True):
    pass


class Report(Struct, frozen=True):
    """Our own Envoy's account of another stream's response: the few parts of it that we read."""

    key: bytes
    started: ResponseStarted | None
    excerpt: bytes
    last: bool

    def __repr__(self) -> str:
        return f"Report({len(self.excerpt)} bytes)"


Event: TypeAlias = (
    bytes | RequestRead | RequestTooLarge | ResponseStarted | ResponseData | ResponseEnded
)


class Route(Struct, frozen=True):
    """The answer that forwards a request: its pod, and the changes to its headers and body."""

    endpoint: str
    runners_up: tuple[str, ...] = ()  # To fall back on. Only for a proxy that takes a list.
    headers: dict[str, str] = {}
    body: bytes | None = None  # In place of the client's; never compressed.
    # The model that the client asked for, which the answer must name, and the one that serves.
    renamed: tuple[str, str] | None = None
    debug_headers: dict[str, str] | None = None  # For the response, beside the pod that served.

    def __repr__(self) -> str:
        return f"Route({self.endpoint})"  # The body is private.


class Refusal(Struct, frozen=True):
    """An error of the picker's own, in place of a pod's answer."""

    status: int
    kind: str
    message: str
    headers: dict[str, str] = {}


class Document(Struct, frozen=True):
    """A JSON answer of the picker's own, with status 200."""

    body: bytes
    headers: dict[str, str] = {}


OwnAnswer: TypeAlias = Refusal | Document


class ProtocolError(Exception):
    """The proxy sent something that the protocol does not allow here."""
