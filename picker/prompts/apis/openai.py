"""Bodies of `/v1/completions` and `/v1/chat/completions`, and what all bodies share."""

import struct
from typing import Any, Literal

from msgspec import Struct

from picker.prompts.apis.prompt import ChatPrompt, IdPrompt, Message, Prompt, TextPrompt, Tool


class UnreadableError(Exception):
    """The request has no prompt that we can read. The argument is the fallback word."""


class Body(Struct, kw_only=True):
    """The fields that every API's body has. Each API's subclass converts it to a `Prompt`."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    # With either of these, SGLang keeps a request's blocks apart as it does for a salt.
    extra_key: Any = None
    lora_path: Any = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def salt(self) -> str | None:
        """What sets its blocks apart. No event names SGLang's two so, and history must serve."""
        if self.extra_key or self.lora_path:
            return repr((self.cache_salt, self.extra_key, self.lora_path))
        return self.cache_salt or None

    def to_prompt(self) -> Prompt:
        raise UnreadableError("other_route")

    def count_prompts(self) -> int:
        return 1


class CompletionBody(Body):
    prompt: str | list[Any] | None = None
    prompt_embeds: Any = None
    add_special_tokens: bool = True

    def count_prompts(self) -> int:
        batch = self.prompt if isinstance(self.prompt, list) else []
        return len(batch) if batch and isinstance(batch[0], str | list) else 1

    def to_prompt(self) -> Prompt:
        if self.prompt_embeds or not self.prompt:
            raise UnreadableError("no_prompt")
        # A batch goes to one pod, so its first prompt stands for it.
        first = self.prompt[0] if isinstance(self.prompt, list) else self.prompt
        if isinstance(first, str):
            return TextPrompt(first, self.add_special_tokens)
        return IdPrompt(pack_ids(first if isinstance(first, list) else list(self.prompt)))


class ChatBody(Body):
    messages: list[Message]
    tools: list[Tool] | None = None
    tool_choice: Any = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def to_prompt(self) -> Prompt:
        for message in self.messages:
            if message.reasoning is None:
                message.reasoning = message.reasoning_content
            message.reasoning_content = None
        return ChatPrompt(
            api="chat",
            messages=self.messages,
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


def pack_ids(ids: list[Any]) -> bytes:
    try:
        return struct.Struct(f"{len(ids)}I").pack(*ids)
    except struct.error:
        raise UnreadableError("malformed") from None
