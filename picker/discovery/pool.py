"""What a source of membership says about each endpoint."""

from msgspec import Struct

from picker.core import Role

# Ours, and the values of llm-d's label.
ROLES: dict[str, Role] = {
    "prefill": "prefill",
    "decode": "decode",
    "both": "both",
    "prefill-decode": "both",
    "encode-prefill": "prefill",
    "encode-prefill-decode": "both",
}


class PoolMember(Struct, frozen=True):
    identity: str | None = None  # When it changes, the address belongs to a new pod.
    cordoned: bool = False  # Still watched, but sent no new traffic.
    rank: int = 0  # Its place among the pod's target ports.
    role: Role = "both"
    gpu: str | None = None  # The type, as Kubernetes labels it.
    gpus: float | None = None  # This endpoint's share of those of its pod.
