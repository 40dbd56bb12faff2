"""Everything that can differ between simulated pods."""

from dataclasses import dataclass
from typing import Literal

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile

DEFAULT_MODEL = "simulated"

# One release for each wire format: array events; map events; map events and a topic in replays.
Release = Literal["0.23.0", "0.25.1", "0.32.0"]


@dataclass(frozen=True, slots=True, kw_only=True)
class PodSettings:
    host: str = "127.0.0.1"
    port: int = 0  # any free port
    model: str = DEFAULT_MODEL
    adapters: tuple[str, ...] = ()
    tokenizer: str | None = None  # the built-in one
    api_key: str | None = None
    max_num_queued_reqs: int | None = None  # waiting and running, over all ranks
    ranks: int = 1  # data-parallel engines behind the one port
    first_rank: int = 0
    max_loras: int | None = None  # adapters on the GPU at once; by default, all of `adapters`
    adapter_load_s: float = 0.25
    media_tokens: int = 0  # for each image or sound; none: a text model
    prefillers: tuple[str, ...] = ()  # allowed besides those on loopback

    profile: Profile = PROFILES[DEFAULT_PROFILE]
    cache_tokens: int | None = None  # the profile's
    block_size: int = 16
    offload_tokens: int = 0  # the size of a cache in CPU memory
    sliding_window: int = 0  # in tokens; makes it a hybrid model, with a second cache group
    window_block_size: int | None = None  # a multiple of `block_size`, which is the default
    max_model_len: int = 131_072
    time_scale: float = 1.0  # how many times faster than the profile
    chunk_tokens: int = 1  # per streamed chunk, after the first

    events: bool = True
    events_port: int = 0
    events_to: str | None = None  # a ZeroMQ address to dial instead of listening
    replay_batches: int = 10_000  # none: no replay socket
    release: Release = "0.32.0"
    hash_seed: int = 0
    byte_hashes: bool = False

    kv_usage_metrics: tuple[str, ...] = ("kv_cache_usage_perc",)
    token_details: bool = True  # vLLM's --enable-prompt-tokens-details
    force_usage: bool = False  # vLLM's --enable-force-include-usage
    render_route: bool = True  # vLLM's --enable-scale-out
    digests: bool = False

    @property
    def rank_numbers(self) -> range:
        return range(self.first_rank, self.first_rank + self.ranks)
