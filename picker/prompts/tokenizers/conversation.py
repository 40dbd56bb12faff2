"""Messages and tools as vLLM hands them to a chat template."""

import json
from typing import Any

from picker.prompts.apis import Api, Message, Part, Tool, ToolCall, part_text, parts_of

Turn = dict[str, Any]

# vLLM passes a part's other keys on to the template.
_KNOWN_PART_KEYS = frozenset({"type", "text", "refusal", "thinking", "closed", "name", "uuid"})


def to_turn(message: Message, api: Api, wants_parts: bool) -> Turn:
    role = message.role
    turn: Turn = {"role": role, "content": _content(message, wants_parts)}
    if role == "assistant":
        if message.tool_calls:
            turn["tool_calls"] = [_tool_call(call, api) for call in message.tool_calls]
        if (reasoning := message.reasoning) is not None:
            turn["reasoning"] = turn["reasoning_content"] = reasoning
    elif role == "tool" and message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        turn["name"] = message.name
    if message.task is not None:
        turn["task"] = message.task
    if role == "developer":
        turn["tools"] = message.tools
    return turn


def to_definition(tool: Tool) -> dict[str, Any]:
    source = tool.function
    function: dict[str, Any] = {
        "name": source.name,
        "description": source.description,
        "parameters": source.parameters,
    }
    definition: dict[str, Any] = {"type": "function", "function": function}
    if source.strict is not None:
        function["strict"] = source.strict
    if tool.defer_loading is not None:
        function["defer_loading"] = definition["defer_loading"] = tool.defer_loading
    if source.defer_loading is not None:
        function["defer_loading"] = source.defer_loading
    return definition


def without_developer(turns: list[Turn]) -> list[Turn]:
    """For a template that does not know the role: one system message, at the front."""
    rules = [turn for turn in turns if turn["role"] in ("system", "developer")]
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    if len(rules) == 1 and rules[0] is turns[0]:
        system = {**rules[0], "role": "system"}
        system.pop("tools", None)
        return [system, *others]
    texts = (_flat_text(turn["content"]) for turn in rules)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _content(message: Message, wants_parts: bool) -> str | list[dict[str, Any]]:
    if not wants_parts:
        if isinstance(message.content, str) and message.role != "system":
            return message.content
        return "\n".join(filter(None, map(part_text, parts_of(message))))
    parts = [_wrapped(part) for part in parts_of(message)]
    if message.role == "tool" and all(part["type"] == "text" for part in parts):
        return _flat_text(parts)
    return parts


def _wrapped(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": part_text(part)}
    extra = {key: value for key, value in part.items() if key not in _KNOWN_PART_KEYS}
    return {"type": "text", "text": part_text(part), **extra}


def _flat_text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def _tool_call(call: ToolCall, api: Api) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        arguments = {}
    # The order in which vLLM's validation leaves the keys; templates may print the whole call.
    function = {"arguments": arguments, "name": call.function.name}
    if api == "responses":
        function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "function": function, "type": "function"}
