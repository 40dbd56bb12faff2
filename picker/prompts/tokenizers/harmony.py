"""Harmony, the chat format of gpt-oss, which vLLM renders in code and not with a template.

A message is a fixed frame around its text. The frames are written here, so that the text goes
through our `Encoder`, with its cache and its bounds. Tool definitions are the intricate part, and
OpenAI's own library writes those.

Every prompt holds the date. While ours differs from the pod's, as in another time zone or with
VLLM_SYSTEM_START_DATE, the probes fail, and chats go to a render route or are matched as text. The
built-in browser and Python tools are not rendered.
"""

import base64
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Final

import msgspec

from picker.prompts.apis import ChatPrompt, Message, Tool
from picker.prompts.request import LARGE
from picker.prompts.tokenizers.sandbox import RenderError, RenderLimitError

if TYPE_CHECKING:
    from openai_harmony import HarmonyEncoding

# Stands where Harmony ends one piece of text and starts another, so that no token spans the two.
# No prompt holds this token, and its id is taken out after encoding.
BREAK: Final = "<|return|>"
SPECIAL_TOKENS: Final = frozenset(
    {"<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", BREAK}
)

_SYSTEM: Final = (
    "You are ChatGPT, a large language model trained by OpenAI.\n"
    "Knowledge cutoff: 2024-06\nCurrent date: {today}\n\nReasoning: {effort}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
_SYSTEM_TOOLS_LINE: Final = "\nCalls to these tools must go to the commentary channel: 'functions'."
_INSTRUCTING_ROLES: Final = ("system", "developer")
_SPECIAL_START = re.compile(r"<\|(?=[a-z]\w{0,30}\|>)")

# The library cannot be interrupted, so its time is judged beforehand. It grows with the square of
# a word's length.
_TOOLS_S_PER_BYTE: Final = 1e-6
_LONG_WORD = re.compile(rb"(?<![^ ])[^ ]{4096}|(?<! ) {4096}")
_loading = threading.Lock()


class HarmonyTemplate:
    """Renders a chat as vLLM does for gpt-oss. It stands in for a `ChatTemplate`."""

    reads_clock = True

    def __init__(self, tokenizer_path: str) -> None:
        self._library = _load_library(tokenizer_path)

    def render(
        self, prompt: ChatPrompt, *, other_format: bool = False, max_s: float = LARGE.render_s
    ) -> str:
        """Raises `RenderError`.

        vLLM 0.32 runs a fork of the library, which puts a tool result's recipient after its
        channel. `other_format` puts it first, as OpenAI's does.
        """
        effort = prompt.reasoning_effort or "medium"
        if effort not in ("low", "medium", "high") or prompt.has_media():
            raise RenderError
        messages, sections = prompt.messages, []
        if messages[0].role in _INSTRUCTING_ROLES:
            instructions, messages = "".join(_texts(messages[0])), messages[1:]
            sections += [f"# Instructions\n\n{instructions}"] if instructions else []
        system = _SYSTEM.format(today=date.today(), effort=effort)
        if prompt.tools:
            system += _SYSTEM_TOOLS_LINE
            sections.append(self._tools_section(prompt.tools, max_s))
        frames = [_frame("system", system)]
        frames += [_frame("developer", "\n\n".join(sections))] if sections else []
        frames += _conversation(messages, prompt.api == "responses", other_format)
        return "".join([*frames, "<|start|>assistant"])

    def _tools_section(self, tools: list[Tool], max_s: float) -> str:
        if self._library is None:
            raise RenderError
        import openai_harmony as harmony

        functions = [tool.function for tool in tools]
        written = msgspec.json.format(msgspec.json.encode(functions), indent=0)
        if len(written) * _TOOLS_S_PER_BYTE > max_s or _LONG_WORD.search(written):
            raise RenderLimitError
        try:
            content = harmony.DeveloperContent.new().with_function_tools(
                [
                    harmony.ToolDescription.new(each.name, each.description or "", each.parameters)
                    for each in functions
                ]
            )
            message = harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)
            text: str = self._library.decode(self._library.render(message))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is not an `Exception`.
            raise RenderError from None
        return text.partition("<|message|>")[2].removesuffix("<|end|>")


