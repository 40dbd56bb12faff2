import gzip
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.prompts.offline import read_offline
from picker.prompts.request import MAX_JSON_VALUES, MAX_UNZIPPED_BYTES, decode_request
from tests.prompts.cases import (
    AGENT_CHAT,
    CASES,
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

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "text", "role", "name"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def as_text(*messages, **fields):
    return read_offline(CHAT, encode(messages=messages, **fields), None)


@pytest.mark.parametrize(
    ("method", "path", "body", "fallback", "model"),
    [
        ("GET", "/v1/models", b"", "no_prompt", None),
        ("POST", CHAT, b"", "no_prompt", None),
        ("POST", CHAT, encode(messages=[]), "no_prompt", MODEL),
        ("POST", COMPLETIONS, encode(prompt="a", prompt_embeds="AAAA"), "no_prompt", MODEL),
        ("POST", "/v1/embeddings", encode(input="a"), "other_route", MODEL),
        ("POST", "/v1/messages/count_tokens", encode(messages=[USER]), "other_route", MODEL),
        ("POST", "/v1/audio/transcriptions", b"--x\r\n\xff\xfe", "other_route", None),
        ("POST", CHAT, b'{"model": "m", "messages": [', "malformed", None),
        ("POST", CHAT, b'{"x":' + b"[" * 100_000, "too_deep", None),
        ("POST", COMPLETIONS, b'{"prompt": "\xff"}', "malformed", None),
        ("POST", CHAT, encode(messages="hello"), "malformed", MODEL),
        ("POST", COMPLETIONS, encode(prompt=[1, -2]), "malformed", MODEL),
        ("POST", COMPLETIONS, encode(prompt=[2**32]), "malformed", MODEL),
        ("POST", COMPLETIONS, encode(prompt=[1, "a"]), "malformed", MODEL),
        ("POST", "/v1/rerank", encode(model="m" * 300), "other_route", None),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_request_without_a_readable_prompt_says_why(method, path, body, fallback, model):
    request = decode_request(method, path, None, body)
    assert request.prompt is None
    assert (request.facts.fallback, request.facts.model) == (fallback, model)


def test_salt_and_stream_are_read_behind_a_gateway_prefix_and_a_query():
    body = encode(messages=[USER], cache_salt="pepper", stream=True)
    parsed = read_offline(f"/team-a{CHAT}?api-version=1", body, None)
    assert (parsed.source, parsed.salt, parsed.streamed) == ("text", "pepper", True)
    assert "pepper" not in repr(parsed) + repr(decode_request("POST", CHAT, None, body))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/v1/responses/resp_1?stream=true", b""),
        ("DELETE", "/gateway/v1/responses/resp_1", b""),
        ("POST", "/v1/responses/resp_1/cancel", b""),
        ("POST", RESPONSES, encode(input="And?", previous_response_id="resp_1")),
    ],
)
def test_a_follow_up_names_its_stored_response(method, path, body):
    request = decode_request(method, path, None, body)
    assert (request.prompt, request.facts.response_id) == (None, "resp_1")


def test_gzip_is_decoded_up_to_a_limit():
    def parse(body, encoding="gzip"):
        return decode_request("POST", COMPLETIONS, encoding, body)

    zipped = gzip.compress(encode(prompt="hello"))
    assert parse(zipped, "GZIP").prompt.text == "hello"
    assert parse(zipped[:-4]).facts.fallback == "encoding"
    assert parse(b"not gzip").facts.fallback == "encoding"
    assert parse(zipped, "br").facts.fallback == "encoding"
    assert parse(gzip.compress(b" " * (MAX_UNZIPPED_BYTES + 1))).facts.fallback == "too_large"


def test_a_body_of_too_many_values_is_not_decoded():
    def parse(values):
        return decode_request("POST", COMPLETIONS, None, b'{"prompt":[%s1]}' % (b"1," * values))

    assert parse(MAX_JSON_VALUES - 2).prompt is not None
    assert parse(MAX_JSON_VALUES).facts.fallback == "too_large"


@pytest.mark.parametrize("depth", [200, *range(850, 1000, 7), 100_000])
def test_nesting_is_read_up_to_a_limit_and_then_named(depth, tokenizers):
    nested = b'{"a":' * depth + b"1" + b"}" * depth
    tool = {"type": "function", "function": {"name": "f", "parameters": "NESTED"}}
    for fields in ({"messages": [USER], "tools": [tool]}, {"messages": [says("user", ["NESTED"])]}):
        body = encode(**fields).replace(b'"NESTED"', nested)
        parsed = read_offline(CHAT, body, tokenizers["strings.jinja"])
        allowed = {200: [None], 100_000: ["too_deep"]}
        assert parsed.fallback in allowed.get(depth, [None, "template_error", "too_deep"])


def test_text_before_an_image_is_shared_and_different_images_differ():
    def content(url):
        parsed = as_text(says("user", [text("Describe this. " * 20), image(url)]))
        assert (parsed.source, parsed.fallback) == ("text", "media")
        return parsed.content

    one, two = content("data:image/png;base64,AAAA"), content("data:image/png;base64,AAAB")
    assert one == content("data:image/png;base64,AAAA")
    assert one[:300] == two[:300]
    assert one[:400] != two[:400]
    assert len(one) > 1000


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [says("user", [text("a", uuid="1", image_url="u")])]}),
        (RESPONSES, {"input": [says("user", [{"type": "input_image", "image_url": "u"}])]}),
        (MESSAGES, {"messages": [says("user", [{"type": "image", "source": {"url": "u"}}])]}),
        (
            MESSAGES,
            {"messages": [says("user", [{"type": "tool_result", "content": [{"type": "image"}]}])]},
        ),
    ],
)
def test_media_is_noticed_in_every_api(path, fields, smol):
    assert read_offline(path, encode(**fields), None).fallback == "media"
    assert read_offline(path, encode(**fields), smol).tail


