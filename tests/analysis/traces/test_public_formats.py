"""WEKA's, Bailian's and Azure's traces: what they hold, however they were saved."""

import csv
import io
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.analysis.traces import ReadOptions, Request, block_keys, ceilings, read_trace
from picker.analysis.traces.id_tree import IdTree
from picker.errors import InputError

START = datetime(2023, 11, 30, 23, 59, 58, tzinfo=UTC)  # so that it runs into the next month
OFFSETS_S = [0, 1.25, 2.5, 61.125]


def turn(t, ids, tail=10, **more):
    return {"t": t, "type": "n", "in": 64 * len(ids) + tail, "out": 7, "hash_ids": ids, **more}


def session(name, scope="local"):
    helper = {"t": 20, "type": "subagent", "requests": [turn(0, [8, 9]), turn(4, [8, 9, 10])]}
    turns = [turn(0, [1, 2], api_time=2), turn(5, [1, 2, 3]), helper]
    turns.append(turn(30, [1, 2, 3, 4], think_time=6.5))
    return {"id": name, "block_size": 64, "hash_id_scope": scope, "requests": turns}


def chat(chat_id, parent, timestamp, tokens, ids):
    lengths = {"input_length": tokens, "output_length": 5}
    names = {"chat_id": chat_id, "parent_chat_id": parent, "type": "text"}
    return {**names, "timestamp": timestamp, **lengths, "hash_ids": ids}


def azure(spell=lambda time: time.strftime("%Y-%m-%d %H:%M:%S.%f0")):
    times = [START + timedelta(seconds=offset_s) for offset_s in OFFSETS_S]
    return [
        {"TIMESTAMP": spell(time), "ContextTokens": tokens, "GeneratedTokens": 44}
        for time, tokens in zip(times, [374, 1000, 12_345, 91], strict=True)
    ]


RECORDS = {
    "weka": [session("a"), session("b")],
    "bailian": [
        chat(1, -1, 100.5, 40, [1, 2, 3]),
        chat(2, -1, 101.25, 40, [9, 2, 3]),
        chat(3, 1, 104.5, 70, [1, 2, 4, 5, 6]),
        chat(4, 77, 105, 16, [7]),
    ],
    "azure": azure(),
    "mooncake": [
        {"timestamp": 1500 * n, "input_length": 1024, "output_length": 3, "hash_ids": [0, n]}
        for n in range(4)
    ],
    "requests": [{"timestamp": 9 * n, "prompt": "ab" * 96, "max_tokens": n + 1} for n in range(4)],
}


def lines(records):
    return "\n".join(map(json.dumps, records))


def respelled(value, spell):
    if isinstance(value, dict):
        return {key: respelled(each, spell) for key, each in value.items()}
    if isinstance(value, list):
        return [respelled(each, spell) for each in value]
    return value if isinstance(value, str) else spell(value)


def table(records, separator=",", spell=str, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, **dialect)
    writer.writerow(records[0])
    for record in records:
        writer.writerow(spell(v) if isinstance(v, int | float) else v for v in record.values())
    return text.getvalue()


def german(number):
    return f"{number:,.3f}".translate(str.maketrans(",.", ".,"))


