"""KV events, encoded as the chosen vLLM release does it."""

import time
from hashlib import sha256
from typing import Any

import msgspec

from loadgen.pod.engine.generation import Generation
from loadgen.pod.engine.tiers import Evicted, Offloaded, TierEvent, WindowStored
from loadgen.pod.settings import PodSettings
from picker.analysis.sim import Cleared, Job, Removed, Stored

Event = Stored[Generation] | Removed | Cleared | TierEvent

_Fields = dict[str, Any]
_STORED_ARRAY = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)


def encode_batch(events: list[Event], settings: PodSettings, rank: int) -> bytes:
    encoded: list[Any] = [fields for event in events for fields in _fields(event, settings)]
    if settings.release == "0.23.0":
        encoded = [_as_array(fields) for fields in encoded]
    return msgspec.msgpack.encode([time.time(), encoded, rank])


def _fields(event: Event, settings: PodSettings) -> list[_Fields]:
    if isinstance(event, Cleared):
        return [{"type": "AllBlocksCleared"}]
    hashes = _hashes(event.keys, settings)
    if isinstance(event, Stored):
        end = event.first_block + len(hashes)
        return [_stored(event.job, event.first_block, end, hashes, settings)]
    if isinstance(event, WindowStored):
        fields = _stored(event.job, event.first_block, event.end_block, hashes, settings)
        extra_keys = dict(zip(event.job.keys[event.first_block :], fields["extra_keys"]))  # noqa: B905
        fields["block_size"] = settings.window_block_size or settings.block_size
        fields["extra_keys"] = [extra_keys[key] for key in event.keys]
        fields["group_idx"] = 1
        fields["kv_cache_spec_kind"] = "sliding_window"
        fields["kv_cache_spec_sliding_window"] = settings.sliding_window
        return [fields]
    if isinstance(event, Offloaded):
        return [_offloaded(one) for one in hashes]
    medium, group = (event.medium, event.group) if isinstance(event, Evicted) else ("GPU", 0)
    return [
        {"type": "BlockRemoved", "block_hashes": gone, "medium": medium, "group_idx": group}
        for gone in ([hashes] if medium == "CPU" else [[one] for one in hashes])
    ]


def _stored(
    job: Job[Generation], first: int, end: int, hashes: list[Any], settings: PodSettings
) -> _Fields:
    size, sampling = settings.block_size, job.tag.sampling
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": _hashes([job.keys[first - 1]], settings)[0] if first else None,
        "token_ids": job.tag.token_ids[first * size : end * size].tolist(),
        "block_size": size,
        "lora_id": sampling.adapter_id,
        "medium": "GPU",
        "lora_name": sampling.adapter,
        "extra_keys": job.tag.extra_keys(first, end),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _offloaded(block_hash: int | bytes) -> _Fields:
    """vLLM's offloading connector knows a block by its hash alone."""
    return {
        "type": "BlockStored",
        "block_hashes": [block_hash],
        "parent_block_hash": None,
        "token_ids": [],
        "block_size": 0,
        "lora_id": None,
        "medium": "CPU",
        "lora_name": None,
        "group_idx": 0,
    }


def _hashes(keys: list[int], settings: PodSettings) -> list[Any]:
    return [sha256(key.to_bytes(8)).digest() for key in keys] if settings.byte_hashes else keys


def _as_array(fields: _Fields) -> list[Any]:
    # The array form cannot leave a field out, as the map form does.
    stored = fields["type"] == "BlockStored"
    return [fields.get(name) for name in _STORED_ARRAY] if stored else [*fields.values()]