def test_the_billing_line_stays_out_of_the_text():
    first, second = (
        as_text(says("system", f"x-anthropic-billing-header: {n}\nBe kind."), USER) for n in (1, 2)
    )
    assert first.content == second.content


def test_each_turn_of_an_agent_chat_extends_the_text():
    contents = [read_offline(CHAT, encode(**body), None).content for body in AGENT_CHAT]
    for earlier, later in itertools.pairwise(contents):
        assert later.startswith(earlier)
        assert len(later) > len(earlier)


@given(
    st.lists(st.builds(says, st.sampled_from(["system", "user", "tool"]), st.text()), min_size=2)
)
def test_another_message_only_extends_the_text(messages):
    whole = as_text(*messages, documents=[{"text": "d"}])
    assert whole.content.startswith(as_text(*messages[:-1], documents=[{"text": "d"}]).content)
    assert len(whole.content) == 4 * whole.prompt_tokens


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1), st.booleans())
def test_client_ids_are_taken_as_they_are(ids, batched):
    parsed = read_offline(COMPLETIONS, encode(prompt=[ids, [7]] if batched else ids), None)
    assert (parsed.source, ids_of(parsed), parsed.prompt_tokens) == ("client", ids, len(ids))


@given(st.sampled_from([CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/x"]), st.binary())
def test_any_bytes_give_a_reading(path, body):
    assert read_offline(path, body, None).fallback is not None


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@pytest.mark.parametrize("api", ["chat", "parts", "responses", "messages", "completions"])
@given(data=st.data())
def test_a_body_with_any_value_anywhere_gives_a_reading(api, tokenizers, data):
    name = data.draw(st.sampled_from([name for name in CASES if name.startswith(api)]))
    template, path, fields = CASES[name]
    fields = json.loads(encode(**fields))
    places = list(slots(fields))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(JSON)
    for tokenizer in (tokenizers[template], None):
        parsed = read_offline(path, json.dumps(fields).encode(), tokenizer)
        assert len(parsed.content + parsed.tail) == 4 * (parsed.prompt_tokens or 0)
        assert (parsed.fallback is None) == (parsed.source in ("local", "client"))
