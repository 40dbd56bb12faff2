"""vLLM's Prometheus page, of which only the few series that we use are parsed."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from picker.core import PodMetrics
from picker.engines.engine import MAX_RANKS, Adapters, PageTooLargeError

# Of the series that we read. Adapters' old samples pile up, so only the page's size bounds those.
MAX_SAMPLES = 20_000
MAX_LABELS = 256  # On one sample. No part of a page past these bounds is used.
MAX_LABEL_BYTES = 64 << 10  # All of one sample's.

METRIC_NAMES = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "kv_usage": "kv_cache_usage_perc",
    "block_size": "cache_config_info",
    "prompt_tokens_total": "prompt_tokens_total",
    "output_tokens_total": "generation_tokens_total",
    "cache_query_tokens_total": "prefix_cache_queries_total",
    "cache_hit_tokens_total": "prefix_cache_hits_total",
    "prefill_s_total": "request_prefill_time_seconds",
    "prefill_tokens_total": "request_prefill_kv_computed_tokens",
}
_HISTOGRAMS = ("request_prefill_time_seconds", "request_prefill_kv_computed_tokens")
_SERIES = (
    *(f"{name}_sum" if name in _HISTOGRAMS else name for name in METRIC_NAMES.values()),
    "request_prefill_time_seconds_count",
    "gpu_cache_usage_perc",  # Older releases' name for the usage.
    "num_preemptions_total",
    "spec_decode_num_drafts_total",
    "lora_requests_info",
    "engine_sleep_state",
)
_SAMPLE = re.compile(rb"\nvllm:(%s)(\{.*\})?[ \t]+(\S+)" % "|".join(_SERIES).encode())
_START_TIME = re.compile(rb"^process_start_time_seconds(?:\{.*\})?[ \t]+(\S+)", re.MULTILINE)
_ENGINE_LABEL = re.compile(rb'[{,] ?engine="(\d{1,6})"')
_CACHE_LABEL = re.compile(
    rb"[{,] ?(block_size|effective_attention_block_size|num_gpu_blocks|kv_cache_size_tokens"
    rb'|enable_prefix_caching|prefix_match_unit|mamba_cache_mode)="(\w{1,12})"'
)
_LORA_LABEL = re.compile(rb'[{,] ?(max_lora|\w{7}_lora_adapters)="((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(r"\\(.)")
_MAX_VALUE = 2.0**53
_MAX_ADAPTERS = 4096
_MAX_REMEMBERED_LABELS = 2048

_Samples: TypeAlias = defaultdict[bytes, list[tuple[bytes, bytes]]]  # Labels and values, by name.


class MetricsPage:
    """One parsed page. vLLM names a sample's data-parallel rank in its `engine` label."""

    def __init__(self, page: bytes) -> None:
        page = b"\n" + page
        self._all: _Samples = defaultdict(list)
        self._by_rank: defaultdict[int, _Samples] = defaultdict(lambda: defaultdict(list))
        adapters, samples = [], 0
        for match in _SAMPLE.finditer(page):
            name, labels, value = match.groups(b"")
            if len(labels) > MAX_LABELS:
                _check_labels(labels)
            if name == b"lora_requests_info":
                adapters.append((labels, value))
                continue
            if (samples := samples + 1) > MAX_SAMPLES:
                raise PageTooLargeError(f"over {MAX_SAMPLES} samples of the series that we read")
            self._all[name].append((labels, value))
            if (dp_rank := _dp_rank(labels)) is not None:
                self._by_rank[dp_rank][name].append((labels, value))
        self._start_time = _number(_start_time(page))
        self.dp_ranks = frozenset(self._by_rank)
        self._ranks = len(self._all[b"cache_config_info"])
        self.total = _metrics(self._all, self._start_time, self._ranks)
        self.adapters = _newest_adapters(adapters)
        # Until a request has run, the series has a description and no sample.
        self.takes_adapters = self.adapters is not None or b"vllm:lora_requests_info" in page

    def of(self, dp_rank: int | None) -> PodMetrics:
        """One rank's metrics, or the total for None."""
        if dp_rank is None or self.dp_ranks == {dp_rank}:
            return self.total
        samples = self._by_rank.get(dp_rank, defaultdict(list))
        return _metrics(samples, self._start_time, self._ranks)


def fingerprint(page: bytes) -> int:
    """A hash of all that we read. An idle pod's stays the same, while its other series move."""
    first, last = page.find(b"vllm:"), page.rfind(b"vllm:")
    end = page.find(b"\n", last) + 1 or len(page)
    seed = xxh3_64_intdigest(_start_time(page))
    return xxh3_64_intdigest(memoryview(page)[first:end] if first >= 0 else b"", seed)


def _check_labels(labels: bytes) -> None:
    if len(labels) > MAX_LABEL_BYTES or labels.count(b'="') > MAX_LABELS:
        limits = f"{MAX_LABELS} labels or {MAX_LABEL_BYTES >> 10} KiB of them"
        raise PageTooLargeError(f"a sample with over {limits}")


