"""SGLang's Prometheus page, of which only the few series that we use are parsed.

All come from its schedulers, since only theirs name a data-parallel rank. A rank can have several
schedulers, for tensor or pipeline parallelism, and each reports the same requests. With priorities,
a queue's total stands beside its parts. So of one rank's samples of a series, the largest counts.

The page has no process start time, so only a pod's events show that it has restarted.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from picker.core import PodMetrics
from picker.engines.engine import MAX_RANKS, Adapters, PageTooLargeError

MAX_SAMPLES = 20_000  # Of the series that we read.

METRIC_NAMES = {
    "running": "num_running_reqs",
    "waiting": "num_queue_reqs",
    "kv_usage": "token_usage",
    "block_size": "page_size",
    "cache_tokens": "max_total_num_tokens",
    "prompt_tokens_total": "prefill_effective_tokens_total",
    "prefill_s_total": "per_stage_req_latency_seconds",
}
_SERIES = (
    *(name + "_sum" * name.endswith("seconds") for name in METRIC_NAMES.values()),
    "per_stage_req_latency_seconds_count",
    "realtime_tokens_total",
    "num_retracted_requests_total",
    "lora_pool_slots_total",
)
_SAMPLE = re.compile(rb"\nsglang:(%s)(\{.*\})?[ \t]+(\S+)" % "|".join(_SERIES).encode())
_RANK_LABEL = re.compile(rb'[{,] ?dp_rank="(\d{1,6})"')
_KIND_LABEL = re.compile(rb'[{,] ?(?:mode|stage)="(\w{1,32})"')
_HITS = (b"device_hit", b"host_hit", b"storage_hit")
_MAX_VALUE = 2.0**53

_Values: TypeAlias = dict[tuple[bytes, bytes], float]  # One rank's, by series and by mode or stage.


class MetricsPage:
    """One parsed page."""

    adapters: Adapters | None = None  # It does not name those in use.

    def __init__(self, page: bytes) -> None:
        self._ranks: defaultdict[int | None, _Values] = defaultdict(dict)
        for number, match in enumerate(_SAMPLE.finditer(b"\n" + page)):
            if number == MAX_SAMPLES:
                raise PageTooLargeError(f"over {MAX_SAMPLES} samples of the series that we read")
            name, labels, text = match.groups(b"")
            rank, kind = _RANK_LABEL.search(labels), _KIND_LABEL.search(labels)
            with suppress(ValueError):
                if 0 <= (value := float(text)) <= _MAX_VALUE:  # NaN fails both comparisons.
                    values = self._ranks[int(rank[1]) if rank else None]
                    key = name, kind[1] if kind else b""
                    values[key] = max(value, values.get(key, 0.0))
        self.dp_ranks = frozenset(r for r in self._ranks if r is not None and r < MAX_RANKS)
        if self.dp_ranks:
            self._ranks.pop(None, None)
        ranks = self._ranks.values()
        self.total = _metrics(ranks)
        self.takes_adapters = any((b"lora_pool_slots_total", b"") in each for each in ranks)

    def of(self, dp_rank: int | None) -> PodMetrics:
        """One rank's metrics, or the total for None."""
        return self.total if dp_rank is None else _metrics([self._ranks.get(dp_rank, {})])


def fingerprint(page: bytes) -> int:
    """A hash of all that we read. Its other series move with every scrape."""
    return xxh3_64_intdigest(b"".join(match[0] for match in _SAMPLE.finditer(b"\n" + page)))


def _metrics(ranks: Collection[_Values]) -> PodMetrics:
    def found(name: bytes, *kinds: bytes) -> list[float]:
        keys = [(name, kind) for kind in kinds or (b"",)]
        return [values[key] for values in ranks for key in keys if key in values]

    def count(name: bytes, *kinds: bytes) -> int | None:
        return round(sum(values)) if (values := found(name, *kinds)) else None

    usages, page_sizes = found(b"token_usage"), found(b"page_size")
    prefill_s = found(b"per_stage_req_latency_seconds_sum", b"prefill_forward")
    prompt_tokens = count(b"prefill_effective_tokens_total", b"input", *_HITS)
    return PodMetrics(
        running=count(b"num_running_reqs"),
        waiting=count(b"num_queue_reqs"),
        kv_usage=min(1.0, sum(usages) / len(usages)) if usages else None,
        block_size=round(max(page_sizes, default=0)) or None,
        cache_tokens=count(b"max_total_num_tokens") or None,
        prompt_tokens_total=prompt_tokens,
        output_tokens_total=count(b"realtime_tokens_total", b"decode"),
        cache_query_tokens_total=prompt_tokens,
        cache_hit_tokens_total=count(b"prefill_effective_tokens_total", *_HITS),
        prefill_s_total=sum(prefill_s) if prefill_s else None,
        prefill_requests_total=count(b"per_stage_req_latency_seconds_count", b"prefill_forward"),
        prefill_tokens_total=count(b"prefill_effective_tokens_total", b"input"),
        preemptions_total=count(b"num_retracted_requests_total"),
    )
