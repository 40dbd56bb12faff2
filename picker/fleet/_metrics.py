"""Reads the few series that we use from a pod's Prometheus page, without parsing the rest."""

import re
from collections import defaultdict

from picker.core._observations import PodMetrics

_SERIES = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "request_prefill_time_seconds_sum",
    "request_prefill_time_seconds_count",
    "request_prefill_kv_computed_tokens_sum",
    "num_preemptions_total",
    "cache_config_info",
)
_SAMPLE = re.compile(rb"\nvllm:(%s)(\{.*\})?[ \t]+(\S+)" % "|".join(_SERIES).encode())
_START_TIME = re.compile(rb"\nprocess_start_time_seconds(?:\{.*\})?[ \t]+(\S+)")
_CACHE_LABEL = re.compile(rb'[{,] ?(block_size|num_gpu_blocks|enable_prefix_caching)="(\w{1,12})"')
_MAX_VALUE = 2.0**53


def scan_metrics(page: bytes) -> PodMetrics:
    page = b"\n" + page
    samples: defaultdict[str, list[float | None]] = defaultdict(list)
    caches = []
    for name, labels, value in _SAMPLE.findall(page):
        if name == b"cache_config_info":
            caches.append(dict(_CACHE_LABEL.findall(labels)))
        else:
            samples[name.decode()].append(_number(value))

    def total(name: str) -> float | None:
        """Over all engines; unknown if any of them is."""
        known = [value for value in samples[name] if value is not None]
        return sum(known) if known and len(known) == len(samples[name]) else None

    def count(name: str) -> int | None:
        value = total(name)
        return None if value is None else round(value)

    def share(name: str) -> float | None:
        value = total(name)
        return None if value is None else min(1.0, value / len(samples[name]))

    kv_usage = share("kv_cache_usage_perc")
    block_size, cache_tokens = _cache_shape(caches)
    prefix_caching = caches[0].get(b"enable_prefix_caching", b"") if caches else b""
    start_time = _START_TIME.search(page)
    return PodMetrics(
        running=count("num_requests_running"),
        waiting=count("num_requests_waiting"),
        kv_usage=share("gpu_cache_usage_perc") if kv_usage is None else kv_usage,
        block_size=block_size,
        cache_tokens=cache_tokens,
        prefix_caching={b"true": True, b"false": False}.get(prefix_caching.lower()),
        prompt_tokens_total=count("prompt_tokens_total"),
        output_tokens_total=count("generation_tokens_total"),
        cache_query_tokens_total=count("prefix_cache_queries_total"),
        cache_hit_tokens_total=count("prefix_cache_hits_total"),
        prefill_s_total=total("request_prefill_time_seconds_sum"),
        prefill_requests_total=count("request_prefill_time_seconds_count"),
        prefill_tokens_total=count("request_prefill_kv_computed_tokens_sum"),
        preemptions_total=count("num_preemptions_total"),
        process_start_time=_number(start_time[1]) if start_time else None,
    )


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value <= _MAX_VALUE else None  # NaN fails both comparisons.


def _cache_shape(caches: list[dict[bytes, bytes]]) -> tuple[int | None, int | None]:
    block_size = _positive(caches[0].get(b"block_size", b"")) if caches else None
    blocks = [_positive(cache.get(b"num_gpu_blocks", b"")) for cache in caches]
    if block_size is None or None in blocks:
        return block_size, None
    # Each engine reserves one block.
    return block_size, block_size * sum(count - 1 for count in blocks if count) or None


def _positive(label: bytes) -> int | None:
    return (int(label) or None) if label.isdigit() else None
