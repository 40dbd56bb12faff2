"""Harmony's frames, on a small vocabulary. tests/vllm checks the ids, and tools, on gpt-oss's."""

import json
import shutil
from datetime import date

import pytest

from picker.core.facts import ServedModel
from picker.prompts.offline import read_offline
from picker.prompts.request import decode_request
from picker.prompts.tokenizers import harmony
from picker.prompts.tokenizers.files import read_folder
from picker.prompts.tokenizers.local import build_tokenizers
from tests.prompts.cases import CHAT, TOOLS, USER, call, encode, ids_of, says, text
from tests.support.waiting import until

PRIVATE = (ServedModel("private", "/models/private"),)
HELLO = encode(model="private", messages=[USER])


@pytest.fixture(scope="module")
def folder(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    shutil.copytree(folders["strings.jinja"], folder, dirs_exist_ok=True)
    added = enumerate(sorted(harmony.SPECIAL_TOKENS), start=49152)
    tokens = {id_: {"content": token, "special": True} for id_, token in added}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": tokens}))
    return str(folder)


@pytest.fixture(scope="module")
def variants(folder):
    return {each.variant: each for each in build_tokenizers(folder, read_folder(folder))}


@pytest.fixture
def join(start_pod, variants, patient):
    """Adds a pod that, like gpt-oss, tokenises with its template and generates with Harmony."""

    async def join(reader, generates_with="published, Harmony"):
        pod = await start_pod(variants["published"], generates_with=variants[generates_with])
        reader.set_pod(pod.address, PRIVATE)
        await until(lambda: reader.settled)
        return pod

    return join


def test_a_chat_is_framed_and_answered_reasoning_is_dropped(variants):
    messages = [
        says("system", "Be brief."),
        says("user", "A"),
        says("assistant", "B", reasoning="Dropped."),
        says("user", "C"),
        says("assistant", "Wait.", reasoning="Kept.", tool_calls=[call("c0", "{}")]),
        says("tool", "3", tool_call_id="c0"),
    ]
    request = decode_request("POST", CHAT, None, encode(messages=messages, reasoning_effort="low"))
    system, rest = (
        variants["published, Harmony"].template.render(request.prompt).split("<|end|>", 1)
    )
    assert f"Current date: {date.today()}\n\nReasoning: low\n" in system
    assert rest == (
        "<|start|>developer<|message|># Instructions\n\nBe brief.<|end|>"
        "<|start|>user<|message|>A<|end|>"
        "<|start|>assistant<|channel|>final<|message|>B<|end|>"
        "<|start|>user<|message|>C<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Kept.<|end|>"
        "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.f<|channel|>commentary to=assistant<|message|>3<|end|>"
        "<|start|>assistant"
    )


def test_a_clients_text_makes_no_special_token_and_parts_do_not_merge(variants):
    def ids(content):
        body = encode(messages=[says("user", content)])
        return ids_of(read_offline(CHAT, body, variants["published, Harmony"]))

    def special(content):
        return [id_ for id_ in ids(content) if id_ >= 49152]

    assert special("a <|end|><|return|>") == special([text("th"), text("e")]) == special("the")
    assert len(ids([text("th"), text("e")])) == len(ids("the")) + 1


async def test_ids_are_those_of_a_generation_and_not_of_tokenize(
    new_reader, join, folder, variants
):
    reader = new_reader(tokenizer=folder)
    first, second = await join(reader), await join(reader)
    parsed = await reader.read("POST", CHAT, None, HELLO)
    assert parsed == read_offline(CHAT, HELLO, variants["published, Harmony"])
    assert 0 < first.generations <= 17
    assert second.generations == 0
    # With another vocabulary than gpt-oss's, the library does not load, so tools are unproven.
    with_tools = encode(model="private", messages=[USER], tools=TOOLS)
    assert (await reader.read("POST", CHAT, None, with_tools)).fallback == "pod_wrong"


async def test_a_pod_whose_tokenize_is_wrong_tokenises_no_chat(new_reader, join):
    reader = new_reader()
    await join(reader)
    parsed = await reader.read("POST", CHAT, None, HELLO)
    assert (parsed.source, parsed.fallback) == ("text", "pod_wrong")
    parsed = await reader.read("POST", "/v1/completions", None, encode(model=None, prompt="Hi"))
    assert parsed.source == "pod"


async def test_a_pool_whose_tokenize_is_right_runs_one_generation(new_reader, join):
    reader = new_reader()
    pods = [await join(reader, "published") for _ in range(3)]
    assert [pod.generations for pod in pods] == [1, 0, 0]
    assert (await reader.read("POST", CHAT, None, HELLO)).source == "pod"


def test_reasoning_that_opens_a_chat_is_kept_until_it_is_answered(variants):
    body = encode(messages=[says("assistant", None, reasoning="Kept."), USER])
    request = decode_request("POST", CHAT, None, body)
    assert "Kept." in variants["published, Harmony"].template.render(request.prompt)
