"""Writing, rotating and reading the log."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.index.keys import tokens_covered
from picker.errors import InputError
from picker.records import writer as _writer
from picker.records.fingerprint import Fingerprinter
from picker.records.reader import LogReader
from picker.records.schema import DecisionRecord, FleetSnapshot
from picker.records.writer import LogWriter
from tests.support.routing import router_with, tokens
from tests.support.waiting import wait_until


def record(number, **fields):
    return DecisionRecord(version=1, id=str(number), time=0, policy="cost", reason="load", **fields)


def written(folder, records, cap=1 << 20):
    writer = LogWriter(folder, cap)
    for each in records:
        writer.write_decision(each)
    writer.close()
    return writer


def test_records_and_snapshots_come_back_from_separate_files(tmp_path):
    decision = record(1, model='a"\nb ü')
    snapshot = FleetSnapshot(version=1, time=2.0, replica="r", pods=[])
    writer = LogWriter(tmp_path, 1 << 20)
    writer.write_decision(decision)
    writer.write_snapshot(snapshot)
    wait_until(lambda: writer.written_lines == 2)

    assert list(LogReader(tmp_path).decisions()) == [decision]
    assert list(LogReader(tmp_path).snapshots()) == [snapshot]
    writer.close()


def test_the_cap_drops_the_oldest_records_and_spares_other_files(tmp_path):
    (tmp_path / "mine.jsonl").write_text("\n")
    written(tmp_path, map(record, range(2000)), cap=200_000)

    kept = [int(each.id) for each in LogReader(tmp_path).decisions()]
    assert kept == list(range(kept[0], 2000))
    assert 130_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
    assert (tmp_path / "mine.jsonl").exists()


def test_a_lost_folder_costs_lines_only_while_it_is_lost(tmp_path):
    folder = tmp_path / "log"
    writer = LogWriter(folder, 1 << 20)
    writer.write_decision(record(1))
    wait_until(lambda: writer.written_lines == 1)
    shutil.rmtree(folder)
    folder.write_text("in the way")
    writer.write_decision(record(2))
    wait_until(lambda: writer.dropped_lines == 1)
    folder.unlink()
    writer.write_decision(record(3))
    writer.close()

    assert [each.id for each in LogReader(folder).decisions()] == ["3"]


def test_a_full_queue_drops_and_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "MAX_QUEUED_BYTES", 5000)
    writer = written(tmp_path, map(record, range(1000)))

    assert writer.dropped_lines > 0
    assert writer.dropped_lines + writer.written_lines == 1000


@given(junk=st.binary(min_size=1, max_size=30).filter(lambda b: b"\n" not in b and b.strip()))
def test_a_line_that_is_no_record_is_counted_and_skipped(tmp_path_factory, junk):
    path = tmp_path_factory.mktemp("log") / "a.jsonl"
    line = b'{"version":1,"id":"a","time":0,"policy":"p","reason":"r","later_field":1}'
    path.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\n" + junk + b"\n" + line + b"\n" + line[:30])
    reader = LogReader(path.parent)

    assert (len(list(reader.decisions())), reader.skipped_lines) == (2, 2)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"version":2}\n')

    with pytest.raises(InputError, match="log format 2"):
        list(LogReader(tmp_path).decisions())


def prefix(content, secret=b"secret", **identity):
    fingerprinter = Fingerprinter(secret)
    router = router_with(key_seed=fingerprinter.key_seed)
    return fingerprinter.prefix(router.prompt(content, **identity))


@given(st.integers(0, 5000), st.integers(0, 1500))
def test_prefixes_agree_exactly_as_far_as_prompts_do(shared, extra):
    one, other = (prefix(tokens(shared) + tokens(extra, tail)) for tail in "ab")
    same = sum(a == b for a, b in zip(one, other, strict=True))

    assert one[:same] == other[:same]
    assert tokens_covered(same) <= shared < tokens_covered(same + 1)
    assert tokens_covered(len(one)) <= shared + extra < tokens_covered(len(one) + 1)


def test_prefixes_depend_on_secret_and_salt():
    plain = set(prefix(tokens(3000)))

    assert plain.isdisjoint(prefix(tokens(3000), b"another") + prefix(tokens(3000), salt="s"))
    assert Fingerprinter(b"secret").key_id != Fingerprinter(b"another").key_id


def test_short_prompts_leave_nothing_behind_and_hash_as_long_ones_do():
    fingerprinter = Fingerprinter(b"secret")
    router = router_with(key_seed=fingerprinter.key_seed)
    short = fingerprinter.prefix(router.prompt(tokens(1000)))
    assert fingerprinter._hidden.cache_info().currsize == 0
    assert fingerprinter.prefix(router.prompt(tokens(8000)))[: len(short)] == short
