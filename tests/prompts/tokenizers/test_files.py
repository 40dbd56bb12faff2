import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import ServedModel
from picker.errors import InputError
from picker.prompts.offline import load_tokenizer, read_offline
from picker.prompts.request import decode_request
from picker.prompts.tokenizers.files import hub_names, read_folder
from picker.prompts.tokenizers.local import build_tokenizers
from tests.prompts.cases import CHAT, COMPLETIONS, USER, encode, ids_of, write_tokenizer


@pytest.mark.parametrize(
    ("name", "root", "names"),
    [
        ("alias", "org/model", ("org/model",)),
        ("org/model", "/models/model", ("org/model",)),
        ("org/model", "models/model", ("models/model", "org/model")),
        ("alias", "/cache/hub/models--org--a-b/snapshots/0f", ("org/a-b",)),
        ("alias", "/models/model", ()),
        ("alias", "../model", ()),
        ("alias", "s3://bucket/model", ()),
    ],
)
def test_only_hub_names_are_taken_from_a_pod(name, root, names):
    assert hub_names(ServedModel(name, root)) == names


def test_a_model_without_a_template_tokenises_completions_only():
    gpt2 = load_tokenizer("openai-community/gpt2")
    assert ids_of(read_offline(COMPLETIONS, encode(prompt="Hello world"), gpt2)) == [15496, 995]
    assert read_offline(CHAT, encode(messages=[USER]), gpt2).source == "text"


def test_variants_differ_in_digit_splitting_and_in_the_tokens_they_add(tmp_path):
    folder = write_tokenizer(tmp_path, "strings.jinja", add_bos_token=False, add_eos_token=True)
    ids = {
        tokenizer.variant: ids_of(read_offline(COMPLETIONS, encode(prompt="a   4"), tokenizer))
        for tokenizer in build_tokenizers(folder, read_folder(folder))
    }
    assert ids["rebuilt"] == [1, 81, 256, 216, 36]
    assert ids["published"] == [1, 81, 333, 36]
    assert ids["configured"] == [81, 333, 36, 2]


def test_a_llama_tokenizer_is_rebuilt_to_add_a_space_only_at_the_start(tmp_path):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    pipeline = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"type": "BPE", "vocab": {"<s>": 0, "▁": 1, "a": 2, "▁a": 3}, "merges": ["▁ a"]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    variants = build_tokenizers("llama", read_folder(str(tmp_path)))
    ids = [ids_of(read_offline(COMPLETIONS, encode(prompt="a<s>a"), t)) for t in variants]
    assert ids == [[3, 0, 2], [3, 0, 3]]


@pytest.mark.parametrize(
    ("filename", "content", "cause"),
    [
        ("tokenizer.json", "{}", "cannot be loaded"),
        ("tokenizer.json", '{"version": "1.0", "model": {"type": "New"}}', "cannot be loaded"),
        ("tokenizer_config.json", "[1", "cannot be read"),
        ("chat_template.jinja", "{% if %}", "does not parse"),
    ],
)
async def test_an_unusable_folder_is_refused_at_once(
    filename, content, cause, folders, tmp_path, new_reader
):
    if filename != "tokenizer.json":
        (tmp_path / "tokenizer.json").symlink_to(Path(folders["parts.jinja"], "tokenizer.json"))
    (tmp_path / filename).write_text(content)
    with pytest.raises(InputError, match=cause):
        new_reader(tokenizer=str(tmp_path))


async def test_a_missing_folder_is_refused_at_once(new_reader):
    with pytest.raises(InputError, match="neither a hub name nor a folder"):
        new_reader(tokenizer="./no-such-folder")


@given(
    st.lists(st.sampled_from([" the", " international", "  ", "42", "東", "\n"])),
    st.integers(1, 200),
)
def test_a_token_limit_gives_the_same_leading_tokens(smol, words, limit):
    request = decode_request("POST", COMPLETIONS, None, encode(prompt="a" + "".join(words) * 150))
    whole, cut = smol.read(request), smol.read(request, limit)
    assert cut.content == whole.content[: 4 * limit]
    assert cut.prompt_tokens == pytest.approx(whole.prompt_tokens, rel=0.3)
