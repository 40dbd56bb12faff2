"""One prompt on its way through the engine, as the HTTP handler and the events see it."""

import asyncio
from array import array
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cached_property

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from loadgen.pod.engine.media import Prompt, keys_by_block
from loadgen.pod.settings import PodSettings
from loadgen.vocabulary import Vocabulary
from picker.analysis.sim import Job

_PROMPT_TAIL_TOKENS = 64  # enough to look past the end of a chat template for the last words


@dataclass(frozen=True, slots=True)
class Sampling:
    output_tokens: int
    streamed: bool = False
    adapter: str | None = None
    adapter_id: int | None = None
    salt: str | None = None
    reads_cache: bool = True
    reports_hits: bool = False  # vLLM's full report mode
    fails: bool = False  # in the engine, before its first token
    hands_over: bool = False  # to a decode pod
    prefilled_elsewhere: bool = False


class Generation:
    def __init__(
        self, prompt: Prompt, sampling: Sampling, vocabulary: Vocabulary, settings: PodSettings
    ) -> None:
        self.sampling = sampling
        self._vocabulary = vocabulary
        self._block_size = settings.block_size
        last_words = vocabulary.words_among(prompt.tokens[-_PROMPT_TAIL_TOKENS:])
        self._reply = vocabulary.reply(last_words, sampling.output_tokens)
        # An array, as a list of a long prompt's ids would take ten times the memory.
        self.token_ids = array("I", prompt.tokens)
        self.token_ids.extend(vocabulary.token_ids(self._reply))
        self._media_keys = keys_by_block(prompt.media, settings.block_size)
        keys = self._hash_blocks(settings.hash_seed)
        self.job = Job(self, len(prompt.tokens), sampling.output_tokens, keys, sampling.reads_cache)
        self.job.prefilled_elsewhere = sampling.prefilled_elsewhere
        self.shared_blocks = 0  # that a hybrid model's full-attention group matched
        self.arrived_s = 0.0
        self.released = 0  # output tokens that the handler may send
        self._news = asyncio.Event()

    @property
    def newly_cached_tokens(self) -> int:
        prompt_tokens = self.job.prompt_tokens
        return max(0, prompt_tokens - prompt_tokens % self._block_size - self.job.cached_tokens)

    def extra_keys(self, first: int, end: int) -> list[list[object] | None]:
        """What enters each of these blocks' hashes besides tokens, in vLLM's order."""
        adapter: list[object] = [self.sampling.adapter] if self.sampling.adapter else []
        keys = [adapter or None] * (end - first)
        for block, media in self._media_keys.items():
            if first <= block < end:
                keys[block - first] = [*adapter, *media]
        if first == 0 and self.sampling.salt:
            keys[0] = [*(keys[0] or ()), self.sampling.salt]
        return keys

    def release(self, tokens: int) -> None:
        self.released = tokens
        self._news.set()

    def text(self, start: int = 0, end: int | None = None) -> str:
        return " ".join(["", *self._words[start:end]])

    async def chunks(self) -> AsyncIterator[tuple[int, int]]:
        """Ranges of output tokens as they are made. Like vLLM, joins what a slow reader missed."""
        sent = 0
        while sent < self.job.output_tokens:
            await self._news.wait()
            self._news.clear()
            start, sent = sent, self.released
            yield start, sent

    async def wait(self) -> None:
        async for _ in self.chunks():
            pass

    @cached_property
    def _words(self) -> list[str]:
        """The reply, as one word for each output token."""
        return self._vocabulary.text(self._reply).split()

    def _hash_blocks(self, seed: int) -> list[int]:
        tokens = self.token_ids[:]
        for block, media in self._media_keys.items():  # what a block shows changes its hash
            shown = repr((tokens[block * self._block_size], media)).encode()
            tokens[block * self._block_size] = xxh32_intdigest(shown)
        data, width = tokens.tobytes(), self._block_size * tokens.itemsize
        key = xxh3_64_intdigest(repr((seed, self.sampling.adapter, self.sampling.salt)).encode())
        return [
            key := xxh3_64_intdigest(data[end - width : end], key)
            for end in range(width, len(data) + 1, width)
        ]
