"""The body of `/v1/responses`, turned into chat messages as vLLM does it.

A pod's `/tokenize` takes only chats, so without a render route no probe can check this conversion.
That route also puts a tool call's keys in another order than `/v1/responses` does.
"""

import json
from typing import Any

from msgspec import Struct

from picker.prompts.apis.demand import PLAIN, Demand
from picker.prompts.apis.openai import Body, UnreadableError
from picker.prompts.apis.prompt import (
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

# vLLM shows a free-form tool to the model as a function of one string.
_FREE_FORM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


class _Item(Struct):
    type: str = "message"
    role: str | None = None
    status: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = ""
    input: str | None = None
    output: str | list[Part] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    tools: "list[_Tool] | None" = None


class _Reasoning(Struct):
    effort: str | None = None


class ResponsesBody(Body):
    input: str | list[_Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    reasoning: _Reasoning | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    truncation: Any = None
    previous_input_messages: Any = None

    def output_limit(self) -> int | None:
        return self.max_output_tokens

    def demand(self) -> Demand:
        return Demand(may_be_cut=True) if self.truncation == "auto" else PLAIN

    def text_only_cause(self) -> str | None:
        return "own_format" if self.previous_input_messages else None

    def to_prompt(self) -> Prompt:
        if self.previous_response_id:
            # The start of the prompt is on the pod that stored it.
            raise UnreadableError("stored_response")
        if not self.input:
            raise UnreadableError("no_prompt")
        items = self.input
        if isinstance(items, str):
            items = [_Item(role="user", content=items)]
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in items:
            _add_item(messages, item)
        last = items[-1]
        unfinished = last.type in ("message", "reasoning") and (
            last.status in ("in_progress", "incomplete")
        )
        return ChatPrompt(
            api="responses",
            messages=messages,
            tools=_function_tools(self.tools) if self.tools else None,
            tools_declined=self.tool_choice == "none",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            add_generation_prompt=not unfinished,
            continue_final_message=unfinished,
            add_special_tokens=True,  # Unlike chat, and even if the template wrote a BOS.
        )


def _add_item(messages: list[Message], item: _Item) -> None:
    if item.type in ("function_call", "custom_tool_call"):
        name = f"{item.namespace}__{item.name}" if item.namespace else item.name
        call = FunctionCall(name, item.arguments)
        if item.type == "custom_tool_call":
            arguments = json.dumps({"input": item.input or ""}, ensure_ascii=False)
            call = FunctionCall(item.name, arguments)
        turn = _assistant_turn(messages)
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(ToolCall(call, item.call_id))
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append(Message("tool", _chat_content(item.output), tool_call_id=item.call_id))
    elif item.type == "reasoning":
        text = _first_text(item.content or item.summary)
        _assistant_turn(messages, lacking="reasoning").reasoning = text
    elif item.role == "assistant" and (isinstance(item.content, str) or item.content):
        _assistant_turn(messages, lacking="content").content = _first_text(item.content)
    elif item.role is not None:
        messages.append(Message(item.role, _chat_content(item.content)))
    else:
        raise UnreadableError("malformed")


def _assistant_turn(messages: list[Message], lacking: str | None = None) -> Message:
    """Reasoning, text and calls come as separate items, and share one message while they fit."""
    if (
        not messages
        or messages[-1].role != "assistant"
        or (lacking is not None and getattr(messages[-1], lacking) is not None)
    ):
        messages.append(Message("assistant"))
    return messages[-1]


def _chat_content(content: str | list[Part] | None) -> str | list[Part] | None:
    """`/tokenize` rejects this API's names for a text part."""
    if not isinstance(content, list):
        return content
    return [
        {**part, "type": "text"}
        if isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        else part
        for part in content
    ]


def _first_text(content: str | list[Part] | None) -> str:
    if not content:
        return ""
    first = content if isinstance(content, str) else content[0]
    return part_text(first if isinstance(first, str) else {**first, "type": "text"}) or ""


def _function_tools(tools: list[_Tool]) -> list[Tool]:
    def function(tool: _Tool, name: str) -> Tool:
        return Tool(
            Function(name, tool.description, tool.parameters, tool.strict, tool.defer_loading)
        )

    converted = []
    for tool in tools:
        if tool.type == "function":
            converted.append(function(tool, tool.name))
        elif tool.type == "custom":
            converted.append(Tool(Function(tool.name, tool.description, _FREE_FORM_PARAMETERS)))
        elif tool.type == "namespace":
            converted += [
                function(member, f"{tool.name}__{member.name}")
                for member in tool.tools or ()
                if member.type == "function"
            ]
    return converted
