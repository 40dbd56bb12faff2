"""Our ids against those that real vLLM servers reported."""

import json

import pytest

from picker.prompts.offline import read_offline
from picker.prompts.tokenizers.files import read_hub
from picker.prompts.tokenizers.local import build_tokenizers
from tests.prompts.cases import CASES, CHAT, COMPLETIONS, FIXTURES, MODEL, encode, ids_of


def captured(shared_data, name):
    return [json.loads(line) for line in (shared_data / "vllm" / name).read_text().splitlines()]


def read_capture(case, tokenizer):
    path = case.get("path") or (CHAT if "messages" in case["request"] else COMPLETIONS)
    return read_offline(path, json.dumps(case["request"]).encode(), tokenizer)


@pytest.mark.parametrize("name", CASES)
def test_ids_equal_the_recorded_ones(name, tokenizers):
    template, path, fields = CASES[name]
    recorded = json.loads((FIXTURES / "ids.json").read_text())[name]
    parsed = read_offline(path, encode(**fields), tokenizers[template])
    assert parsed.source == "local"
    assert ids_of(parsed) == recorded
    assert parsed.prompt_tokens == len(recorded)


def test_ids_equal_the_captured_ones(shared_data, smol):
    cases = captured(shared_data, "tokenize.jsonl")
    assert len(cases) == 24
    for case in cases:
        assert ids_of(read_capture(case, smol)) == case["inference_prompt_token_ids"], case["name"]


def test_the_published_pipeline_is_not_what_the_server_runs(shared_data):
    published = next(
        t for t in build_tokenizers(MODEL, read_hub(MODEL)) if t.variant == "published"
    )
    wrong = [
        case["name"]
        for case in captured(shared_data, "tokenize.jsonl")
        if ids_of(read_capture(case, published)) != case["inference_prompt_token_ids"]
    ]
    assert "chat/whitespace_digits" in wrong


def test_every_api_gives_the_length_that_the_server_billed(shared_data, smol):
    cases = {case["name"]: case for case in captured(shared_data, "responses.jsonl")}
    for name in ("chat_cold", "completion_cold", "responses_api", "messages_api"):
        usage = json.loads(cases[name]["body"])["usage"]
        billed = usage.get("prompt_tokens") or usage["input_tokens"]
        billed += usage.get("cache_read_input_tokens", 0)
        assert read_capture(cases[name], smol).prompt_tokens == billed, name
