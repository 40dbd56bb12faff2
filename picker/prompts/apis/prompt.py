"""A prompt in the one shape that vLLM turns every API's request into."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

Api: TypeAlias = Literal["completions", "chat", "responses", "messages"]
Part: TypeAlias = str | dict[str, Any]

BILLING_LINE = "x-anthropic-billing-header"

# The key under which each kind of part holds its text. Any other part is media.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_MEDIA_KEYS = frozenset(
    {"image_url", "audio_url", "video_url", "input_audio", "image_pil", "prompt_embeds"}
    | {"image_embeds", "audio_embeds", "video_embeds"}
)


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(Struct, omit_defaults=True):
    function: Function
    defer_loading: bool | None = None


class FunctionCall(Struct):
    name: str
    arguments: Any = ""


class ToolCall(Struct):
    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    task: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tools: list[dict[str, Any]] | None = None


class IdPrompt(Struct, frozen=True):
    ids: bytes


class TextPrompt(Struct, frozen=True):
    text: str
    add_special_tokens: bool = True


class ChatPrompt(Struct, frozen=True, kw_only=True):
    api: Api
    messages: list[Message]
    tools: list[Tool] | None = None
    tools_declined: bool = False  # `tool_choice` is "none".
    documents: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    own_template: str | None = None
    is_from_batch: bool = False  # No render route takes the body that it came in.

    def template_arguments(self) -> dict[str, Any]:
        """What the template sees beside the messages, tools and special tokens."""
        arguments = dict(self.template_kwargs or {})
        if self.documents is not None:
            arguments["documents"] = self.documents
        if self.reasoning_effort is not None:
            arguments["reasoning_effort"] = self.reasoning_effort
            arguments.setdefault("enable_thinking", self.reasoning_effort != "none")
        return {name: value for name, value in arguments.items() if value not in (None, "auto")}

    def has_own_template(self) -> bool:
        return self.own_template is not None or "chat_template" in (self.template_kwargs or ())

    def has_media(self) -> bool:
        return any(
            part_text(part) is None
            for message in self.messages
            if isinstance(message.content, list)
            for part in message.content
        )


Prompt: TypeAlias = IdPrompt | TextPrompt | ChatPrompt


def part_text(part: Part) -> str | None:
    """None for media, and for any part that we do not know to be text alone."""
    if isinstance(part, str):
        return part
    kind = part.get("type")
    if not isinstance(kind, str) or kind not in _TEXT_KEYS or not _MEDIA_KEYS.isdisjoint(part):
        return None
    text = part.get(_TEXT_KEYS[kind]) or ""
    return text if isinstance(text, str) else None


def parts_of(message: Message) -> list[Part]:
    """The content as a list, less the billing line, which changes on every request."""
    if message.content is None:
        return []
    parts: list[Part] = [message.content] if isinstance(message.content, str) else message.content
    if message.role != "system":
        return parts
    kept: list[Part] = []
    for part in parts:
        text = part_text(part) or ""
        if not text.startswith(BILLING_LINE) or (isinstance(part, dict) and part["type"] != "text"):
            kept.append(part)
        elif rest := text.partition("\n")[2]:
            kept.append(rest if isinstance(part, str) else {**part, "text": rest})
    return kept
