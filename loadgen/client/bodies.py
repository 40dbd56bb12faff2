"""Abstract requests as OpenAI request bodies, in which shared content is the same text."""

from typing import Any, Literal

import msgspec
import numpy as np

from loadgen.vocabulary import Vocabulary, Words
from picker.analysis.traces import Request

Api = Literal["completions", "chat"]
PATHS: dict[Api, str] = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}


class Bodies:
    """Give it requests in order of arrival: a later prompt may quote an earlier one's reply."""

    def __init__(
        self, vocabulary: Vocabulary, *, model: str, api: Api, streamed: bool, seed: int
    ) -> None:
        self._vocabulary, self._api, self._seed = vocabulary, api, seed
        self._replies: dict[int, Words] = {}
        self._common: dict[str, Any] = {"model": model, "temperature": 0, "ignore_eos": True}
        if streamed:
            self._common |= {"stream": True, "stream_options": {"include_usage": True}}

    def make(self, request: Request) -> bytes:
        vocabulary = self._vocabulary
        parts = [
            self._replies[content][:tokens]
            if content in self._replies
            else vocabulary.draw(f"{self._seed} {content}", tokens)
            for content, tokens in request.segments
        ]
        words = np.concatenate(parts)
        if request.reply_id is not None:
            self._replies[request.reply_id] = vocabulary.reply(words, request.output_tokens)
        body = self._common | {"max_tokens": request.output_tokens}
        if self._api == "completions":
            body["prompt"] = vocabulary.text(words)
        else:
            body["messages"] = self._messages(request, parts)
        return msgspec.json.encode(body)

    def _messages(self, request: Request, parts: list[Words]) -> list[dict[str, str]]:
        messages: list[dict[str, str]] = []
        for segment, words in zip(request.segments, parts, strict=True):
            role = "assistant" if segment.id in self._replies else "user"
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            messages[-1]["content"] += self._vocabulary.text(words)
        return messages
