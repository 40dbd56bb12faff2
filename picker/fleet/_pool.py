"""What a source of membership says about each endpoint."""

from msgspec import Struct

from picker.core._observations import Role


class PoolMember(Struct, frozen=True):
    identity: str | None = None  # When it changes, the address belongs to a new pod.
    cordoned: bool = False  # Still watched, but sent no new traffic.
    rank: int = 0  # Its place among the pod's target ports.
    role: Role = "both"