def _start_time(page: bytes) -> bytes:
    at = page.find(b"process_start_time_seconds")
    match = _START_TIME.search(page, at) if at >= 0 else None
    return match[1] if match else b""


def _dp_rank(labels: bytes) -> int | None:
    # The same few label sets fill every page.
    short = len(labels) <= _MAX_REMEMBERED_LABELS
    return _read_dp_rank(labels) if short else _read_dp_rank.__wrapped__(labels)


@lru_cache(maxsize=1024)
def _read_dp_rank(labels: bytes) -> int | None:
    match = _ENGINE_LABEL.search(labels)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else None


def _metrics(samples: _Samples, start_time: float | None, ranks: int) -> PodMetrics:
    def total(name: bytes) -> float | None:
        """Unknown if any of its samples is."""
        result = None
        for _, text in samples[name]:
            if (value := _number(text)) is None:
                return None
            result = value + (result or 0.0)
        return result

    def count(name: bytes) -> int | None:
        value = total(name)
        return None if value is None else round(value)

    def share(name: bytes) -> float | None:
        value = total(name)
        return None if value is None else min(1.0, value / len(samples[name]))

    caches = [dict(_CACHE_LABEL.findall(labels)) for labels, _ in samples[b"cache_config_info"]]
    awake = [
        _number(value) for labels, value in samples[b"engine_sleep_state"] if b'"awake"' in labels
    ]
    kv_usage = share(b"kv_cache_usage_perc")
    cache = caches[0] if caches else {}
    # `block_size` is the smallest of a hybrid model's groups.
    block_size = _label(cache, b"effective_attention_block_size") or _label(cache, b"block_size")
    capacities = [_capacity_tokens(each, ranks) for each in caches]
    prefix_caching = cache.get(b"enable_prefix_caching", b"")
    return PodMetrics(
        running=count(b"num_requests_running"),
        waiting=count(b"num_requests_waiting"),
        kv_usage=share(b"gpu_cache_usage_perc") if kv_usage is None else kv_usage,
        block_size=block_size,
        cache_tokens=sum(capacities) if capacities and all(capacities) else None,
        prefix_caching={b"true": True, b"false": False}.get(prefix_caching.lower()),
        match_unit=_match_unit(cache, block_size),
        speculates=True if samples[b"spec_decode_num_drafts_total"] else None,
        prompt_tokens_total=count(b"prompt_tokens_total"),
        output_tokens_total=count(b"generation_tokens_total"),
        cache_query_tokens_total=count(b"prefix_cache_queries_total"),
        cache_hit_tokens_total=count(b"prefix_cache_hits_total"),
        prefill_s_total=total(b"request_prefill_time_seconds_sum"),
        prefill_requests_total=count(b"request_prefill_time_seconds_count"),
        prefill_tokens_total=count(b"request_prefill_kv_computed_tokens_sum"),
        preemptions_total=count(b"num_preemptions_total"),
        process_start_time=start_time,
        asleep=0 in awake if awake else None,
    )


def _newest_adapters(samples: list[tuple[bytes, bytes]]) -> Adapters | None:
    """Each value is a time, and the series of earlier times stay on the page."""
    if not samples:
        return None
    labels = dict(_LORA_LABEL.findall(max(samples, key=lambda each: _number(each[1]) or 0.0)[0]))
    listed = b",".join(
        labels.get(b"%s_lora_adapters" % key, b"") for key in (b"running", b"waiting")
    )
    text = _ESCAPE.sub(lambda match: match[1].replace("n", "\n"), listed.decode(errors="replace"))
    names = frozenset(filter(None, text.split(",", _MAX_ADAPTERS)[:_MAX_ADAPTERS]))
    return Adapters(names, _positive(labels.get(b"max_lora", b"")[:12]))


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value <= _MAX_VALUE else None  # NaN fails both comparisons.


def _capacity_tokens(cache: dict[bytes, bytes], ranks: int) -> int:
    """One rank's cache, or 0 if unknown."""
    size, stated = _label(cache, b"block_size") or 0, _label(cache, b"kv_cache_size_tokens")
    # Every rank's line has the blocks of all the ranks on the page. Each reserves one.
    blocks = (_label(cache, b"num_gpu_blocks") or 0) // ranks
    usable = size * max(0, blocks - 1)
    # A hybrid model's groups share those blocks, so only the engine can say what they come to.
    # That is room for the longest requests: the prompts it keeps can be several times more or less.
    return usable if stated in (None, size * blocks) else stated or 0


def _match_unit(cache: dict[bytes, bytes], block_size: int | None) -> int | None:
    """Only a model with Mamba layers takes hits that end within a block."""
    unit = _label(cache, b"prefix_match_unit")
    has_states = cache.get(b"mamba_cache_mode") == b"align"
    return unit if has_states and unit and block_size and unit < block_size else None


def _label(cache: dict[bytes, bytes], name: bytes) -> int | None:
    return _positive(cache.get(name, b""))


def _positive(label: bytes) -> int | None:
    return (int(label) or None) if label.isdigit() else None
