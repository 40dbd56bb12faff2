"""What an exchange tells its driver. A bare `bytes` is a reply to send to the proxy."""

from typing import TypeAlias

from msgspec import Struct


class RequestRead(Struct, frozen=True):
    """The request is whole. The driver answers with `Exchange.forward` or `Exchange.refuse`."""

    headers: dict[str, str]
    body: bytes
    subset: tuple[str, ...] | None  # The gateway's hint: addresses, with or without a port.

    def __repr__(self) -> str:
        return f"RequestRead({len(self.body)} bytes)"


class RequestTooLarge(Struct, frozen=True):
    """The driver answers with `Exchange.refuse`."""

    headers: dict[str, str]


class ResponseStarted(Struct, frozen=True):
    status: int | None
    headers: dict[str, str]
    served_by: str | None


class ResponseData(Struct, frozen=True):
    data: bytes


class ResponseEnded(Struct, frozen=True):
    pass


Event: TypeAlias = (
    bytes | RequestRead | RequestTooLarge | ResponseStarted | ResponseData | ResponseEnded
)


class ProtocolError(Exception):
    """The proxy sent something that the protocol does not allow here."""
