"""What SGLang says of itself: the event ports and settings on /server_info, and its models."""

import msgspec
from msgspec.structs import replace

from picker.core import ServedModel
from picker.engines.engine import MAX_RANKS, PodSettings, Source, Sources
from picker.engines.vllm import own_port

NAME = "sglang"


class _Publisher(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1


class _Events(msgspec.Struct):
    kv_events: _Publisher | None  # Null if they are off. An older release lacks the key.


class _Settings(msgspec.Struct):
    disable_radix_cache: bool | None = None
    disaggregation_mode: str | None = None


_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def parse_sources(page: bytes, host: str) -> Sources | None:
    """The event sockets by rank: empty if events are off, None if the page does not say."""
    try:
        found = msgspec.json.decode(page, type=_Events).kv_events
    except _UNREADABLE:
        return None
    if found is None:
        return {}

    def port(named_host: str, base: int | None, rank: int) -> int | None:
        return None if base is None else own_port(f"tcp://{named_host}:{base + rank}", host)

    return {
        rank: Source(
            port(found.endpoint_host, found.endpoint_port_base, rank),
            port("*", found.replay_endpoint_port_base, rank),  # This one always listens.
        )
        for rank in range(min(found.dp_size, MAX_RANKS))
    }


def parse_settings(page: bytes) -> PodSettings:
    try:
        found = msgspec.json.decode(page, type=_Settings)
    except _UNREADABLE:
        return PodSettings()
    is_off = found.disable_radix_cache
    return PodSettings(
        prefix_caching=None if is_off is None else not is_off,
        unsupported_split=found.disaggregation_mode in ("prefill", "decode"),
    )


def adapter_name(base_model: str, adapter: str) -> str:
    """The `model` that asks for an adapter. With the adapter's bare name, the base model serves."""
    return f"{base_model}:{adapter}"


def as_requested(model: ServedModel) -> ServedModel:
    name = adapter_name(model.parent, model.name) if model.parent else model.name
    return replace(model, name=name, engine=NAME)
