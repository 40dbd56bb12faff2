"""Bodies of completions, chats and batches of chats, and what all bodies share."""

import struct
from typing import Any, Literal

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from picker.prompts.apis.demand import MAX_SEQUENCES, PLAIN, Demand, samples_for
from picker.prompts.apis.prompt import ChatPrompt, IdPrompt, Message, Prompt, TextPrompt, Tool

_CHARS_PER_TOKEN = 4


class UnreadableError(Exception):
    """The request has no prompt that we can read. The argument is the fallback word."""


class Body(Struct, kw_only=True):
    """The fields that every API's body has. Each API's subclass converts it to a `Prompt`."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    prompt_cache_key: Any = None
    # With either of these, SGLang keeps a request's blocks apart as it does for a salt.
    extra_key: Any = None
    lora_path: Any = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def salt(self) -> str | None:
        """What sets its blocks apart. No event names SGLang's two so, and history must serve.

        Events hide `extra_key`, so its blocks pass for plain ones until a reported hit says not.
        """
        if self.extra_key or self.lora_path:
            return repr((self.cache_salt, self.extra_key, self.lora_path))
        return self.cache_salt or None

    def to_prompt(self) -> Prompt:
        raise UnreadableError("other_route")

    def output_limit(self) -> int | None:
        """The most tokens that the client wants in each answer."""
        return None

    def demand(self) -> Demand:
        return PLAIN

    def text_only_cause(self) -> str | None:
        """Why the pod's tokens will not be those of `to_prompt`, if so."""
        return None


class _SampledBody(Body, kw_only=True):
    """The sampling fields that completions and chat share. vLLM 0.32 ignores `best_of`."""

    max_tokens: int | None = None
    n: int | None = None
    use_beam_search: bool | None = None
    echo: bool | None = None
    prompt_logprobs: Any = None

    def output_limit(self) -> int | None:
        return self.max_tokens

    def _demand(self, echoed_logprobs: object, prompts: int = 1, other_tokens: int = 0) -> Demand:
        # A cached token has no log-probability, so the engine computes it again.
        scores_prompt = self.prompt_logprobs is not None or (
            bool(self.echo) and echoed_logprobs is not None
        )
        # A negative value cuts the prompt to fit. We read it whole, so one that is cut will miss.
        may_be_cut = (self.truncate_prompt_tokens or 0) < 0
        if not (scores_prompt or may_be_cut or self.n or self.use_beam_search or prompts > 1):
            return PLAIN
        return Demand(
            prompts=prompts,
            other_tokens=other_tokens,
            samples=samples_for(self.n),
            is_beam_search=bool(self.use_beam_search),
            skips_cache=scores_prompt and not self.use_beam_search,
            may_be_cut=may_be_cut,
        )


class CompletionBody(_SampledBody):
    prompt: str | list[Any] | None = None
    prompt_embeds: Any = None
    suffix: Any = None
    logprobs: Any = None
    add_special_tokens: bool = True

    def demand(self) -> Demand:
        prompt, embeds = self.prompt, self.prompt_embeds
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if not (is_batch or embeds):
            return self._demand(self.logprobs)
        batch = list(prompt or ()) if is_batch else [prompt] * bool(prompt)
        embedded = len(embeds) if isinstance(embeds, list) else bool(embeds)
        other_tokens = sum(map(_estimated_tokens, batch[1:MAX_SEQUENCES]))
        return self._demand(self.logprobs, len(batch) + embedded, other_tokens)

    def text_only_cause(self) -> str | None:
        return None if self.suffix is None else "own_format"

    def to_prompt(self) -> Prompt:
        if self.prompt_embeds or not self.prompt:
            raise UnreadableError("no_prompt")
        # A batch goes to one pod, so its first prompt stands for it.
        first = self.prompt[0] if isinstance(self.prompt, list) else self.prompt
        if isinstance(first, str):
            return TextPrompt(first, self.add_special_tokens)
        return IdPrompt(pack_ids(first if isinstance(first, list) else list(self.prompt)))


class _ChatOptions(_SampledBody, kw_only=True):
    """A chat's body, less its messages."""

    max_completion_tokens: int | None = None
    top_logprobs: Any = 0
    tools: list[Tool] | None = None
    tool_choice: Any = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def output_limit(self) -> int | None:
        limit = self.max_completion_tokens
        return self.max_tokens if limit is None else limit

    def _prompt_of(self, messages: list[Message]) -> ChatPrompt:
        for message in messages:
            if message.reasoning is None:
                message.reasoning = message.reasoning_content
            message.reasoning_content = None
        return ChatPrompt(
            api="chat",
            messages=messages,
            tools=self.tools,
            tools_declined=self.tool_choice == "none",
            documents=self.documents,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            own_template=self.chat_template,
        )


class ChatBody(_ChatOptions):
    messages: list[Message]

    def to_prompt(self) -> Prompt:
        return self._prompt_of(self.messages)

    def demand(self) -> Demand:
        return self._demand(self.top_logprobs)


class ChatBatchBody(_ChatOptions):
    """Several chats with the same options. The first stands for them all."""

    messages: list[Raw]

    def to_prompt(self) -> Prompt:
        first = self.messages[0] if self.messages else b"[]"
        prompt = self._prompt_of(json.decode(first, type=list[Message], strict=False))
        return replace(prompt, is_from_batch=True)

    def demand(self) -> Demand:
        other_bytes = sum(map(len, self.messages[1:MAX_SEQUENCES]))
        prompts = max(1, len(self.messages))
        return self._demand(self.top_logprobs, prompts, other_bytes // _CHARS_PER_TOKEN)


def _estimated_tokens(prompt: object) -> int:
    if isinstance(prompt, str):
        return len(prompt) // _CHARS_PER_TOKEN
    return len(prompt) if isinstance(prompt, list) else 0


def pack_ids(ids: list[Any]) -> bytes:
    try:
        return struct.Struct(f"{len(ids)}I").pack(*ids)
    except struct.error:
        raise UnreadableError("malformed") from None
