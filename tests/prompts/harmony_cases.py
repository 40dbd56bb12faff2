"""Random conversations with all that Harmony treats apart, as a path and a body's fields."""

from random import Random

from tests.prompts.cases import CHAT, MESSAGES, RESPONSES, call, says, text

_TEXTS = ["Hi   42", "One. ", "Two.\n", "naïve 東京", "a <|end|> b<|start|>", "x<|y", " lead"]
_SCHEMAS = [
    {"type": "object", "properties": {}},
    {
        "type": "object",
        "properties": {
            "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
            "days": {"type": "array", "items": {"type": "integer"}, "description": "Which <|end|>"},
            "at": {"oneOf": [{"type": "string"}, {"type": "number", "description": "Unix"}]},
        },
        "required": ["days"],
    },
]


def conversations(count, *, tools):
    rng = Random(1)
    return [rng.choice([_chat, _chat, _responses, _messages])(rng, tools) for _ in range(count)]


def _content(rng, kind="text"):
    return rng.choice([rng.choice(_TEXTS), [text(each, kind) for each in rng.sample(_TEXTS, 2)]])


def _function(rng):
    return {"name": "f", "description": rng.choice(_TEXTS), "parameters": rng.choice(_SCHEMAS)}


def _chat(rng, tools):
    messages = [says(rng.choice(["system", "developer", "user"]), _content(rng))]
    for turn in range(rng.randint(0, 3)):
        thought = rng.choice([{}, {"reasoning": "Hm."}, {"reasoning_content": "So."}])
        if rng.random() < 0.5:
            calls = [call(f"c{turn}", '{"a": 1}')]
            messages += [
                says("assistant", rng.choice([None, "Wait."]), tool_calls=calls, **thought),
                says("tool", _content(rng), tool_call_id=f"c{turn}"),
            ]
        else:
            messages += [
                says("assistant", rng.choice(["", _content(rng)]), **thought),
                says(rng.choice(["user", "user", "system"]), _content(rng)),
            ]
    fields = {"messages": messages, "reasoning_effort": rng.choice([None, "low", "high"])}
    if tools and rng.random() < 0.6:
        fields["tools"] = [{"type": "function", "function": _function(rng)}]
    return CHAT, fields


def _responses(rng, tools):
    items = [says(rng.choice(["developer", "user"]), _content(rng, "input_text"))]
    for turn in range(rng.randint(0, 3)):
        if rng.random() < 0.5:
            thought = [text("Hm.", "reasoning_text")]
            items.append({"type": "reasoning", "id": f"r{turn}", "summary": [], "content": thought})
        if rng.random() < 0.5:
            items += [
                {"type": "function_call", "call_id": f"c{turn}", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": f"c{turn}", "output": "3"},
            ]
        else:
            items += [says("assistant", rng.choice(_TEXTS)), says("user", rng.choice(_TEXTS))]
    fields = {"input": items, "instructions": rng.choice([None, "Be brief."])}
    if tools and rng.random() < 0.6:
        fields["tools"] = [{"type": "function", **_function(rng)}]
    return RESPONSES, fields


def _messages(rng, tools):
    use = {"type": "tool_use", "id": "c0", "name": "f", "input": {"a": "é"}}
    turns = [
        says("user", _content(rng)),
        says("assistant", [{"type": "thinking", "thinking": "Hm."}, text("Wait."), use]),
        says("user", [{"type": "tool_result", "tool_use_id": "c0", "content": "3"}]),
    ]
    fields = {"system": "Be brief.", "messages": turns[: rng.choice([1, 3])], "max_tokens": 1}
    if tools and rng.random() < 0.6:
        fields["tools"] = [{"name": "f", "input_schema": rng.choice(_SCHEMAS)}]
    return MESSAGES, fields
