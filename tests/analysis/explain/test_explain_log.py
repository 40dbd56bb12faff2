"""Finding a request in a log, and the sentence for each reason to miss."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.explain.search import find_decision
from picker.analysis.explain.sentence import summarise
from picker.core.scoring.selector import Request
from picker.records import reader
from picker.records.costs import candidate_records
from picker.records.reader import LogReader
from picker.records.response_ids import response_digest
from tests.support.routing import router_with, store, tokens

LARGE_POOL = ["b", *map(str, range(999))]


def hashes(count, name="p"):
    return [f"{name}{number:06}" for number in range(count)]


def candidate(endpoint, cached=0, terms=None, **inputs):
    terms = terms or {"prefill_s": 0.1}
    inputs = {"cached_tokens": cached, "in_flight": 0} | inputs
    return {"endpoint": endpoint, "cost_s": sum(terms.values()), "terms": terms, "inputs": inputs}


def request(**fields):
    """A prompt of 1,030 tokens, all of which pod a computed."""
    return {
        **{"version": 1, "id": "it", "time": 1000, "replica": "r", "model": "m", "status": 200},
        **{"policy": "cost", "reason": "load", "endpoint": "a", "token_source": "local"},
        **{"prompt_tokens": 1030, "prefix": hashes(16), "ttft_s": 1, "pool_size": 2},
        **{"cached_tokens": 0, "predicted_cached_tokens": 0, "best_cached_tokens": 0},
        "candidates": [candidate("a"), candidate("b")],
    } | fields


def earlier(**fields):
    return request(**{"id": "earlier", "time": 700, "endpoint": "b"} | fields)


def hit(count, **fields):
    names = ("cached_tokens", "predicted_cached_tokens", "best_cached_tokens")
    return request(**dict.fromkeys(names, count) | fields)


def snapshot(pods="ab", time=1005, **of_b):
    usual = {"in_flight": 0, "indexed_blocks": 0, "hears_events": True, "s_per_token": 1e-4}
    listed = [usual | {"endpoint": name} | (of_b if name == "b" else {}) for name in pods]
    return {"version": 1, "time": time, "replica": "r", "pods": listed}


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def sentence(tmp_path):
    def of(*records, fleet=None):
        write(tmp_path / "1.jsonl", records)
        write(tmp_path / "1.fleet", [snapshot()] if fleet is None else fleet)
        log = LogReader(tmp_path)
        return summarise(log, find_decision(log, "it"))

    return of


def test_a_full_hit(sentence):
    assert sentence(hit(1024)) == "a full hit: 1,024 of 1,030 tokens were cached on a"


def test_a_prediction_is_not_passed_off_as_a_report(sentence):
    assert sentence(hit(1024, cached_tokens=None)).startswith("probably a full hit")
    assert sentence(request(cached_tokens=None)).startswith("probably missed 1,030")


def test_the_queue_that_the_router_saw_is_given_in_seconds(sentence):
    router = router_with("a", "b")
    store(router, "b", tokens(1024))
    router.place(Request(router.prompt(tokens(30_000, 1)), streamed=True), "b", 0)
    decision = router.preview(Request(router.prompt(tokens(1030))), 0)
    candidates = msgspec.to_builtins(candidate_records(decision))
    queued_s = candidates[1]["terms"]["queue_wait_s"] / 2

    assert sentence(request(candidates=candidates, best_cached_tokens=1024)) == (
        "missed 1,030 tokens of 1,030: its prefix was on b, "
        f"which had {queued_s:.1f} s of prefill queued"
    )


@pytest.mark.parametrize(
    ("term", "fields", "words"),
    [
        ("decode_s", {}, "which was busy with 9 requests"),
        ("prefill_s", {}, "which was the slower pod"),
        ("eviction_s", {}, "whose cache was under more pressure"),
        ("fetch_s", {}, "which would have had to load it from an offload tier"),
        ("adapter_s", {}, "which would have had to load the adapter"),
        ("future_s", {}, "which cost 2 s against 0.1 s"),
        ("decode_s", {"policy": "random"}, "but the random policy chose a"),
        ("decode_s", {"would_pick": "b"}, "but your own balancer chose a (shadow mode)"),
        (
            "decode_s",
            {"reason": "stored_response"},
            "but the stored response that it follows was on a",
        ),
        (
            "decode_s",
            {"reason": "spill", "spill": {"endpoint": "b", "lost_tokens": 1024}},
            "which was at the overload threshold with 9 requests",
        ),
    ],
)
def test_why_the_pod_with_the_prefix_was_passed_over(sentence, term, fields, words):
    candidates = [candidate("a"), candidate("b", 1024, {term: 2}, in_flight=9)]
    record = request(candidates=candidates, best_cached_tokens=1024, **fields)

    assert sentence(earlier(), record).endswith(f": its prefix was on b, {words}")


def test_a_retry_on_another_pod(sentence):
    record = request(candidates=[candidate("b", 1024), candidate("a")], best_cached_tokens=1024)
    assert sentence(record).endswith("on b, which was picked, but the proxy had a serve it")


def test_an_eviction(sentence):
    assert sentence(earlier(), request()) == (
        "missed 1,030 tokens of 1,030: "
        "its prefix had been evicted from b, which served it 5 min earlier"
    )


TEXT_RULE = {"version": 1, "inputs": {"prompt_tokens": 515}}
ALONE = {"candidates": [candidate("a")], "pool_size": 1}


@pytest.mark.parametrize(
    ("fleet", "fields", "words"),
    [
        ([snapshot(process_start_time=900)], {}, "that pod had since restarted"),
        ([snapshot("a")], ALONE, "that pod had left the pool"),
        ([snapshot(cordoned=True)], ALONE, "that pod was cordoned"),
        ([snapshot()], ALONE, "that pod was not eligible for this request"),
        ([snapshot("abcdef")], ALONE | {"pool_size": 5}, "had evicted it or was not eligible"),
        ([snapshot(prefix_caching=False)], {}, "prefix caching is off there"),
        ([snapshot(hears_events=False)], {}, "with no KV events to go by"),
        ([snapshot(time=100), snapshot(time=2000)], {}, "the log does not say why it was gone"),
        ([snapshot(LARGE_POOL, time=800, prefix_caching=False)], {}, "caching is off there"),
        ([snapshot(LARGE_POOL, time=1200, prefix_caching=False)], {}, "caching is off there"),
        ([snapshot(LARGE_POOL, time=100)], {}, "the log does not say why it was gone"),
        # Its pod may have joined after this snapshot.
        ([snapshot(LARGE_POOL[1:], time=650)], ALONE | {"pool_size": 5}, "or was not eligible"),
        ([snapshot(cordoned=True) | {"replica": "r/1"}], ALONE | {"replica": "r/2"}, "cordoned"),
        ([snapshot() | {"replica": "s/1"}], {"replica": "r/1"}, "does not say why it was gone"),
        ([snapshot(time=701)], {"time": 700.5}, "was not known to be cached there yet"),
        ([snapshot()], {"estimate": "hybrid"}, "or the state needed to resume it"),
    ],
)
def test_eviction_is_claimed_only_where_nothing_else_explains_it(sentence, fleet, fields, words):
    said = sentence(earlier(), request(**fields), fleet=fleet)

    assert "its prefix was sent to b" in said
    assert said.endswith(words)


@pytest.mark.parametrize(
    "other", [{"time": 1001}, {"status": 503}, {"model": "other"}, {"prefix": hashes(16, "q")}]
)
def test_a_prompt_that_left_nothing_to_hit_is_not_the_earlier_one(sentence, other):
    assert sentence(earlier(**other), request()).endswith(
        ": no earlier prompt in the log begins as this one does"
    )


def test_where_a_prompt_parts_from_the_nearest_earlier_one(sentence):
    near, far = (earlier(prefix=hashes(count) + hashes(9, "q")) for count in (2, 1))

    assert sentence(far, near, far, hit(128)) == (
        "missed 902 tokens of 1,030: "
        "it differs from the nearest earlier prompt after about 128 tokens"
    )


def test_text_units_are_scaled_to_the_pods_tokens(sentence):
    record = hit(128, cached_tokens=0, token_source="text", rule=TEXT_RULE)
    assert "a was expected to hold 256, but reported 0 (the prompt was matched" in sentence(record)


def test_a_next_turn(sentence):
    assert sentence(earlier(prefix=hashes(8)), hit(528)).endswith(
        "it goes on from an earlier prompt, and is new after about 528 tokens"
    )


def test_a_block_that_was_never_whole_was_not_evicted(sentence):
    said = sentence(earlier(prefix=hashes(7)), request(), fleet=[snapshot(block_size=512)])
    assert "evicted" not in said


def test_several_causes_are_each_counted(sentence):
    record = hit(256, cached_tokens=64)

    assert sentence(earlier(prefix=hashes(12)), record) == (
        "missed 966 tokens of 1,030: "
        "512 because its prefix had been evicted from b, which served it 5 min earlier; "
        "262 because it goes on from an earlier prompt, and is new after about 768 tokens; "
        "192 because a was expected to hold 256, but reported 64"
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reason": "rejected", "status": 429, "refusal": "shed"}, "answered 429 (shed)"),
        ({"reason": "cancelled", "status": None}, "the client left before one was picked"),
        ({"status": None, "completed": False}, "the client left first"),
        ({"status": 400}, "ended with status 400 on a"),
        ({"error": "oom", "cached_tokens": None}, "with the error oom inside its stream"),
        ({"route": "no_body"}, "had no prompt, and was answered on a"),
        ({"prompts": 3}, "a batch of 3 prompts, and only the first was looked up"),
        ({"prefix": None, "token_fallback": "busy"}, "read (busy), so no cache was looked up"),
        ({"prefix": None, "reason": "stored_response"}, "went to the pod that has that"),
        ({"prefix": [], "prompt_tokens": 20}, "a prompt of under 64 tokens with others"),
        ({"prompt_tokens": None}, "does not say how much of it was cached on a"),
        (
            {
                "prefix": [""],
                "best_cached_tokens": 10**400,
                "token_source": "text",
                "rule": TEXT_RULE,
            },
            "out of range",
        ),
        ({"prefix": [""]}, "begins as this one does"),
        ({"endpoint": "b"}, "prefix caching is off on b"),
    ],
)
def test_requests_that_could_not_hit(sentence, fields, words):
    assert sentence(request(**fields), fleet=[snapshot(prefix_caching=False)]).endswith(words)


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("0a", "0a"),
        ("abc-1", "0b"),
        ("chatcmpl-abc-1", "0b"),
        ("cmpl-abc-1", "0b"),
        ("cmpl-own", "0c"),
        ("resp_0123", "0d"),
        (None, "0e"),
        ("resp_0124", None),
        (response_digest("resp_0123"), None),
        ("bc-1", None),
    ],
)
def test_a_request_is_found_by_any_of_its_ids(tmp_path, wanted, found):
    write(
        tmp_path / "1.jsonl",
        [
            request(id="0e", time=1100, request_id="own"),
            request(id="0b", time=1050, request_id="abc-1", duration_s=60),
        ],
    )
    write(
        tmp_path / "2.jsonl",
        [
            request(id="0a", request_id="abc-1"),
            request(id="0c", request_id="cmpl-own"),
            request(id="0d", response_id=response_digest("resp_0123")),
        ],
    )

    record = find_decision(LogReader(tmp_path), wanted)

    assert (record and record.id) == found


@given(st.text("ab\n", max_size=60), st.integers(1, 20))
def test_a_backward_search_finds_what_a_forward_one_does(tmp_path_factory, text, chunk_bytes):
    path = tmp_path_factory.getbasetemp() / "backwards"
    path.write_text(text)
    expected = [line for line in text.encode().splitlines(keepends=True) if b"ab" in line]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_CHUNK_BYTES", chunk_bytes)
        assert list(reader._lines_backwards(path, lambda: b"ab")) == expected[::-1]
