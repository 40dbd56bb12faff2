"""Requests whose real ids are in tests/fixtures/prompts/ids.json, and the files behind them."""

import json
import shutil
from array import array
from pathlib import Path

from picker.prompts.tokenizers.files import read_hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "prompts"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def write_tokenizer(folder, template, **config):
    """SmolLM2's vocabulary with a template of ours, and made to add a BOS as Llama's does."""
    files = read_hub(MODEL)
    pipeline = json.loads(Path(files.tokenizer_path).read_text())
    bos, text = "<|im_start|>", {"Sequence": {"id": "A", "type_id": 0}}
    pipeline["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [1], "tokens": [bos]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(files.config | config))
    shutil.copy(FIXTURES / template, folder / "chat_template.jinja")
    return str(folder)


def ids_of(parsed):
    return array("I", parsed.content).tolist()


def encode(**fields):
    return json.dumps({"model": MODEL, **fields}).encode()


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(value, kind="text", **fields):
    return {"type": kind, "text": value, **fields}


def call(call_id, arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}, "id": call_id}


def _calls(*arguments):
    return says("assistant", None, tool_calls=[call(f"c{n}", a) for n, a in enumerate(arguments)])


USER = says("user", "Hi   42")
SCHEMA = {"properties": {"z": {"description": "<é&>"}, "a": {}}, "type": "object"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
_BILLING = "x-anthropic-billing-header: cch=1"
_CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}

_AGENT_TURNS = [
    [says("system", "Use tools."), says("user", "Weather in 東京?")],
    [_calls('{"z":"東京","a":2}'), says("tool", '{"low": 3}', tool_call_id="c0")],
    [says("assistant", "3 °C.", reasoning_content="Read it."), says("user", "And  2 more?")],
    [_calls('{"a":1}', "{}"), *(says("tool", [text("ok")], tool_call_id=c) for c in ("c0", "c1"))],
    [says("assistant", "Mild.", tool_calls=[]), says("user", [text("Code:"), text("x = 1\n")])],
    [says("assistant", ""), says("user", "Thanks", name="ann")],
]
AGENT_CHAT = [
    {
        "messages": [message for turn in _AGENT_TURNS[: n + 1] for message in turn],
        "tools": TOOLS,
        "chat_template_kwargs": {"enable_thinking": False, "tone": "dry"},
    }
    for n in range(len(_AGENT_TURNS))
]

_CHATS = {
    **{f"agent_turn_{n}": body for n, body in enumerate(AGENT_CHAT)},
    "odd_tool": {
        "messages": [USER],
        "tools": [
            {"function": {"strict": True, "x": 1, "name": "f"}, "type": "function"},
            {"type": "function", "defer_loading": True, "function": {"name": "g"}},
        ],
    },
    "declined_tools": {"messages": [USER], "tools": TOOLS, "tool_choice": "none"},
    "bad_arguments": {"messages": [USER, _calls("", '{"a": ', "[1]", "null"), USER]},
    "effort": {"messages": [USER], "reasoning_effort": "high"},
    "no_effort": {"messages": [USER], "reasoning_effort": "none"},
    "unset_arguments": {
        "messages": [USER],
        "chat_template_kwargs": {"tone": "auto", "enable_thinking": None, "eos_token": "."},
    },
    "documents": {"messages": [USER], "documents": [{"title": "é", "text": "b"}]},
    "special_tokens": {"messages": [USER], "add_special_tokens": True},
    "continuation": {"messages": [USER, says("assistant", "One, ")], **_CONTINUE},
    "developer_first": {"messages": [says("developer", "D", name="n"), USER]},
    "developer_late": {"messages": [says("system", "S"), USER, says("developer", "D"), USER]},
    "billing": {"messages": [says("system", [text(_BILLING), text(f"{_BILLING}\nS")]), USER]},
    "parts": {"messages": [says("user", [text("a"), text(""), text("b", cache_control={})])]},
    "refusal": {
        "messages": [USER, says("assistant", [{"type": "refusal", "refusal": "No"}]), USER]
    },
    "truncated": {"messages": [USER], "truncate_prompt_tokens": 5},
    "truncated_right": {
        "messages": [USER],
        "truncate_prompt_tokens": 5,
        "truncation_side": "right",
    },
}
_RESPONSES = {
    "plain": {"input": "Hi   42", "instructions": "S", "reasoning": {"effort": "low"}},
    "agent": {
        "input": [
            says("developer", "D"),
            says("user", [text("a", "input_text"), text("b", "input_text")], type="message"),
            {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
            says("assistant", [text("Looking.", "output_text")], type="message"),
            {"type": "function_call", "call_id": "c0", "name": "f", "arguments": '{"z": 1}'},
            {"type": "custom_tool_call", "call_id": "c1", "name": "sh", "input": "ls é"},
            {"type": "function_call_output", "call_id": "c0", "output": "3"},
            {"type": "custom_tool_call_output", "call_id": "c1", "output": "none"},
            says("assistant", "Done."),
            USER,
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": SCHEMA, "strict": False},
            {"type": "custom", "name": "sh", "description": "Shell"},
            {
                "type": "namespace",
                "name": "n",
                "description": "N",
                "tools": [{"type": "function", "name": "g"}],
            },
        ],
    },
    "unfinished": {
        "input": [
            USER,
            says("assistant", [text("One, ", "output_text")], type="message", status="incomplete"),
        ]
    },
}
_MESSAGES = {
    "plain": {"system": "S", "messages": [USER], "output_config": {"effort": "high"}},
    "no_thinking": {"messages": [USER], "thinking": {"type": "disabled"}},
    "late_system": {"system": "S", "messages": [USER, says("system", "T"), USER]},
    "agent": {
        "system": [text(_BILLING), text("S", cache_control={"type": "ephemeral"}), text("T")],
        "messages": [
            says("user", [text("a"), text("b")]),
            says(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    text("Looking."),
                    {"type": "tool_use", "id": "c0", "name": "f", "input": {"z": "é"}},
                    {"type": "tool_use", "id": "c1", "name": "f", "input": {}},
                ],
            ),
            says(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "c0", "content": "3"},
                    {"type": "tool_result", "tool_use_id": "c1", "content": [text("x"), text("y")]},
                    text("Go on."),
                ],
            ),
        ],
        "tools": [{"name": "f", "input_schema": {"properties": {}}}],
    },
    "tool_changes": {
        "messages": [
            USER,
            says(
                "system",
                [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}],
            ),
            USER,
        ],
        "tools": [{"name": name, "input_schema": SCHEMA} for name in "fg"],
    },
}
_WITH_PARTS = ("agent_turn_5", "continuation", "developer_late", "billing", "parts", "refusal")

# By name: the template, the path and the body.
CASES = {
    **{f"chat/{name}": ("strings.jinja", CHAT, body) for name, body in _CHATS.items()},
    **{f"parts/{name}": ("parts.jinja", CHAT, _CHATS[name]) for name in _WITH_PARTS},
    **{f"responses/{n}": ("strings.jinja", RESPONSES, body) for n, body in _RESPONSES.items()},
    **{
        f"messages/{name}": ("strings.jinja", MESSAGES, {**body, "max_tokens": 1})
        for name, body in _MESSAGES.items()
    },
    "completions/plain": ("strings.jinja", COMPLETIONS, {"prompt": "a   42"}),
    "completions/bare": (
        "strings.jinja",
        COMPLETIONS,
        {"prompt": "a", "add_special_tokens": False},
    ),
}
