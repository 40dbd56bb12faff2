"""The work, the memory and the wait that a large request can cause."""

import asyncio
import gzip
import json
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import ServedModel
from picker.engines.pod_api import parse_models
from picker.prompts import reader as _reader
from picker.prompts.apis import media as _media
from picker.prompts.offline import read_offline
from picker.prompts.request import (
    MAX_JSON_CONTAINERS,
    MAX_TOKENS,
    ParsedRequest,
    decode_request,
    skim_request,
)
from picker.prompts.tokenizers import local as _local
from picker.prompts.tokenizers.encoder import Encoder
from tests.prompts.cases import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    MODEL,
    RESPONSES,
    USER,
    encode,
    ids_of,
    says,
    text,
)
from tests.support.waiting import until

CONTEXT = 1000
MIB = 1 << 20


def shapes(prompt):
    """Each place where a request can hold text."""
    tool = {"type": "function", "function": {"name": "f", "description": prompt}}
    step = len(prompt) // 2000
    small = [says("user", prompt[at : at + step]) for at in range(0, len(prompt), step)]
    return [
        (CHAT, {"messages": [says("user", prompt)]}),
        (CHAT, {"messages": small}),
        (CHAT, {"messages": [USER], "tools": [tool]}),
        (COMPLETIONS, {"prompt": prompt}),
        (COMPLETIONS, {"prompt": [prompt, "b"]}),
        (RESPONSES, {"input": prompt}),
        (MESSAGES, {"messages": [says("user", [text(prompt)])]}),
    ]


@pytest.fixture
def serving(new_reader, start_pod, folders, tokenizers, patient):
    async def start(*contexts, local=True):
        reader = new_reader(tokenizer=folders["strings.jinja"] if local else None)
        for context in contexts:
            pod = await start_pod(tokenizers["strings.jinja"])
            reader.set_pod(pod.address, (ServedModel("m", "/models/m", None, context),))
        await until(lambda: reader.settled)
        return reader, pod

    return start


@pytest.fixture
def tokenised(monkeypatch):
    """The size in bytes of each text that a tokenizer is given."""
    sizes, encode_text = [], Encoder.encode

    def counted(self, text, *rest, **options):
        sizes.append(len(text.encode()))
        return encode_text(self, text, *rest, **options)

    monkeypatch.setattr(Encoder, "encode", counted)
    return sizes


@pytest.fixture
def held(monkeypatch):
    """Tokenising a text with HOLD in it goes on until the test ends."""
    entered, release, encode_text = threading.Event(), threading.Event(), Encoder._encode

    def holding(self, text, *rest):
        if "HOLD" in text:
            entered.set()
            release.wait(120)
        return encode_text(self, text, *rest)

    monkeypatch.setattr(Encoder, "_encode", holding)
    yield entered
    release.set()


async def read(reader, path, *, zipped=False, **fields):
    body = encode(model="m", **fields)
    if zipped:
        return await reader.read("POST", path, "gzip", gzip.compress(body, 1))
    return await reader.read("POST", path, None, body)


