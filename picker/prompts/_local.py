"""Tokens made in this process, from a model's tokenizer and chat template."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Final

import jinja2
import tokenizers

from picker._errors import InputError
from picker.prompts._encoder import Encoder, NotQuickError
from picker.prompts._files import TokenizerFiles
from picker.prompts._media import split_at_marks
from picker.prompts._pipelines import build_pipelines
from picker.prompts._prompt import ChatPrompt, TextPrompt
from picker.prompts._reading import Reading
from picker.prompts._request import TOKEN_BYTES, Request
from picker.prompts._sandbox import MAX_RENDER_S, parse
from picker.prompts._template import ChatTemplate, RenderError, RenderLimitError

# Cutting text can change the last few tokens before the cut, so read this many past the limit.
_CUT_MARGIN_TOKENS: Final = 64
_TYPICAL_CHARS_PER_TOKEN: Final = 5
_QUICK_RENDER_S: Final = 0.003

_LazyEncoder = Callable[[], Encoder]


class LocalTokenizer:
    """One way in which a server may run a model's files. Safe to share between threads."""

    def __init__(
        self,
        variant: str,
        encoder: _LazyEncoder,
        template: ChatTemplate | None,
        other_format: bool = False,
    ) -> None:
        self.variant = variant
        self.template = template
        self._encoder = encoder
        self._other_format = other_format

    def read(
        self, request: Request, max_tokens: int | None = None, *, quickly: bool = False
    ) -> Reading:
        """Raises `RenderError` for a prompt that the template or the tokenizer refuses.

        `quickly` raises `NotQuickError` for one that would take more than a moment.
        """
        prompt = request.prompt
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        text, tail = (
            (prompt.text, b"") if isinstance(prompt, TextPrompt) else self._render(prompt, quickly)
        )
        encode = partial(
            self._encoder().encode,
            add_special_tokens=prompt.add_special_tokens,
            salt=request.facts.salt,
            quickly=quickly,
        )
        if max_tokens is not None and request.keep_tokens is None:
            wanted = max_tokens + _CUT_MARGIN_TOKENS
            chars = wanted * _TYPICAL_CHARS_PER_TOKEN
            while chars < len(text):
                ids = encode(text[:chars])
                if (tokens := len(ids) // TOKEN_BYTES) >= wanted:
                    estimate = tokens * len(text) // chars + len(tail) // TOKEN_BYTES
                    return request.reading("local", ids, max_tokens, prompt_tokens=estimate)
                chars *= 2
        return request.reading("local", encode(text), max_tokens, tail=tail)

    def _render(self, prompt: ChatPrompt, quickly: bool) -> tuple[str, bytes]:
        if self.template is None:
            raise RenderError
        max_s = _QUICK_RENDER_S if quickly else MAX_RENDER_S
        try:
            text = self.template.render(prompt, other_format=self._other_format, max_s=max_s)
        except RenderLimitError:
            if quickly:
                raise NotQuickError from None
            raise
        return split_at_marks(text) if prompt.has_media() else (text, b"")


def build_tokenizers(name: str, files: TokenizerFiles) -> tuple[LocalTokenizer, ...]:
    """Every variant, the likeliest first. This runs the template, so it must be a trusted one."""
    pipelines = check_files(name, files)
    try:
        template = ChatTemplate(files.templates, files.special_tokens) if files.templates else None
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template of {name} does not compile: {error}") from None
    return tuple(_variants(pipelines, template))


def check_files(name: str, files: TokenizerFiles) -> dict[str, _LazyEncoder]:
    """Raises `InputError` for files that cannot work, without running the template."""
    # The worker pool costs more CPU than it saves, and we spread requests over threads ourselves.
    tokenizers.set_max_threads(1)
    try:
        for source in files.templates.values():
            parse(source)
        pipelines = {name: _lazy_encoder(p) for name, p in build_pipelines(files).items()}
        next(iter(pipelines.values()))()
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template of {name} does not parse: {error}") from None
    except (OSError, ValueError, TypeError, KeyError, RenderError) as error:
        raise InputError(f"tokenizer {name} cannot be loaded: {error}") from None
    return pipelines


def _lazy_encoder(pipeline: tokenizers.Tokenizer) -> _LazyEncoder:
    # Compiling is slow and takes memory, and most pods match the first pipeline.
    return cache(lambda: Encoder(pipeline.compile()))


def _variants(
    pipelines: dict[str, _LazyEncoder], template: ChatTemplate | None
) -> Iterator[LocalTokenizer]:
    for name, encoder in pipelines.items():
        yield LocalTokenizer(name, encoder, template)
        if template is not None:
            yield LocalTokenizer(f"{name}, other content format", encoder, template, True)