AS_JSON = {
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented objects": lambda records: "\n".join(json.dumps(r, indent=1) for r in records),
    "floats": lambda records: lines(respelled(records, float)),
    "text": lambda records: lines(respelled(records, str)),
    "floats as text": lambda records: lines(respelled(records, lambda n: str(float(n)))),
    "title": lambda records: "Export of 3 May\n\n" + lines(records),
    "reversed": lambda records: lines(records[::-1]),
}
AS_TABLE = {
    "commas": table,
    "tabs": lambda records: table(records, "\t"),
    "quoted": lambda records: table(records, quoting=csv.QUOTE_ALL),
    "title and empty rows": lambda records: f"Export,,\n,,\n{table(records)},,\n\n",
    "decimals": lambda records: table(records, spell=float),
    "thousands": lambda records: table(records, spell=lambda number: f"{number:,.3f}"),
    "german": lambda records: table(records, ";", german),
    "upper case": lambda records: table([{k.upper(): v for k, v in r.items()} for r in records]),
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace", ReadOptions(**options)).workload

    return read


def hit_tokens(workload, block_size):
    share = ceilings(workload.requests, block_size=block_size, pooled_tokens=0).infinite
    return round(share * sum(request.prompt_tokens for request in workload.requests))


def totals(workload):
    requests = workload.requests
    inputs, outputs = (r.prompt_tokens for r in requests), (r.output_tokens for r in requests)
    return len(requests), sum(inputs), sum(outputs)


def test_weka_sample_has_its_known_totals_and_ceilings(shared_data):
    workload = read_trace(shared_data / "traces" / "weka", ReadOptions()).workload
    assert totals(workload) == (1245, 85_585_442, 624_588)
    assert len({request.conversation for request in workload.requests}) == 46
    seen, hits = set(), 0
    for request in workload.requests:
        keys = block_keys(request, 64)
        hits += 64 * len(seen.intersection(keys))
        seen.update(keys)
    assert hits == 79_969_408
    assert hit_tokens(workload, 64) / 85_585_442 == pytest.approx(0.9344, abs=5e-5)
    assert hit_tokens(workload, workload.block_size) / 85_585_442 == pytest.approx(0.9313, abs=1e-4)
    assert sum(len(request.segments) for request in workload.requests) < 5 * 1245


def test_azure_sample_has_its_known_totals(shared_data):
    workload = read_trace(shared_data / "traces" / "azure_conv_2023.csv", ReadOptions()).workload
    assert totals(workload) == (2000, 2_209_565, 529_807)
    assert workload.duration_s == pytest.approx(424.26, abs=0.005)
    assert hit_tokens(workload, 16) == 0


def test_sub_agent_is_part_of_its_session_at_its_own_times(read):
    requests = read(lines([session("a")])).requests
    assert [request.arrival_s for request in requests] == [0, 5, 20, 24, 30]
    assert [request.think_s for request in requests] == [0, 3, 0, 4, 6.5]
    assert [request.prompt_tokens for request in requests] == [138, 202, 138, 202, 266]
    assert {request.conversation for request in requests} == {0}


@pytest.mark.parametrize(("scope", "blocks"), [("local", 7 + 7), ("global", 7 + 14)])
def test_sessions_share_ids_only_if_they_are_global(tmp_path, read, scope, blocks):
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "._a.json").write_bytes(b"\0\5")
    for name in "ab":
        (tmp_path / "all" / f"{name}.json").write_text(json.dumps(session(name, scope)))
    workload = read_trace(tmp_path / "all", ReadOptions()).workload
    assert hit_tokens(workload, 64) == 64 * blocks
    assert workload == read(lines([session("a", scope), session("b", scope)]))


def test_bailian_has_seconds_small_blocks_and_parents(read):
    workload = read(lines(RECORDS["bailian"]))
    turns = [(r.arrival_s, r.conversation, r.think_s) for r in workload.requests]
    assert turns == [(0, 0, 0), (0.75, 1, 0), (4, 0, 4), (4.5, 3, 0)]
    assert hit_tokens(workload, 16) == 32  # the second's later ids match, but follow another start


@pytest.mark.parametrize("saved_as", AS_JSON)
@pytest.mark.parametrize("kind", RECORDS)
def test_json_reads_the_same_however_it_was_saved(read, kind, saved_as):
    assert read(AS_JSON[saved_as](RECORDS[kind])) == read(lines(RECORDS[kind]))


@pytest.mark.parametrize("saved_as", AS_TABLE)
@pytest.mark.parametrize("kind", ["azure", "bailian", "mooncake"])
def test_table_reads_the_same_however_it_was_saved(read, kind, saved_as):
    text, plain = AS_TABLE[saved_as](RECORDS[kind]), read(lines(RECORDS[kind]))
    assert read(text) == read(text, "utf-16") == plain


@pytest.mark.parametrize("mark", [",", ".", " ", "'"])
def test_counts_may_have_their_thousands_marked(read, mark):
    text = table(azure(), ";", lambda count: f"{count:,}".replace(",", mark))
    assert [request.prompt_tokens for request in read(text).requests] == [374, 1000, 12_345, 91]