def _conversation(messages: list[Message], is_responses: bool, other_format: bool) -> list[str]:
    called = {call.id: call.function.name for m in messages for call in m.tool_calls or ()}
    frames = [each for m in messages for each in _frames_of(m, called, is_responses, other_format)]
    # Reasoning is dropped once a final answer has followed it.
    answered = max((at for at, (kind, _) in enumerate(frames) if kind == "final"), default=-1)
    return [text for at, (kind, text) in enumerate(frames) if kind != "analysis" or at > answered]


def _frames_of(
    message: Message, called: dict[str, str], is_responses: bool, other_format: bool
) -> Iterator[tuple[str | None, str]]:
    """Each of the message's frames, with its channel. `called` has each call's function."""

    def said(channel: str, *texts: str) -> tuple[str, str]:
        return channel, _frame(f"assistant<|channel|>{channel}", *texts)

    role, texts, calls = message.role, _texts(message), message.tool_calls or ()
    if role == "user":
        yield None, _frame(role, *texts)
    elif role in _INSTRUCTING_ROLES:
        if any(texts) or (texts and not is_responses):
            yield None, _frame("developer", "# Instructions\n\n" + "".join(texts))
    elif role == "tool":
        name = _plain(called.get(message.tool_call_id or "", ""))
        channel, recipient = "<|channel|>commentary", " to=assistant"
        address = recipient + channel if other_format else channel + recipient
        yield None, _frame(f"functions.{name}{address}", "".join(texts))
    elif role == "assistant":
        is_preamble = bool(calls) and not is_responses
        if is_preamble and any(texts):
            yield said("commentary", "".join(texts))
        if message.reasoning:
            yield said("analysis", message.reasoning)
        if texts and not is_preamble and (texts[0] or is_responses):
            yield said("final", *texts)
        for call in calls:
            name, arguments = _plain(call.function.name), call.function.arguments or ""
            if not isinstance(arguments, str):
                raise RenderError
            header = f"assistant to=functions.{name}<|channel|>commentary json"
            yield None, _frame(header, arguments, end="<|call|>")
    else:
        raise RenderError


def _texts(message: Message) -> list[str]:
    parts = [message.content] if isinstance(message.content, str) else message.content or []
    return [part if isinstance(part, str) else str(part.get("text") or "") for part in parts]


def _frame(header: str, *texts: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{BREAK.join(map(_plain, texts))}{end}"


def _plain(text: str) -> str:
    """A client's `<|end|>` is ordinary text in Harmony. A break in it keeps it so."""
    return _SPECIAL_START.sub(f"<|{BREAK}", text) if "<|" in text else text


def _load_library(tokenizer_path: str) -> "HarmonyEncoding | None":
    """OpenAI's renderer, or None if the model's vocabulary is not the one that it insists on.

    It would download its vocabulary unless given a folder, so we write one from the model's own.
    """
    import openai_harmony as harmony

    try:
        with _loading, tempfile.TemporaryDirectory(prefix="picker-harmony-") as folder:
            Path(folder, "o200k_base.tiktoken").write_bytes(_tiktoken_file(tokenizer_path))
            os.environ["TIKTOKEN_ENCODINGS_BASE"] = folder  # Left set: it must never download.
            return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    except (OSError, ValueError, KeyError, AttributeError, RuntimeError):
        return None


def _tiktoken_file(tokenizer_path: str) -> bytes:
    """One line for each ordinary token: its bytes in base64, and its id."""
    # A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 up.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    to_bytes = dict(enumerate((byte for byte in range(256) if byte not in printable), start=256))
    pipeline = json.loads(Path(tokenizer_path).read_bytes())
    special = {token["id"] for token in pipeline["added_tokens"]}
    return b"".join(
        b"%b %d\n" % (base64.b64encode(token.translate(to_bytes).encode("latin-1")), token_id)
        for token, token_id in sorted(pipeline["model"]["vocab"].items(), key=lambda e: e[1])
        if token_id not in special
    )
