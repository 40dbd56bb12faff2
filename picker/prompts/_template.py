"""A model's chat template, rendered as vLLM and transformers render it."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from picker.prompts._content_format import loops_over_content
from picker.prompts._conversation import Turn, to_definition, to_turn, without_developer
from picker.prompts._prompt import ChatPrompt, Message

# Marks where the final message ends. The space shows whether the template trims that message.
_END_MARK: Final = "CONTINUE_FINAL_MESSAGE_TAG "


class RenderError(Exception):
    """The template cannot render this prompt. It has no message: the cause may quote the prompt."""


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def check_syntax(source: str) -> None:
    """Raises `jinja2.TemplateSyntaxError`. Unlike compiling, this evaluates nothing."""
    _ENVIRONMENT.parse(source)


class _Compiled:
    def __init__(self, source: str) -> None:
        self.template = _ENVIRONMENT.from_string(source)
        self.wants_parts = loops_over_content(_ENVIRONMENT.parse(source))
        self.knows_developer = "'developer'" in source or '"developer"' in source


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` holds the template named `default`, and `tool_use` if the model has one."""
        self._plain = _Compiled(sources["default"])
        self._for_tools = _Compiled(sources["tool_use"]) if "tool_use" in sources else self._plain
        self._special_tokens = dict(special_tokens)
        self.reads_clock = any("strftime_now" in source for source in sources.values())
        # vLLM adapts /v1/messages to the template by the same two experiments.
        self._system_first_only = not all(map(_takes_late_system_message, sources.values()))
        self._effort_when_disabled = "none" if self._tells_no_effort_apart() else "low"

    def render(self, prompt: ChatPrompt, *, other_format: bool = False) -> str:
        """`other_format` is for a pod whose flags override the detected content format."""
        try:
            return self._render(self._adapted(prompt), other_format)
        except Exception:
            raise RenderError from None

    def _render(self, prompt: ChatPrompt, other_format: bool) -> str:
        tools = None if prompt.tools is None else [to_definition(tool) for tool in prompt.tools]
        variables = {**self._special_tokens, "tools": tools, "documents": None}
        variables |= prompt.template_arguments()
        compiled = self._plain if variables["tools"] is None else self._for_tools
        wants_parts = compiled.wants_parts != other_format
        turns = [to_turn(message, prompt.api, wants_parts) for message in prompt.messages]
        if not compiled.knows_developer and any(turn["role"] == "developer" for turn in turns):
            turns = without_developer(turns)
        if prompt.continue_final_message:
            if prompt.add_generation_prompt:
                raise RenderError
            _mark_end(turns[-1])
        text = compiled.template.render(
            variables, messages=turns, add_generation_prompt=prompt.add_generation_prompt
        )
        if not prompt.continue_final_message:
            return text
        end = text.rindex(_END_MARK.strip())
        return text[:end] if text.startswith(_END_MARK, end) else text[:end].rstrip()

    def _adapted(self, prompt: ChatPrompt) -> ChatPrompt:
        if prompt.api != "messages":
            return prompt
        if prompt.reasoning_effort == "none":
            prompt = replace(prompt, reasoning_effort=self._effort_when_disabled)
        if self._system_first_only:
            rules = "".join(str(m.content) for m in prompt.messages if m.role == "system")
            others = [message for message in prompt.messages if message.role != "system"]
            if rules:
                prompt = replace(prompt, messages=[Message("system", rules), *others])
        return prompt

    def _tells_no_effort_apart(self) -> bool:
        def text_at(effort: str) -> str | None:
            messages = [Message("user", "Hi")]
            try:
                return self.render(
                    ChatPrompt(api="chat", messages=messages, reasoning_effort=effort)
                )
            except RenderError:
                return None

        others = [text_at(effort) for effort in ("low", "medium", "high", "xhigh", "max")]
        return text_at("none") not in (None, *others)


def _takes_late_system_message(source: str) -> bool:
    # vLLM tries this without the special tokens, helpers and `generation` tag of a real render,
    # so a template that needs one of them fails too.
    bare = ImmutableSandboxedEnvironment(extensions=[loopcontrols])
    turns = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
    try:
        bare.from_string(source).render(messages=turns, add_generation_prompt=False)
    except Exception:
        return False
    return True


def _mark_end(turn: Turn) -> None:
    if isinstance(turn["content"], str):
        turn["content"] += _END_MARK
    else:
        [part for part in turn["content"] if "text" in part][-1]["text"] += _END_MARK
