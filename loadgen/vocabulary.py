"""A tokenizer, and words that are one token each in it, so that text has an exact length."""

import json
import re
from collections.abc import Sequence
from functools import cache
from hashlib import shake_128
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from picker.errors import InputError

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
REPLY_SEED_WORDS = 8

# GPT-2's split, for which the library has a fast path.
_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_MIN_WORDS, _MAX_WORDS = 100, 4096

Words = NDArray[np.uint16]  # positions in a vocabulary's word list


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._source = tokenizer
        self._compiled = tokenizer.compile()
        found = self._one_token_words()
        if len(found) < _MIN_WORDS:
            raise InputError("this tokenizer has too few words that are one token after a space")
        self._texts = np.array(list(found.values()), dtype=object)
        self._token_ids = np.array(list(found))
        self._position = {token_id: position for position, token_id in enumerate(found)}

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=special_tokens, padding=None).ids

    def draw(self, seed: str, count: int) -> Words:
        """Pseudo-random words. A shorter draw from the same seed is a prefix of a longer one."""
        noise = np.frombuffer(shake_128(seed.encode()).digest(2 * count), dtype="<u2")
        words: Words = noise % len(self._texts)
        return words

    def reply(self, prompt: Words, count: int) -> Words:
        """What a simulated pod answers. An open-loop client can quote it without waiting for it."""
        return self.draw(f"reply {prompt[-REPLY_SEED_WORDS:].tolist()}", count)

    def words_among(self, token_ids: Sequence[int]) -> Words:
        return np.array([self._position[t] for t in token_ids if t in self._position], np.uint16)

    def text(self, words: Words) -> str:
        return "".join(self._texts[words].tolist())

    def token_ids(self, words: Words) -> list[int]:
        ids: list[int] = self._token_ids[words].tolist()
        return ids

    def save(self, folder: Path, chat_template: str) -> None:
        config = {"chat_template": chat_template, "eos_token": TURN_END}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "tokenizer.json").write_text(self._source.to_str(), encoding="utf-8")
            (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
        except OSError as error:
            raise InputError(f"cannot write a tokenizer to {folder}: {error.strerror}") from None

    def _one_token_words(self) -> dict[int, str]:
        # Decoders may strip the first token's space, so each word is checked after another.
        lead = self.encode("a")
        found = {}
        for token_id in range(self._compiled.get_vocab_size()):
            word = " " + self._compiled.decode([token_id]).strip()
            if re.fullmatch(" [a-z]{3,}", word) and self.encode("a" + word) == [*lead, token_id]:
                found[token_id] = word
                if len(found) == _MAX_WORDS:
                    break
        return found


@cache
def load_vocabulary(name: str | None = None) -> Vocabulary:
    """The built-in vocabulary, or that of a folder or of a model on huggingface.co."""
    if name is None:
        return Vocabulary(_built_in())
    try:
        if Path(name).is_dir():
            return Vocabulary(Tokenizer.from_file(Path(name) / "tokenizer.json"))
        return Vocabulary(Tokenizer.from_pretrained(name))
    except Exception as error:  # the hub client's errors have no common base
        raise InputError(f"cannot load the tokenizer {name}: {error}") from None


def _built_in() -> Tokenizer:
    """Made-up words of 4.5 bytes on average, space included. Other text is one token a byte."""
    syllables = product(" ", "bcdfghjklmnprstvwz", "aeiou", "bdgklmnprstx", ["", "o"])
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["".join(parts) for parts in syllables]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_SPLIT), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([TURN_START, TURN_END])
    return tokenizer
