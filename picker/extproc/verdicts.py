"""What the routing answers to a request."""

from msgspec import Struct


class Route(Struct, frozen=True):
    endpoint: str
    runners_up: tuple[str, ...] = ()  # Only our own Envoy is given these, to retry on.
    headers: dict[str, str] = {}
    body: bytes | None = None  # In place of the client's; never compressed.
    # The model that the client asked for, which the answer must name, and the one that serves.
    renamed: tuple[str, str] | None = None

    def __repr__(self) -> str:
        return f"Route({self.endpoint})"  # The body is private.


class Refusal(Struct, frozen=True):
    status: int
    kind: str
    message: str
    headers: dict[str, str] = {}
