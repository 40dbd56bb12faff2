"""The requests that the CPU benchmarks send: a shared system prompt and a new question."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec

from loadgen.pod import DEFAULT_MODEL
from loadgen.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Shape:
    shared_tokens: int
    new_tokens: int
    chunks: int = 0  # of one token each; with none, the answer is one token and not streamed

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.new_tokens

    def body(self, vocabulary: Vocabulary, question: str, prefix: str = "") -> bytes:
        """The two names seed the two parts of the text."""
        shared = _text(vocabulary, f"shared {self.shared_tokens} {prefix}", self.shared_tokens)
        new = vocabulary.text(vocabulary.draw(f"{self} {question}", self.new_tokens))
        messages = [{"role": "system", "content": shared}, {"role": "user", "content": new}]
        request = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": self.chunks or 1}
        if self.chunks:
            request |= {"stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode(request)


@lru_cache(maxsize=16)
def _text(vocabulary: Vocabulary, seed: str, tokens: int) -> str:
    return vocabulary.text(vocabulary.draw(seed, tokens))
