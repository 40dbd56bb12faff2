"""What the routing answers to a request."""

from collections.abc import Callable

from msgspec import Struct


class Route(Struct, frozen=True):
    endpoint: str
    runners_up: tuple[str, ...] = ()  # Only our own Envoy is given these, to retry on.
    headers: dict[str, str] = {}
    body: bytes | None = None  # In place of the client's; never compressed.
    # Takes each chunk of the response and whether it is the last, and gives what to send instead.
    edit_response: Callable[[bytes, bool], bytes] | None = None

    def __repr__(self) -> str:
        return f"Route({self.endpoint})"  # The body is private.


class Refusal(Struct, frozen=True):
    status: int
    kind: str
    message: str
    headers: dict[str, str] = {}
