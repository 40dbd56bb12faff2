from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers

from picker.prompts.tokenizers import encoder as _encoder
from picker.prompts.tokenizers.encoder import Encoder

WORDS = st.lists(
    st.sampled_from([" the", " a", "b", " ", "  ", "\n", "'s", "42", "東", "<|im_end|>"]),
    max_size=200,
)


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_encoder, "_MIN_REUSE_CHARS", 0)
        patch.setattr(_encoder, "_PIECE_CHARS", 4)
        patch.setattr(_encoder, "_MAX_KEPT_BYTES", 400)
        yield


@pytest.fixture(scope="module")
def path(folders):
    return f"{folders['strings.jinja']}/tokenizer.json"


@pytest.fixture(scope="module")
def compiled(path):
    return Tokenizer.from_file(path).compile()


class Counting:
    def __init__(self, tokenizer):
        self.added_tokens, self._tokenizer, self.chars = {}, tokenizer, 0

    def encode(self, text, **options):
        self.chars += len(text)
        return self._tokenizer.encode(text, **options)


@given(shared=WORDS, endings=st.lists(WORDS, min_size=2, max_size=3), special=st.booleans())
def test_reuse_never_changes_the_ids(compiled, shared, endings, special):
    encoder = Encoder(compiled)
    assert encoder.reuses
    for ending in endings:
        text = "".join(shared + ending)
        expected = compiled.encode(text, add_special_tokens=special).ids
        assert array("I", encoder.encode(text, special)).tolist() == expected


def test_text_is_reused_within_one_salt_until_it_is_evicted(compiled):
    tokenizer = Counting(compiled)
    encoder = Encoder(tokenizer)
    text = "alpha bravo charlie delta echo"

    def chars_tokenised(text, salt=None):
        tokenizer.chars = 0
        encoder.encode(text, False, salt)
        return tokenizer.chars

    assert chars_tokenised(text) == len(text)
    assert chars_tokenised(text) == len(" echo")
    assert chars_tokenised(text, "salt") == len(text)
    chars_tokenised(" ".join(f"x{n}y" for n in range(1000, 1200)))
    assert chars_tokenised(text) == len(text)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Prepend("_")),
        lambda tokenizer: tokenizer.add_tokens(["good day"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("<x", rstrip=True)]),
    ],
)
def test_a_pipeline_that_a_cut_could_change_gets_no_reuse(path, edit):
    tokenizer = Tokenizer.from_file(path)
    edit(tokenizer)
    assert not Encoder(tokenizer.compile()).reuses
