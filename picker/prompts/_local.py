"""Tokens made in this process, from a model's tokenizer and chat template."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Final

import jinja2
import numpy as np
import tokenizers

from picker._errors import InputError
from picker.prompts._files import TokenizerFiles
from picker.prompts._pipelines import build_pipelines
from picker.prompts._prompt import ChatPrompt, TextPrompt
from picker.prompts._reading import Reading
from picker.prompts._request import Request
from picker.prompts._template import ChatTemplate, RenderError, check_syntax

# Cutting text can change the last few tokens before the cut, so read this many past the limit.
_CUT_MARGIN_TOKENS: Final = 64
_TYPICAL_CHARS_PER_TOKEN: Final = 5

_Compile = Callable[[], tokenizers.CompiledTokenizer]


class LocalTokenizer:
    """One way in which a server may run a model's files. Safe to share between threads."""

    def __init__(
        self,
        variant: str,
        compiled: _Compile,
        template: ChatTemplate | None,
        other_format: bool = False,
    ) -> None:
        self.variant = variant
        self.template = template
        self._compiled = compiled
        self._other_format = other_format

    def read(self, request: Request, max_tokens: int | None = None) -> Reading:
        """Raises `RenderError` for a prompt that the template or the tokenizer refuses."""
        prompt = request.prompt
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        if isinstance(prompt, TextPrompt):
            text = prompt.text
        elif self.template is None:
            raise RenderError
        else:
            text = self.template.render(prompt, other_format=self._other_format)
        leading = max_tokens if request.keep_tokens is None else None
        encoding, chars = self._encode_leading(text, prompt.add_special_tokens, leading)
        ids = np.from_dlpack(encoding.ids_dlpack).astype(np.uint32).tobytes()
        estimate = len(encoding) * len(text) // chars if chars < len(text) else None
        return request.reading("local", ids, max_tokens, prompt_tokens=estimate)

    def _encode_leading(
        self, text: str, add_special_tokens: bool, tokens: int | None
    ) -> tuple[tokenizers.Encoding, int]:
        """Enough of the text to give that many tokens, and how many characters it took."""
        if tokens is not None:
            tokens += _CUT_MARGIN_TOKENS
            chars = tokens * _TYPICAL_CHARS_PER_TOKEN
            while chars < len(text):
                encoding = self._encode(text[:chars], add_special_tokens)
                if len(encoding) >= tokens:
                    return encoding, chars
                chars *= 2
        return self._encode(text, add_special_tokens), len(text)

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            return self._compiled().encode(text, add_special_tokens=add_special_tokens)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is not an `Exception`.
            raise RenderError from None


def build_tokenizers(name: str, files: TokenizerFiles) -> tuple[LocalTokenizer, ...]:
    """Every variant, the likeliest first. This runs the template, so it must be a trusted one."""
    pipelines = check_files(name, files)
    try:
        template = ChatTemplate(files.templates, files.special_tokens) if files.templates else None
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template of {name} does not compile: {error}") from None
    return tuple(_variants(pipelines, template))


def check_files(name: str, files: TokenizerFiles) -> dict[str, _Compile]:
    """Raises `InputError` for files that cannot work, without running the template."""
    # The worker pool costs more CPU than it saves, and we spread requests over threads ourselves.
    tokenizers.set_max_threads(1)
    try:
        for source in files.templates.values():
            check_syntax(source)
        # Compiling is slow and takes memory, and most pods match the first pipeline.
        pipelines = {name: cache(p.compile) for name, p in build_pipelines(files).items()}
        next(iter(pipelines.values()))()
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template of {name} does not parse: {error}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"tokenizer {name} cannot be loaded: {error}") from None
    return dict(pipelines)


def _variants(
    pipelines: dict[str, _Compile], template: ChatTemplate | None
) -> Iterator[LocalTokenizer]:
    for name, compiled in pipelines.items():
        yield LocalTokenizer(name, compiled, template)
        if template is not None:
            yield LocalTokenizer(f"{name}, other content format", compiled, template, True)
