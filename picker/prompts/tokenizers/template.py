"""A model's chat template, rendered as vLLM and transformers render it."""

from collections.abc import Mapping
from typing import Any, Final

from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from picker.prompts.apis import ChatPrompt, Message, with_marks
from picker.prompts.request import LARGE
from picker.prompts.tokenizers.content_format import loops_over_content
from picker.prompts.tokenizers.conversation import to_definition, to_turn, without_developer
from picker.prompts.tokenizers.sandbox import LimitedTemplate, RenderError, RenderLimitError, parse

# Marks where the final message ends. The space shows whether the template trims that message.
_END_MARK: Final = "CONTINUE_FINAL_MESSAGE_TAG "


class _Compiled:
    def __init__(self, source: str) -> None:
        self.template = LimitedTemplate(source)
        self.wants_parts = loops_over_content(parse(source))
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

    def render(
        self, prompt: ChatPrompt, *, other_format: bool = False, max_s: float = LARGE.render_s
    ) -> str:
        """`other_format` is for a pod whose flags override the detected content format.

        Each media item comes out as a mark, for `split_at_marks`.
        """
        try:
            return self._render(self._adapted(prompt), other_format, max_s)
        except RenderLimitError:
            raise
        except Exception:
            raise RenderError from None

    def _render(self, prompt: ChatPrompt, other_format: bool, max_s: float) -> str:
        tools = None if prompt.tools is None else [to_definition(tool) for tool in prompt.tools]
        variables: dict[str, Any] = {**self._special_tokens, "tools": tools, "documents": None}
        variables |= prompt.template_arguments()
        compiled = self._plain if variables["tools"] is None else self._for_tools
        wants_parts = compiled.wants_parts != other_format
        if prompt.has_media():
            prompt = with_marks(prompt, in_place=wants_parts)
        turns = [to_turn(message, prompt.api, wants_parts) for message in prompt.messages]
        if not compiled.knows_developer and any(turn["role"] == "developer" for turn in turns):
            turns = without_developer(turns)
        if prompt.continue_final_message:
            if prompt.add_generation_prompt:
                raise RenderError
            last = turns[-1]
            if isinstance(last["content"], str):
                last["content"] += _END_MARK
            else:
                [part for part in last["content"] if "text" in part][-1]["text"] += _END_MARK
        variables |= {"messages": turns, "add_generation_prompt": prompt.add_generation_prompt}
        text = compiled.template.render(variables, max_s)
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
