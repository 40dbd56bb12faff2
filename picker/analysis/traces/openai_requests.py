"""A JSON Lines file of OpenAI requests, bare or in batch form. Prompts are hashed, never kept."""

from bisect import bisect_left
from pathlib import Path
from random import Random
from typing import TypeAlias

import msgspec

from picker.analysis.traces.reading import (
    OutputTokens,
    ReadOptions,
    Time,
    Trace,
    json_records,
    naming_line,
)
from picker.analysis.traces.traffic import (
    DEFAULT_FLEET,
    DEFAULT_OUTPUT_TOKENS,
    ENGINE_BLOCK_SIZE,
    Request,
    Segment,
    Workload,
    coarse_block_size,
    leading,
)
from picker.core import TOKEN_BYTES, chain_keys, root_key
from picker.errors import InputError
from picker.prompts import ParsedRequest, load_tokenizer, read_offline

_DEFAULT_RATE_RPS = 5.0

_Limit: TypeAlias = OutputTokens | None
_ABSENT = msgspec.Raw(b"")
_GENERATING_ROUTES = ("completions", "responses", "messages")


class _Line(msgspec.Struct):
    timestamp: Time | None = None  # milliseconds, as in a Mooncake trace
    url: str | None = None
    body: msgspec.Raw = _ABSENT

    @property
    def generates(self) -> bool:
        return not self.url or self.url.partition("?")[0].rstrip("/").endswith(_GENERATING_ROUTES)


class _Body(msgspec.Struct):
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    max_completion_tokens: _Limit = None
    max_output_tokens: _Limit = None
    max_tokens: _Limit = None

    @property
    def path(self) -> str:
        if self.messages:
            return "/v1/chat/completions"
        return "/v1/responses" if self.input else "/v1/completions"

    @property
    def output_tokens(self) -> int:
        limit = self.max_completion_tokens or self.max_output_tokens or self.max_tokens
        return limit or DEFAULT_OUTPUT_TOKENS


def read_openai(path: Path, options: ReadOptions) -> Trace:
    """The file's traffic. Without timestamps, arrivals are Poisson, in the file's order."""
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    other_routes = 0
    tree = _PrefixTree()
    requests = []
    times_ms: list[float | None] = []
    for number, text in json_records(path):
        with naming_line(path, number):
            line = msgspec.json.decode(text, type=_Line, strict=False)
            if not line.generates:
                other_routes += 1
                continue
            raw = bytes(line.body) or text.encode()
            body = msgspec.json.decode(raw, type=_Body, strict=False)
        reading = read_offline(line.url or body.path, raw, tokenizer)
        if reading.source is None:
            raise InputError(f"{path}, line {number}: no prompt can be read ({reading.fallback})")
        if times_ms and (line.timestamp is None) != (times_ms[0] is None):
            raise InputError(f"{path}, line {number}: give a timestamp on every line or on none")
        times_ms.append(line.timestamp)
        streamed = bool(reading.streamed)
        requests.append(Request(0.0, tree.segments(reading), body.output_tokens, None, streamed))
    if not requests:
        raise InputError(f"{path} holds no request that generates text")
    timed = [time_ms / 1000 for time_ms in times_ms if time_ms is not None]
    times_s = timed or _poisson_times_s(len(requests), options.seed)
    origin_s = min(times_s)
    pairs = zip(requests, times_s, strict=True)
    requests = [request._replace(arrival_s=time_s - origin_s) for request, time_s in pairs]
    requests.sort(key=lambda request: (request.arrival_s, request.prompt_tokens))
    block_size = coarse_block_size(ENGINE_BLOCK_SIZE, requests)
    workload = Workload("requests", requests, DEFAULT_FLEET, block_size=block_size)
    notes = []
    if other_routes:
        notes.append(f"{other_routes:,} lines for embeddings or other such routes were skipped")
    notes.append("each request is taken to use its whole output limit, or 200 tokens without one")
    if tokenizer is None:
        notes.append("text is counted at four bytes a token; --tokenizer gives exact counts")
    if not (timed or options.rate_rps or options.closed_loop):
        notes.append(
            f"the file has no times, so {_DEFAULT_RATE_RPS:g} a second are sent; see --rate"
        )
    return Trace(workload, notes)


def _poisson_times_s(count: int, seed: int) -> list[float]:
    random = Random(f"arrivals {seed}")
    return sorted(random.uniform(0, count / _DEFAULT_RATE_RPS) for _ in range(count))


class _PrefixTree:
    """Splits prompts into segments, each named after the key of the block that starts it."""

    def __init__(self) -> None:
        self._first_with: dict[int, tuple[Segment, ...]] = {}

    def segments(self, reading: ParsedRequest) -> tuple[Segment, ...]:
        # Two models share no cache, whether they are adapters or not.
        root = root_key(0, reading.model, reading.salt, exact=reading.source != "text")
        keys = chain_keys(root, reading.content, ENGINE_BLOCK_SIZE)
        tokens = max(1, len(reading.content) // TOKEN_BYTES)
        depth = bisect_left(keys, True, key=lambda key: key not in self._first_with)
        shared_tokens = depth * ENGINE_BLOCK_SIZE
        segments = leading(self._first_with[keys[depth - 1]], shared_tokens) if depth else ()
        if tokens > shared_tokens:
            # A rest that fills no block is never cached, so its name does not matter.
            segments += (Segment(keys[depth] if depth < len(keys) else 0, tokens - shared_tokens),)
        self._first_with.update(dict.fromkeys(keys[depth:], segments))
        return segments
