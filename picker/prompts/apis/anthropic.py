"""The body of Anthropic's `/v1/messages`, turned into chat messages as vLLM does it.

A pod's `/tokenize` takes only chats, so without a render route no probe can check this conversion.
That route also leaves a late system message in place, where `/v1/messages` moves it up.
"""

import json
from typing import Any

from msgspec import Struct

from picker.prompts.apis.openai import Body, UnreadableError
from picker.prompts.apis.prompt import (
    BILLING_LINE,
    ChatPrompt,
    Function,
    FunctionCall,
    Message,
    Part,
    Prompt,
    Tool,
    ToolCall,
    part_text,
)


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChange(Struct):
    name: str = ""
    definition: _Tool | None = None


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: Any = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[dict[str, Any]] | None = None
    tool: _ToolChange | None = None


class _Turn(Struct):
    role: str
    content: str | list[_Block]


class _Option(Struct):
    type: str | None = None
    effort: str | None = None


class MessagesBody(Body):
    messages: list[_Turn]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Option | None = None
    thinking: _Option | None = None
    output_config: _Option | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = None

    def output_limit(self) -> int | None:
        return self.max_tokens

    def to_prompt(self) -> Prompt:
        system = self.system if isinstance(self.system, str) else _system_text(self.system or [])
        messages = [Message("system", system)] if system else []
        for turn in self.messages:
            if turn.role == "system":
                if text := _system_text(turn.content):
                    messages.append(Message("system", text))
            elif isinstance(turn.content, str):
                messages.append(Message(turn.role, turn.content))
            else:
                messages += _from_blocks(turn.role, turn.content)
        effort = self.output_config.effort if self.output_config else None
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        return ChatPrompt(
            api="messages",
            messages=messages,
            tools=self._tools_in_force(),
            tools_declined=self.tool_choice is not None and self.tool_choice.type == "none",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=effort,
        )

    def _tools_in_force(self) -> list[Tool] | None:
        """System turns can add and remove tools along the way."""
        changes = [
            (block.type, block.tool)
            for turn in self.messages
            if turn.role == "system" and not isinstance(turn.content, str)
            for block in turn.content
            if block.tool is not None
        ]
        if not changes:
            return None if self.tools is None else [_to_tool(tool) for tool in self.tools]
        tools = {tool.name: _to_tool(tool) for tool in self.tools or ()}
        in_force = dict.fromkeys(tools, True)
        for kind, change in changes:
            name = change.definition.name if change.definition else change.name
            if change.definition:
                tools[name] = _to_tool(change.definition)
            elif name not in tools:
                raise UnreadableError("malformed")
            elif kind == "tool_addition":
                tools[name].function.defer_loading = None
            in_force[name] = kind != "tool_removal"
        return [tool for name, tool in tools.items() if in_force[name]]


def _to_tool(tool: _Tool) -> Tool:
    schema = {**tool.input_schema, "type": tool.input_schema.get("type", "object")}
    return Tool(Function(tool.name, tool.description, schema, tool.strict, tool.defer_loading))


def _system_text(content: str | list[_Block]) -> str:
    blocks = [_Block("text", content)] if isinstance(content, str) else content
    texts = (block.text or "" for block in blocks if block.type == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _from_blocks(role: str, blocks: list[_Block]) -> list[Message]:
    results: list[Message] = []
    parts: list[Part] = []
    calls: list[ToolCall] = []
    thoughts: list[str] = []
    for block in blocks:
        if block.type == "text":
            if block.text:
                parts.append({"type": "text", "text": block.text})
        elif block.type == "thinking":
            if block.thinking is not None:
                thoughts.append(block.thinking)
        elif block.type == "tool_use":
            call = FunctionCall(block.name or "", json.dumps(block.input or {}))
            calls.append(ToolCall(call, block.id or ""))
        elif block.type == "tool_result" and role == "user":
            results += _from_tool_result(block)
        elif block.type == "tool_result":
            parts.append({"type": "text", "text": f"Tool result: {block.content or ''}"})
        elif block.source is not None:
            parts.append({"type": "media", "source": block.source})
    if role == "user" and not parts:
        return results
    only_text = part_text(parts[0]) if len(parts) == 1 else None
    reasoning = "".join(thoughts) if thoughts else None
    turn = Message(role, only_text or parts or None, tool_calls=calls or None, reasoning=reasoning)
    return [*results, turn]


def _from_tool_result(block: _Block) -> list[Message]:
    call_id = block.tool_use_id or ""
    if not isinstance(block.content, list):
        return [Message("tool", block.content or "", tool_call_id=call_id)]
    texts: list[str] = []
    images: list[Part] = []
    references: list[Part] = []
    for item in block.content:
        kind = item.get("type")
        if kind == "text":
            texts.append(part_text(item) or "")
        elif kind == "image":
            images.append({"type": "media", "source": item.get("source")})
        elif kind == "tool_reference" and (name := item.get("tool_name") or item.get("name")):
            references.append({"type": "tool_reference", "name": name})
    messages = [Message("tool", "\n".join(texts), tool_call_id=call_id)]
    if images:
        messages.append(Message("user", images))
    if references:
        messages.append(Message("tool", references, tool_call_id=call_id))
    return messages
