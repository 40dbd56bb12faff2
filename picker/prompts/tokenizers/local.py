"""Tokens made in this process, from a model's tokenizer and chat template."""

from collections.abc import Callable
from functools import cache, partial
from typing import Final

import jinja2
import numpy as np
import tokenizers

from picker.errors import InputError
from picker.prompts.apis import ChatPrompt, TextPrompt, split_at_marks
from picker.prompts.request import (
    LARGE,
    MAX_TOKENS,
    TOKEN_BYTES,
    DecodedRequest,
    ParsedRequest,
    TooMuchWorkError,
    WorkLimits,
)
from picker.prompts.tokenizers.encoder import Encoder
from picker.prompts.tokenizers.files import TokenizerFiles
from picker.prompts.tokenizers.harmony import BREAK, SPECIAL_TOKENS, HarmonyTemplate
from picker.prompts.tokenizers.pipelines import build_pipelines
from picker.prompts.tokenizers.sandbox import RenderError, RenderLimitError, parse
from picker.prompts.tokenizers.template import ChatTemplate

# Cutting text can change the last few tokens before the cut, so read this many past the limit.
_CUT_MARGIN_TOKENS: Final = 64
_TYPICAL_BYTES_PER_TOKEN: Final = 5
_MAX_BYTES_PER_CHAR: Final = 4
# About a million tokens of prose. Text with no spaces takes the tokenizer 50 times its size.
MAX_TOKENIZED_BYTES: Final = 4 << 20

_LazyEncoder = Callable[[], Encoder]


class LocalTokenizer:
    """One way in which a server may run a model's files. Safe to share between threads."""

    def __init__(
        self,
        name: str,
        encoder: _LazyEncoder,
        template: ChatTemplate | HarmonyTemplate | None,
        other_format: bool,
    ) -> None:
        self.variant = f"{name}, other content format" if other_format else name
        self.template = template
        self._encoder = encoder
        self._other_format = other_format

    def read(
        self, request: DecodedRequest, max_tokens: int = MAX_TOKENS, limits: WorkLimits = LARGE
    ) -> ParsedRequest:
        """The prompt's leading `max_tokens`. Little more than that is tokenised.

        Raises `RenderError` for a prompt that the template or the tokenizer refuses, and
        `TooMuchWorkError` for one that takes more than `limits`.
        """
        prompt = request.prompt
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        text, tail = (
            (prompt.text, b"") if isinstance(prompt, TextPrompt) else self._render(prompt, limits)
        )
        encode: Callable[[str], bytes] = partial(
            self._encoder().encode,
            add_special_tokens=prompt.add_special_tokens,
            salt=request.facts.salt,
            limits=limits,
        )
        if isinstance(self.template, HarmonyTemplate) and isinstance(prompt, ChatPrompt):
            encode = partial(_without_breaks, encode, self._encoder().added_ids[BREAK])
        keep = request.keep_tokens
        from_end = keep is not None and request.keep_tail
        ids, chars = _encode_enough(encode, text, keep or max_tokens, from_end)
        if chars == len(text):
            return request.with_tokens("local", ids, max_tokens, tail=tail)
        estimate = (len(ids) * len(text) // chars + len(tail)) // TOKEN_BYTES
        margin = _CUT_MARGIN_TOKENS * TOKEN_BYTES
        ids = ids[margin:] if from_end else ids[:-margin]
        return request.with_tokens(
            "local", ids, max_tokens, prompt_tokens=min(estimate, keep or estimate)
        )

    def _render(self, prompt: ChatPrompt, limits: WorkLimits) -> tuple[str, bytes]:
        if self.template is None:
            raise RenderError
        try:
            text = self.template.render(
                prompt, other_format=self._other_format, max_s=limits.render_s
            )
        except RenderLimitError:
            if limits is not LARGE:
                raise TooMuchWorkError from None
            raise
        return split_at_marks(text) if prompt.has_media() else (text, b"")


def _without_breaks(encode: Callable[[str], bytes], break_id: int, text: str) -> bytes:
    ids = np.frombuffer(encode(text), np.uint32)
    return bytes(ids[ids != break_id].data)


def _encode_enough(
    encode: Callable[[str], bytes], text: str, tokens: int, from_end: bool
) -> tuple[bytes, int]:
    """The ids of one end of the text, and how many characters they cover.

    The part doubles until it holds `tokens` and a margin, or is `MAX_TOKENIZED_BYTES` long.
    """
    tokens += _CUT_MARGIN_TOKENS
    size = tokens * _TYPICAL_BYTES_PER_TOKEN
    while True:
        part = _cut(text, min(size, MAX_TOKENIZED_BYTES), from_end)
        ids = encode(part)
        if (
            len(part) == len(text)
            or len(ids) >= tokens * TOKEN_BYTES
            or size >= MAX_TOKENIZED_BYTES
        ):
            return ids, len(part)
        size *= 2


def _cut(text: str, size: int, from_end: bool) -> str:
    """The whole characters in the first or last `size` bytes of the text's UTF-8."""
    if len(text) * _MAX_BYTES_PER_CHAR <= size:
        return text
    end = slice(-size, None) if from_end else slice(size)
    if text.isascii():
        return text[end]
    # A lone surrogate becomes one byte, so the count of characters stays right.
    chars = len(text[end].encode(errors="replace")[end].decode(errors="ignore"))
    return text[-chars:] if from_end else text[:chars]


def build_tokenizers(name: str, files: TokenizerFiles) -> tuple[LocalTokenizer, ...]:
    """Every variant, the likeliest first. This runs the template, so it must be a trusted one."""
    pipelines = check_files(name, files)
    try:
        template = ChatTemplate(files.templates, files.special_tokens) if files.templates else None
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template of {name} does not compile: {error}") from None
    variants = [
        LocalTokenizer(pipeline, encoder, template, other_format)
        for pipeline, encoder in pipelines.items()
        for other_format in ((False, True) if template else (False,))
    ]
    if next(iter(pipelines.values()))().added_ids.keys() >= SPECIAL_TOKENS:
        harmony = HarmonyTemplate(files.tokenizer_path)
        variants[:0] = [
            LocalTokenizer(f"{pipeline}, Harmony", encoder, harmony, other_format)
            for pipeline, encoder in pipelines.items()
            for other_format in (False, True)
        ]
    return tuple(variants)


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
