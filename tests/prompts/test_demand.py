"""What a request asks of the engine, and the fields that are read from any body."""

import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.prompts.apis.demand import MAX_SEQUENCES, Demand
from picker.prompts.offline import read_offline
from picker.prompts.request import decode_request, skim_request
from tests.prompts.cases import CHAT, COMPLETIONS, MESSAGES, RESPONSES, USER, encode, ids_of, says

GENERATE, BATCH, COHERE = "/inference/v1/generate", f"{CHAT}/batch", "/cohere/v2/chat"
AUDIO = "/v1/audio/transcriptions"
PROMPTS = {
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    GENERATE: {"token_ids": [1, 2]},
    BATCH: {"messages": [[USER], [USER]]},
    **{path: {"messages": [USER]} for path in (CHAT, MESSAGES, COHERE)},
}
SKIPS = Demand(skips_cache=True)


def read_and_skimmed(path, body, encoding=None):
    read = decode_request("POST", path, encoding, body).facts
    return read, skim_request("POST", path, encoding, body, "behind")


def form(*parts):
    head = b'--b0\r\nContent-Disposition: form-data; name="%b\r\n\r\n%b\r\n'
    return b"".join(head % part for part in parts) + b"--b0--\r\n"


@pytest.mark.parametrize(
    ("path", "fields", "demand"),
    [
        (COMPLETIONS, {"n": 1, "best_of": 3, "echo": True}, Demand()),
        (COMPLETIONS, {"logprobs": 1}, Demand()),
        (COMPLETIONS, {"prompt_logprobs": 0}, SKIPS),
        (COMPLETIONS, {"echo": True, "logprobs": 0}, SKIPS),
        (COMPLETIONS, {"n": "3"}, Demand(samples=3)),
        (COMPLETIONS, {"n": 10**9}, Demand(samples=MAX_SEQUENCES)),
        (COMPLETIONS, {"prompt": ["a", "b" * 40]}, Demand(prompts=2, other_tokens=10)),
        (COMPLETIONS, {"prompt": [[1], [2, 3], [4]]}, Demand(prompts=3, other_tokens=3)),
        (COMPLETIONS, {"prompt_embeds": ["AA", "BB"]}, Demand(prompts=3)),
        (COMPLETIONS, {"truncate_prompt_tokens": -1}, Demand(may_be_cut=True)),
        (CHAT, {"echo": True}, SKIPS),
        (CHAT, {"echo": True, "top_logprobs": None}, Demand()),
        (CHAT, {"n": 2, "use_beam_search": True}, Demand(samples=2, is_beam_search=True)),
        (MESSAGES, {"n": 3, "prompt_logprobs": 0}, Demand()),
        (RESPONSES, {"truncation": "auto"}, Demand(may_be_cut=True)),
        (BATCH, {"messages": [[USER], []]}, Demand(prompts=2)),
        (GENERATE, {"sampling_params": {"n": 2}}, Demand(samples=2)),
        (GENERATE, {"sampling_params": {"skip_reading_prefix_cache": True}}, SKIPS),
        (GENERATE, {"sampling_params": {"prompt_logprobs": 0}}, SKIPS),
    ],
)
def test_the_work_that_a_request_asks_for(path, fields, demand):
    assert read_offline(path, encode(**PROMPTS[path] | fields), None).demand == demand


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, {"max_tokens": 7}) for path in (COMPLETIONS, CHAT, BATCH, MESSAGES, COHERE)),
        (CHAT, {"max_tokens": 9, "max_completion_tokens": 7}),
        (RESPONSES, {"max_output_tokens": 7}),
        (GENERATE, {"sampling_params": {"max_tokens": 7}}),
    ],
)
def test_the_output_limit_and_session_are_read_on_every_api(path, fields):
    body = encode(**PROMPTS[path], **fields, model="m", prompt_cache_key="private")
    for parsed in read_and_skimmed(path, body):
        assert (parsed.model, parsed.max_output_tokens, parsed.session) == ("m", 7, "private")
        assert "private" not in repr(parsed)
    for key in (5, "k" * 257):
        for parsed in read_and_skimmed(path, encode(**PROMPTS[path], prompt_cache_key=key)):
            assert (parsed.max_output_tokens, parsed.session) == (None, None)


def test_the_prompts_of_vllms_further_routes(smol):
    def read(path, **fields):
        return read_offline(path, encode(**fields), smol)

    assert ids_of(read(GENERATE, token_ids=[5, 6])) == [5, 6]
    assert read(GENERATE, token_ids=[5], features={"mm_hashes": {}}).source is None
    batch = read(BATCH, messages=[[USER], [says("user", "Other")]])
    assert (batch.source, batch.content) == ("local", read(CHAT, messages=[USER]).content)
    for parsed in (read(COHERE, messages=[USER]), read(COMPLETIONS, prompt="Hi you", suffix="x")):
        assert (parsed.source, parsed.fallback) == ("text", "own_format")


PLAIN = encode(model="NaN-é", messages=[USER], stream=True)
UPLOAD = (b'file"; filename="model"', b'\xff\r\n; name="model"\r\n\r\nother' * 50)


@pytest.mark.parametrize(
    ("path", "encoding", "body"),
    [
        *((CHAT, None, PLAIN.decode().encode(c)) for c in ("utf-16", "utf-16-be", "utf-8-sig")),
        (CHAT, None, json.dumps({"top_p": float("nan"), **json.loads(PLAIN)}).encode()),
        (CHAT, "deflate", zlib.compress(PLAIN)),
        (CHAT, "deflate", zlib.compress(PLAIN, wbits=-15)),
        (AUDIO, None, form(UPLOAD, (b'model"', "NaN-é".encode()), (b'stream"', b"true"), UPLOAD)),
    ],
    ids=range(7),
)
def test_the_model_is_found_in_any_body_that_a_pod_can_read(path, encoding, body):
    for parsed in read_and_skimmed(path, body, encoding):
        assert (parsed.model, parsed.streamed) == ("NaN-é", True)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 120), st.binary(max_size=4), st.sampled_from([None, "deflate"]))
def test_a_damaged_body_gives_a_cause_and_raises_nothing(at, junk, encoding):
    for body in (form((b'model"', b"m"), UPLOAD), PLAIN.decode().encode("utf-16")):
        for parsed in read_and_skimmed(AUDIO, body[:at] + junk + body[at + 1 :], encoding):
            assert parsed.fallback is not None
