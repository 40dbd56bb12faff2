"""Usage is read from responses however they are cut."""

import gzip
import json
import zlib
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.records import usage as _usage
from picker.records.usage import MAX_INFLATED_BYTES, ResponseScanner, Usage
from tests.support.protocol.fuzz import cut, mutated, seeds

RECORDED = Path(__file__).parents[1] / "fixtures" / "vllm" / "responses.jsonl"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}


def scan(body, size=None, encoding=None, responses_api=False):
    scanner = ResponseScanner(encoding, responses_api=responses_api)
    for start in range(0, len(body), size or len(body) or 1):
        scanner.feed(body[start : start + (size or len(body))])
    return scanner


def reported(body):
    """The same figures by a full parse."""
    lines = [line[6:] for line in body.splitlines() if line.startswith("data: {")] or [body]
    usage = {}
    for event in map(json.loads, lines):
        usage |= event.get("response", event.get("message", event)).get("usage") or {}
    if not usage:
        return Usage()
    if "prompt_tokens" in usage:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(usage["prompt_tokens"], usage["completion_tokens"], cached)
    if "input_tokens_details" in usage:
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Usage(usage["input_tokens"], usage["output_tokens"], cached)
    cached, created = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    return Usage(usage["input_tokens"] + cached + created, usage["output_tokens"], cached)


def assert_reads(capture):
    lines = map(json.loads, capture.read_text().splitlines())
    bodies = [line["body"] for line in lines if line["status"] == 200]
    assert sum(bool(reported(body).cached_tokens) for body in bodies) >= 4
    for body in bodies:
        for size in (1, 7, 100, None):
            assert scan(body.encode(), size).usage == reported(body)


def test_recorded_responses_of_every_api():
    assert_reads(RECORDED)


def test_outside_captures(shared_data):
    assert_reads(shared_data / "vllm" / "responses.jsonl")


@given(st.text() | st.just('"usage":{"prompt_tokens":1}'), st.integers(1, 90), st.booleans())
def test_generated_text_cannot_pass_for_usage(text, size, compress):
    body = json.dumps({"before": text, "usage": USAGE, "after": text}, ensure_ascii=False).encode()
    scanner = scan(gzip.compress(body), size, "gzip") if compress else scan(body, size)

    assert scanner.usage == Usage(9, 2, 4)


@given(
    st.lists(st.binary(max_size=9) | st.sampled_from([b'"usage":{', b"}", b'"a":[']), max_size=20)
)
def test_junk_has_no_usage_and_hides_none_that_follows(pieces):
    junk = b"".join(pieces)

    assert scan(junk, 3).usage == scan(junk, 3, "gzip").usage == Usage()
    assert scan(junk + b"\n" + json.dumps({"usage": USAGE}).encode(), 3).usage == Usage(9, 2, 4)


@pytest.mark.parametrize("value", [-1, 1.5, "9", True, None, 10**30])
def test_a_count_that_is_no_count_is_unknown(value):
    assert scan(json.dumps({"usage": {"prompt_tokens": value}}).encode()).usage == Usage()


def test_a_response_that_inflates_past_the_limit_has_unknown_usage():
    body = b" " * MAX_INFLATED_BYTES + json.dumps({"usage": USAGE}).encode()

    assert scan(gzip.compress(body), 1000, "gzip").usage == Usage()


def test_the_responses_api_shows_output_only_after_its_opening_events():
    opening = b'event: response.created\ndata: {"response":{"id":"resp_1","output":[]}}\n\n'
    scanner = scan(opening, 5, responses_api=True)
    assert (scanner.response_id, scanner.saw_output) == ("resp_1", False)

    scanner.feed(b'data: {"type":"response.output_item.added","item":{"id":"msg_2"}}\n\n')
    assert (scanner.response_id, scanner.saw_output) == ("resp_1", True)


def test_a_keep_alive_comment_is_no_first_token():
    assert not scan(b": ping\n\n").saw_output


_PIECES = [
    *(b'data: {"text":"a","usage":null}\n\n', b"data: [DONE]\n\n", b"}\n\n", b"\n", b"{", b"}"),
    *(b'data: {"type":"message_stop"}\n\n', b'"usage":', b'"usage":{', b'{"prompt_tokens":7}'),
    *(b'"prompt_tokens_details":{}\n\n', b',"prompt_tokens":3}'),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(_PIECES), max_size=12))
def test_whole_events_are_read_as_single_bytes_are(pieces):
    scanner = scan(_PIECES[0])
    for piece in pieces:
        scanner.feed(piece)
    by_byte = scan(_PIECES[0] + b"".join(pieces), 1)

    assert (scanner.usage, scanner.saw_end) == (by_byte.usage, by_byte.saw_end)


@pytest.mark.parametrize("responses_api", [False, True])
def test_usage_in_a_tools_input_or_schema_leaves_no_trace(responses_api):
    tool = {"usage": {"prompt_tokens": 5, "cache_read_input_tokens": 5}}
    body = json.dumps({"tool": tool, "usage": {"input_tokens": 90, "output_tokens": 2}}).encode()
    scanner = scan(b"data: " * responses_api + body, responses_api=responses_api)

    assert scanner.usage == Usage(90, 2, None)


@pytest.mark.parametrize("unit", [b'"usage":{', b'"usage":{}', b'"usage":{' * 400 + b"}" * 400])
def test_a_small_gzip_of_many_usages_is_little_work_and_the_last_counts(unit, monkeypatch):
    decoded, decode = [], _usage._DECODER.raw_decode
    monkeypatch.setattr(
        _usage._DECODER, "raw_decode", lambda text: decoded.append(len(text)) or decode(text)
    )
    body = unit * (1_000_000 // len(unit)) + json.dumps({"usage": USAGE}).encode()

    assert scan(gzip.compress(body), encoding="gzip").usage == Usage(9, 2, 4)
    assert sum(decoded) < 20_000


def test_bent_responses_read_the_same_however_cut_or_compressed_in_bounded_memory():
    bodies = [json.loads(line)["body"].encode() for line in RECORDED.read_text().splitlines()]
    words = [*_PIECES, b'"id":"x"', b"[" * 2000, b"9" * 5000, b" " * 9000, b'"', b"\\"]

    def read(pieces, encoding=None):
        scanner = ResponseScanner(encoding, responses_api=responses_api)
        for piece in pieces:
            scanner.feed(piece)
            assert sum(len(each) for each in vars(scanner).values() if type(each) is bytes) < 10_000
        return scanner.usage, scanner.response_id

    for seed in seeds(500):
        random = Random(seed)
        body, responses_api = random.choice(bodies), random.random() < 0.3
        for _ in range(random.randrange(5)):
            # Backwards too, since usage comes last.
            way = random.choice([1, -1])
            body = mutated(random, body[::way], [word[::way] for word in words])[::way]
        packed, whole = random.choice([gzip, zlib]).compress(body), read([body])

        assert read(cut(random, body)) == read(cut(random, packed), "gzip") == whole, seed
        read(cut(random, mutated(random, packed)), "deflate")