@pytest.mark.parametrize(
    ("stated", "known"),
    [(512, 512), (None, None), (0, None), (-1, None), ("8k", None), (True, None)],
)
def test_a_pods_context_length_is_read_from_its_models(stated, known):
    (model,) = parse_models(json.dumps({"data": [{"id": "m", "max_model_len": stated}]}).encode())
    assert model.max_model_len == known


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("word", ["some words ", "x", "東京🙂"], ids=["prose", "no_spaces", "wide"])
async def test_little_more_is_tokenised_than_a_pod_could_accept(word, zipped, serving, tokenised):
    reader, _ = await serving(CONTEXT)
    for path, fields in shapes(word * (300_000 // len(word))):
        tokenised.clear()
        parsed = await read(reader, path, zipped=zipped, **fields)
        assert (parsed.source, len(ids_of(parsed))) == ("local", CONTEXT)
        assert parsed.prompt_tokens > 20 * CONTEXT
        assert sum(tokenised) < 40 * CONTEXT


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("keep", "kept"), [(100, 100), (10**9, CONTEXT)])
async def test_a_truncated_prompt_is_tokenised_from_the_end_that_stays(
    side, keep, kept, serving, tokenised, tokenizers
):
    reader, _ = await serving(CONTEXT)
    prompt = " ".join(f"naïve line {n}" for n in range(20_000))
    whole = ids_of(read_offline(COMPLETIONS, encode(prompt=prompt), tokenizers["strings.jinja"]))
    tokenised.clear()
    parsed = await read(
        reader, COMPLETIONS, prompt=prompt, truncate_prompt_tokens=keep, truncation_side=side
    )
    assert ids_of(parsed) == (whole[-kept:] if side == "left" else whole[:kept])
    assert parsed.prompt_tokens == kept
    assert sum(tokenised) < 20 * CONTEXT


@given(
    words=st.lists(st.sampled_from([" the", " " * 40, "\n", "42", " 東", " 🙂"]), min_size=1),
    repeats=st.integers(1, 60),
    limit=st.integers(1, 200),
)
def test_stopping_early_changes_no_id(smol, words, repeats, limit):
    request = decode_request("POST", COMPLETIONS, None, encode(prompt="".join(words) * repeats))
    whole, head = smol.read(request), smol.read(request, limit)
    assert ids_of(head) == ids_of(whole)[:limit]
    assert head.prompt_tokens == whole.prompt_tokens or head.prompt_tokens > limit


async def test_the_longest_context_in_the_pool_is_the_limit(serving):
    reader, longest = await serving(CONTEXT, 3 * CONTEXT)
    assert len(ids_of(await read(reader, COMPLETIONS, prompt=[1] * 9000))) == 3 * CONTEXT
    reader.remove_pod(longest.address)
    assert len(ids_of(await read(reader, COMPLETIONS, prompt=[1] * 9000))) == CONTEXT


@pytest.mark.parametrize("context", [None, 10**12])
async def test_an_unknown_or_huge_context_is_bounded_too(context, serving, tokenised):
    reader, _ = await serving(context)
    parsed = await read(reader, COMPLETIONS, prompt=[1] * (MAX_TOKENS + 9))
    assert (len(ids_of(parsed)), parsed.prompt_tokens) == (MAX_TOKENS, MAX_TOKENS + 9)
    tokenised.clear()
    parsed = await read(reader, COMPLETIONS, prompt=" international" * 500_000)
    assert sum(tokenised) <= _local.MAX_TOKENIZED_BYTES
    assert parsed.prompt_tokens == pytest.approx(500_000, rel=0.01)


async def test_a_pod_is_not_asked_to_tokenise_what_it_could_not_accept(serving):
    reader, pod = await serving(CONTEXT, local=False)
    for path, fields in shapes("some words " * 30_000):
        parsed = await read(reader, path, **fields)
        assert (parsed.source, parsed.fallback) == ("text", "too_large")
        assert len(ids_of(parsed)) == CONTEXT
    assert not any("some words" in str(body) for _, body in pod.seen)  # It sees only the probes.
    assert (await read(reader, COMPLETIONS, prompt=["a"] * 100_000)).source == "pod"


@pytest.mark.parametrize("word", ["some words ", "x"], ids=["prose", "no_spaces"])
def test_a_huge_body_is_not_decoded_and_keeps_its_model(word):
    ids = (COMPLETIONS, {"prompt": [1] * (3 * MIB)})
    for path, fields in [*shapes(word * (9 * MIB // len(word))), ids]:
        body = encode(stream=True, **fields)
        tracemalloc.start()
        request = decode_request("POST", path, None, body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert request.prompt is None
        assert request.facts == ParsedRequest(model=MODEL, streamed=True, fallback="too_large")
        assert peak_bytes < MIB


def test_a_body_of_too_many_messages_is_not_decoded():
    body = b'{"messages":[%s{}],"model":"m"}' % (b'{"role":"user"},' * MAX_JSON_CONTAINERS)
    facts = decode_request("POST", CHAT, None, body).facts
    assert (facts.fallback, facts.model) == ("too_large", "m")


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_chat_that_its_images_make_huge_still_extends_its_earlier_turns(path, smol):
    def turn(letter):
        data = letter * (5 * MIB)
        if path == MESSAGES:
            return says("user", [text("See"), {"type": "image", "source": {"data": data}}])
        url = f"data:image/png;base64,{data}"
        return says("user", [text("See"), {"type": "image_url", "image_url": {"url": url}}])

    first, second, other = (
        read_offline(path, encode(messages=[turn(letter) for letter in letters]), smol)
        for letters in ("A", "AB", "AC")
    )
    assert (second.source, second.content) == ("local", first.content)
    assert second.tail[:1024] == first.tail[:1024]
    assert second.tail != other.tail


@given(
    st.recursive(
        st.integers() | st.text('ab "\\,', max_size=30) | st.text("ab", min_size=20),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("k", max_size=3), inner),
    )
)
def test_hashing_media_data_changes_only_plain_strings(value):
    def same(before, after):
        if isinstance(before, dict):
            return list(before) == list(after) and same([*before.values()], [*after.values()])
        if isinstance(before, list):
            return len(before) == len(after) and all(map(same, before, after))
        return before == after or (len(after) == 32 and set(before).isdisjoint(' "\\'))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_media, "_DATA_STEP_BYTES", 8)
        body = json.dumps(value, separators=(",", ":")).encode()
        assert same(value, json.loads(_media.without_media_data(body, MIB)))


@pytest.mark.parametrize(
    ("zipped", "fields"),
    [
        (False, {"messages": [says("user", "HOLD " * 300_000)]}),
        (True, {"messages": [says("user", "HOLD " * 300_000)]}),
        (False, {"messages": [says("user", "HOLD")] * 5000}),
    ],
    ids=["long", "zipped", "many_messages"],
)
async def test_ordinary_prompts_do_not_wait_for_large_ones(zipped, fields, serving, held):
    reader, _ = await serving(None)
    large = [asyncio.create_task(read(reader, CHAT, zipped=zipped, **fields)) for _ in range(12)]
    await until(held.is_set)
    for ordinary in (
        await read(reader, CHAT, zipped=True, messages=[USER]),
        await read(reader, CHAT, messages=[says("user", "new words " * 20_000)]),
    ):
        assert ordinary.source == "local"
    assert not any(each.done() for each in large)
    for each in large:
        each.cancel()


@pytest.mark.parametrize(("wait", "words"), [("_ORDINARY_WAIT_S", 20_000), ("_LARGE_WAIT_S", MIB)])
async def test_a_request_that_waits_too_long_is_skimmed(wait, words, serving, held, monkeypatch):
    reader, _ = await serving(None)
    monkeypatch.setattr(_reader, wait, 0.05)
    for _ in range(4):
        parsed = await read(reader, COMPLETIONS, prompt="HOLD " * words, stream=True)
        assert parsed == ParsedRequest(model="m", streamed=True, fallback="busy")


async def test_a_follow_up_that_finds_the_queue_full_keeps_its_stored_response(
    serving, monkeypatch
):
    reader, _ = await serving(None)
    monkeypatch.setattr(_reader, "_MAX_QUEUED_REQUESTS", 0)
    parsed = await read(reader, RESPONSES, zipped=True, input="a", previous_response_id="resp_1")
    assert (parsed.fallback, parsed.response_id) == ("busy", "resp_1")


async def test_a_hanging_pod_holds_an_ordinary_prompt_no_longer_than_its_wait(serving, monkeypatch):
    reader, pod = await serving(None, local=False)
    pod.fault = "hang"
    monkeypatch.setattr("picker.prompts.tokenizers.model._BUDGET_S", 600)
    monkeypatch.setattr(_reader, "_ORDINARY_WAIT_S", 0.05)
    assert (await read(reader, CHAT, messages=[USER])).fallback == "pod_timeout"


@pytest.mark.parametrize(
    ("method", "path", "body", "facts"),
    [
        ("POST", CHAT, encode(messages=[USER], stream=True), {"model": MODEL, "streamed": True}),
        (
            "POST",
            f"/gateway{RESPONSES}?a=1",
            encode(model=7, previous_response_id="resp_1"),
            {"response_id": "resp_1", "streamed": False},
        ),
        ("POST", CHAT, encode(model="m" * 5000, previous_response_id="r"), {"streamed": False}),
        ("GET", f"{RESPONSES}/resp_1", b"", {"response_id": "resp_1"}),
        ("GET", "/v1/models", b"", {}),
        ("POST", CHAT, b'{"model": "m", ', {}),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
async def test_a_skim_gives_what_decides_the_pod_and_no_prompt(
    method, path, body, facts, new_reader
):
    reader, expected = new_reader(), ParsedRequest(fallback="behind", **facts)
    assert reader.skim(method, path, None, body) == expected
    assert reader.skim(method, path, "gzip", gzip.compress(body)) == expected


@given(st.sampled_from([None, "gzip", "br"]), st.binary())
def test_any_bytes_can_be_skimmed(encoding, body):
    assert skim_request("POST", RESPONSES, encoding, body, "behind").fallback == "behind"


@pytest.mark.parametrize("odd_input", [7, "some words " * MIB], ids=["malformed", "too_large"])
def test_a_follow_up_whose_input_is_not_read_keeps_its_stored_response(odd_input):
    body = encode(input=odd_input, previous_response_id="resp_1")
    assert decode_request("POST", RESPONSES, None, body).facts.response_id == "resp_1"
