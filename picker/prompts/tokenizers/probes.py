"""Small requests whose tokens show which kinds of prompt we tokenise exactly as a pod does."""

from collections.abc import Sequence
from typing import Any, Final

import msgspec
from msgspec import Struct

from picker.prompts.apis import ChatPrompt, TextPrompt
from picker.prompts.request import DecodedRequest, decode_request
from picker.prompts.tokenizers.local import LocalTokenizer
from picker.prompts.tokenizers.sandbox import RenderError

_DIGITS_AND_SPACES: Final = "  Pay   42 now\r\n\n  1. 3.14159 or 1,234,567\t\t2024-12  7  "
_CODE: Final = (
    "def f(x_1):\n    return {'a': x_1**2}  # I'LL don't\n\n\n</p>\n/HTTPServer camelCase"
)
_NON_ASCII: Final = "naïve cafe\u0301 ﬁ 東京 مرحبا नमस्ते 👩\u200d👧 ½ ٣٤\u00a0x"
_SCHEMA: Final = {
    "type": "object",
    "properties": {
        "town": {"type": "string", "description": "Zürich <&> 東京"},
        "days": {"type": "integer", "description": "How far ahead"},
    },
    "required": ["town"],
}
_FUNCTION: Final = {"name": "weather", "description": "It's in °C", "parameters": _SCHEMA}
_TOOLS: Final = [{"type": "function", "function": _FUNCTION}]
_CALL_ID: Final = "call00001"  # Mistral's templates insist on nine letters or digits.
_CALL: Final = {"name": "weather", "arguments": '{"town":"Zürich","days":2}'}


def kinds_of(prompt: TextPrompt | ChatPrompt) -> set[str]:
    """What must be proven before this prompt is tokenised locally."""
    if isinstance(prompt, TextPrompt):
        return {"completions"}
    kinds: set[str] = {"chat", prompt.api}
    if prompt.tools is not None:
        kinds.add("tools")
        if prompt.tools_declined:
            kinds.add("declined_tools")
    if prompt.template_kwargs or prompt.reasoning_effort:
        kinds.add("arguments")
    if prompt.documents:
        kinds.add("documents")
    if prompt.continue_final_message:
        kinds.add("continuation")
    if prompt.add_special_tokens and prompt.api == "chat":
        kinds.add("special_tokens")
    for message in prompt.messages:
        if isinstance(message.content, list):
            kinds.add("parts")
        if message.tool_calls or message.role == "tool":
            kinds.add("tool_calls")
        if message.reasoning is not None:
            kinds.add("reasoning")
        if message.role == "developer":
            kinds.add("developer")
    return kinds


def build_probes(model: str) -> list[tuple[str, DecodedRequest]]:
    """Each probe with the kind that it is evidence for."""

    def probe(kind: str, path: str, **fields: Any) -> tuple[str, DecodedRequest]:
        body = msgspec.json.encode({"model": model, **fields})
        return kind, decode_request("POST", path, None, body)

    def chat(kind: str, *messages: dict[str, Any], **fields: Any) -> tuple[str, DecodedRequest]:
        return probe(kind, "/v1/chat/completions", messages=messages, max_tokens=1, **fields)

    def says(role: str, content: Any, **fields: Any) -> dict[str, Any]:
        return {"role": role, "content": content, **fields}

    system, user = says("system", "Be brief. "), says("user", "Weather?")
    parts = [{"type": "text", "text": text} for text in ("One. ", "", "Two.")]
    calls = [{"id": _CALL_ID, "type": "function", "function": _CALL}]
    result = says("tool", '{"low": 3}', tool_call_id=_CALL_ID)
    thought = says("assistant", "Cold.", reasoning="It is winter.")
    # A null `tool_choice` renders the tools even on a pod that has no tool parser.
    tools: dict[str, Any] = {"tools": _TOOLS, "tool_choice": None}
    return [
        probe("completions", "/v1/completions", prompt=_DIGITS_AND_SPACES),
        probe("completions", "/v1/completions", prompt=f"{_CODE}\n{_NON_ASCII}"),
        chat("chat", says("user", _DIGITS_AND_SPACES + _NON_ASCII)),
        chat("chat", system, user, says("assistant", _CODE), says("user", _DIGITS_AND_SPACES)),
        chat("parts", says("user", parts)),
        chat("tools", system, user, **tools),
        chat("tools", user, **tools),
        chat("declined_tools", user, tools=_TOOLS, tool_choice="none"),
        chat("tool_calls", user, says("assistant", None, tool_calls=calls), result, **tools),
        chat("reasoning", user, thought, user, thought, add_generation_prompt=False),
        chat("arguments", user, reasoning_effort="low"),
        chat("arguments", user, chat_template_kwargs={"enable_thinking": False}),
        chat("documents", user, documents=[{"title": "Almanac", "text": "Snow."}]),
        chat("developer", system, says("developer", "Use °C."), user),
        chat("special_tokens", user, add_special_tokens=True),
        chat(
            "continuation",
            user,
            says("assistant", "It is "),
            add_generation_prompt=False,
            continue_final_message=True,
        ),
        probe("responses", "/v1/responses", instructions="Be brief.", input=[user]),
        probe("messages", "/v1/messages", system="Be brief.", messages=[user], max_tokens=1),
    ]


class Answer(Struct, frozen=True):
    """The ids that a pod gave for one probe."""

    kind: str
    probe: DecodedRequest
    ids: bytes


class Proof(Struct, frozen=True):
    """A local tokenizer, and the kinds of prompt on which it matches a pod or differs from it.

    A kind whose probes the pod refused is in neither set.
    """

    tokenizer: LocalTokenizer
    proven: frozenset[str]
    differing: frozenset[str]


def prove(variants: Sequence[LocalTokenizer], answers: Sequence[Answer]) -> Proof:
    """Finds the local variant that best matches one pod's answers."""
    kinds = frozenset(answer.kind for answer in answers)
    proofs = []
    for tokenizer in variants:
        differing = frozenset(a.kind for a in answers if not _matches(tokenizer, a))
        proofs.append(Proof(tokenizer, kinds - differing, differing))
        if not differing:
            break
    # Only the base kinds' probes hold the text that tells the pipelines apart.
    return max(proofs, key=lambda p: ("chat" in p.proven, "completions" in p.proven, len(p.proven)))


def _matches(tokenizer: LocalTokenizer, answer: Answer) -> bool:
    try:
        return tokenizer.read(answer.probe).content == answer.ids
    except (RenderError, ValueError):  # ValueError: this pipeline does not compile.
        return False
