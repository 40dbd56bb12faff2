"""Chat to text in plain Python, apart from the picker's renderer so that each checks the other."""

import json
from pathlib import Path
from typing import Any

from loadgen.pod.engine import is_mark, mark
from loadgen.vocabulary import TURN_END, TURN_START, load_vocabulary

Json = dict[str, Any]

# What `render` does after vLLM's clean-up of the request, as a model would ship it.
CHAT_TEMPLATE = r"""
{%- if enable_thinking %}{{ '<|im_start|>mode\nthink<|im_end|>\n' }}{% endif %}
{%- if tools %}
    {{- '<|im_start|>tools\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<call>' + call.function.name + ' ' + call.function.arguments | tojson + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

_BILLING_LINE = "x-anthropic-billing-header"


def write_tokenizer(folder: Path, tokenizer: str | None = None) -> Path:
    """Write what `picker serve --tokenizer` needs to tokenise as simulated pods do."""
    load_vocabulary(tokenizer).save(folder, CHAT_TEMPLATE)
    return folder


def render(chat: Json) -> str:
    turns = [(message["role"], _turn_text(message)) for message in chat["messages"]]
    if not turns:
        raise ValueError("messages must not be empty")
    if any(role == "developer" for role, _ in turns):
        system = [text for role, text in turns if role in ("system", "developer") and text]
        others = [turn for turn in turns if turn[0] not in ("system", "developer")]
        turns = [("system", "\n\n".join(system)), *others]
    if tools := chat.get("tools"):
        turns.insert(0, ("tools", "".join(_dump(_tool(tool)) + "\n" for tool in tools)))
    thinks = chat.get("reasoning_effort") not in (None, "none")
    if (chat.get("chat_template_kwargs") or {}).get("enable_thinking", thinks):
        turns.insert(0, ("mode", "think"))

    text = "".join([f"{TURN_START}{role}\n{content}{TURN_END}\n" for role, content in turns])
    opens_reply = chat.get("add_generation_prompt", True)
    if chat.get("continue_final_message"):
        if opens_reply:
            raise ValueError("cannot set both continue_final_message and add_generation_prompt")
        return text.removesuffix(f"{TURN_END}\n")
    return f"{text}{TURN_START}assistant\n" if opens_reply else text


def chat_from_responses(body: Json, history: list[Json]) -> Json:
    messages = [message for message in history if message["role"] != "system"]
    if body.get("instructions"):
        messages.insert(0, {"role": "system", "content": body["instructions"]})
    items = body["input"]
    new: list[Json] = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type")
        if kind == "function_call":
            if not new or new[-1]["role"] != "assistant":
                new.append({"role": "assistant"})
            new[-1].setdefault("tool_calls", []).append({"function": item})
        elif kind == "function_call_output":
            new.append({"role": "tool", "content": item["output"]})
        elif kind != "reasoning":
            new.append({"role": item["role"], "content": item["content"]})
    return {
        "messages": messages + new,
        "tools": [{"function": t} for t in body.get("tools") or () if t["type"] == "function"],
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def chat_from_messages(body: Json) -> Json:
    messages: list[Json] = []
    system = body.get("system") or ""
    if not isinstance(system, str):
        system = "".join(b["text"] for b in system if not b["text"].startswith(_BILLING_LINE))
    if system:
        messages.append({"role": "system", "content": system})
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
            continue
        parts, calls = [], []
        for block in message["content"]:
            if block["type"] == "tool_use":
                arguments = json.dumps(block.get("input") or {})
                calls.append({"function": {"name": block["name"], "arguments": arguments}})
            elif block["type"] == "tool_result":
                messages.append({"role": "tool", "content": block.get("content")})
            elif block["type"] not in ("thinking", "redacted_thinking"):
                parts.append(block)
        if parts or message["role"] != "user":
            messages.append({"role": message["role"], "content": parts, "tool_calls": calls})
    return {
        "messages": messages,
        "tools": [
            {"function": {**tool, "parameters": tool["input_schema"]}}
            for tool in body.get("tools") or ()
        ],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _turn_text(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        texts = [_part_text(part) for part in content]
        if message["role"] == "system":
            texts = [t.partition("\n")[2] if t.startswith(_BILLING_LINE) else t for t in texts]
        texts.sort(key=is_mark, reverse=True)  # vLLM puts media first, for a template like this one
        content = "\n".join(filter(None, texts))
    for call in message.get("tool_calls") or ():
        function = call["function"]
        content += f"<call>{function['name']} {_dump(_arguments(function))}</call>"
    return content


def _part_text(part: Any) -> Any:
    if isinstance(part, str):
        return part
    if part["type"] not in ("text", "input_text", "output_text"):
        return mark(part)
    return part["text"]


def _arguments(function: Json) -> Json:
    try:
        arguments = json.loads(function.get("arguments") or "{}")
    except json.JSONDecodeError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _tool(tool: Json) -> Json:
    given = tool["function"]
    function = {"name": given["name"]} | {k: given.get(k) for k in ("description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
