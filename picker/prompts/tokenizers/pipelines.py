"""The pipelines that a server may build from one tokenizer.json.

transformers 5 takes only the vocabulary from that file and rebuilds the other steps from the
tokenizer's class. transformers 4 runs the file as it is, but adds BOS and EOS as the config says.
"""

import copy
from collections.abc import Mapping
from typing import Any, Final

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    normalizers,
    piece_normalizers,
    pre_tokenizers,
    processors,
)

from picker.prompts.tokenizers.files import TokenizerFiles

_GPT2_WORDS: Final = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2_WORDS: Final = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS: Final = ("single_word", "lstrip", "rstrip", "normalized", "special")


def build_pipelines(files: TokenizerFiles) -> dict[str, Tokenizer]:
    """By name, the likeliest first."""
    published = Tokenizer.from_file(files.tokenizer_path)
    published.padding = None
    published.truncation = None
    _add_configured_tokens(published, files.config)
    pipelines = {"rebuilt": _rebuilt(published, files.config), "published": published}
    pipelines["configured"] = _with_configured_ends(published, files)
    return {name: pipeline for name, pipeline in pipelines.items() if pipeline is not None}


def _add_configured_tokens(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    listed = config.get("added_tokens_decoder") or {}
    entries = [listed[token_id] for token_id in sorted(listed, key=int)]
    tokenizer.add_tokens(
        [AddedToken(e["content"], **{f: e[f] for f in _TOKEN_FLAGS if f in e}) for e in entries]
    )


def _rebuilt(published: Tokenizer, config: Mapping[str, Any]) -> Tokenizer | None:
    family = str(config.get("tokenizer_class")).removesuffix("Fast")
    byte_level = b'"byte_level":true' in published.model.__getstate__()
    prefix_space = config.get("add_prefix_space")
    tokenizer = copy.copy(published)
    if family in ("GPT2Tokenizer", "Qwen2Tokenizer") and byte_level:
        is_qwen = family == "Qwen2Tokenizer"
        tokenizer.normalizer = normalizers.NFC() if is_qwen else None
        tokenizer.piece_normalizer = piece_normalizers.PrefixSpace() if prefix_space else None
        words = Regex(_QWEN2_WORDS if is_qwen else _GPT2_WORDS)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(words)
    elif family == "LlamaTokenizer" and not byte_level:
        prepend = "always" if config.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.piece_normalizer = piece_normalizers.Metaspace(
            prepend="never" if prefix_space is False else prepend
        )
        tokenizer.pre_tokenizer = None
    else:
        return None
    return tokenizer


def _with_configured_ends(published: Tokenizer, files: TokenizerFiles) -> Tokenizer | None:
    if "add_bos_token" not in files.config and "add_eos_token" not in files.config:
        return None

    def end(name: str) -> list[dict[str, Any]]:
        text = files.special_tokens.get(name)
        if text is None or not files.config.get(f"add_{name}"):
            return []
        return [{"ids": [compiled.token_to_id(text)]}]

    compiled = published.compile()
    tokenizer = copy.copy(published)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*end("bos_token"), {"seq": "A"}, *end("eos_token")]
    )
    return tokenizer