@pytest.mark.parametrize(
    "spell",
    [
        lambda time: time.isoformat(),  # which leaves out decimals that are zero
        lambda time: (time + timedelta(hours=time.second % 2)).strftime(
            f"%Y-%m-%dT%H:%M:%S.%f+0{time.second % 2}:00"
        ),
        lambda time: time.strftime("%m/%d/%Y %I:%M:%S.%f %p"),
        lambda time: time.strftime("%d.%m.%y %H:%M:%S,%f"),
        lambda time: time.strftime("%a, %d %b %Y %H:%M:%S.%f GMT"),
        lambda time: time.timestamp(),
        lambda time: round(time.timestamp() * 1000),
        lambda time: 25_569 + time.timestamp() / 86_400,  # a spreadsheet's days
    ],
)
def test_times_may_be_spelled_in_many_ways(read, spell):
    times_s = [request.arrival_s for request in read(table(azure(spell))).requests]
    assert times_s == pytest.approx(OFFSETS_S, abs=1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(azure(lambda t: t.strftime(f"0{t.day % 2 + 1}/03/2024 %X"))), "day or the month"),
        (table(azure(lambda time: time.strftime("%M:%S.0"))), "line 2: .* not a date and a time"),
        (table(azure()).replace("374", "3.74"), "line 2: .*ContextTokens"),
        (table(azure()).replace("12345", "12,345"), "line 4: 4 cells under 3"),
        (table(RECORDS["mooncake"], spell=lambda n: f"{n:,}"), "line 3: .* or thousands"),
        (json.dumps(RECORDS["mooncake"], indent=1)[:-1], "cut short"),
        (lines([chat(1, -1, 0, 502, [1])]), "line 1: 502 tokens need"),
        (lines([{"requests": [{"t": 3, "in": 9}]}]), "needs both `in` and `out`"),
        (lines([{"requests": []}]), "holds no requests"),
        (table(azure()).splitlines()[0], "holds no requests"),
        ("when,size\n1,2", "does not start with"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_file_that_could_mean_two_things_or_none_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=6), st.integers(1, 3)), max_size=8))
def test_prompts_share_exactly_their_common_leading_ids(prompts):
    tree, keys = IdTree(count(1)), []
    for ids, tail in prompts:
        segments = tree.segments(msgspec.Raw(json.dumps(ids)), 4, 4 * len(ids) + tail)
        assert Request(0, segments, 1).prompt_tokens == 4 * len(ids) + tail
        keys.append(block_keys(Request(0, segments, 1), 4))
    for (ids, _), its_keys in zip(prompts, keys, strict=True):
        for (others, _), other_keys in zip(prompts, keys, strict=True):
            common = sum(ids[:n] == others[:n] for n in range(1, min(len(ids), len(others)) + 1))
            assert len(set(its_keys) & set(other_keys)) == common


@pytest.mark.parametrize(
    "text",
    [
        lines(RECORDS["weka"]),
        json.dumps(RECORDS["bailian"], indent=1),
        table(RECORDS["bailian"], ";", german),
        table(azure()),
        table(azure(lambda time: time.timestamp())),
    ],
    ids=["weka", "bailian", "bailian table", "azure", "azure in seconds"],
)
@settings(max_examples=60)
@given(at=st.floats(0, 1), junk=st.text('0123456789-+.,;:e"[]{}\n\0 n\u0663', max_size=4))
def test_damaged_file_is_read_or_refused_cleanly(tmp_path_factory, text, at, junk):
    path, cut = tmp_path_factory.getbasetemp() / "damaged-public", int(at * len(text))
    path.write_text(text[:cut] + junk + text[cut + 1 :])
    with suppress(InputError):
        requests = read_trace(path, ReadOptions(closed_loop=True)).workload.requests
        times_s = [request.arrival_s for request in requests]
        assert times_s == sorted(times_s)
        assert all(request.prompt_tokens > 0 < request.output_tokens for request in requests)
