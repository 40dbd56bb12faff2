import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.traces.mooncake import read_mooncake
from picker.analysis.traces.traffic import Request, Segment, block_keys, ceilings
from picker.analysis.traces.workloads import WORKLOADS, generate
from picker.errors import InputError

LINES = [
    json.dumps({"timestamp": t, "input_length": 600, "output_length": 5, "hash_ids": [0, i]})
    for i, t in enumerate([1000, 1000, 4000], 1)
]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_seeded_and_ends_at_its_rate(name):
    workload = generate(name, rate_rps=30, duration_s=400)
    assert generate(name, seed=1) == generate(name, seed=1) != generate(name, seed=2)
    assert sum(r.arrival_s > 200 for r in workload.requests) / 200 == pytest.approx(30, rel=0.15)


def test_half_the_pods_join_as_the_rate_doubles():
    workload = generate("scale-out", rate_rps=40, duration_s=200)
    assert [pod.joins_s for pod in workload.pods] == [0] * 4 + [100] * 4
    assert sum(40 < r.arrival_s < 100 for r in workload.requests) / 60 == pytest.approx(20, rel=0.1)


segments = st.lists(st.builds(Segment, st.integers(0, 2), st.integers(1, 9)), max_size=4).map(tuple)


@given(segments, segments, segments, st.integers(1, 5))
def test_keys_are_equal_exactly_where_the_content_is(head, one, other, size):
    chains = [head + one, head + other]
    a, b = ([(s.id, i) for s in chain for i in range(s.tokens)] for chain in chains)
    keys = [block_keys(Request(0, chain, 1), size) for chain in chains]
    assert len(keys[0]) == len(a) // size
    for end, (key_a, key_b) in enumerate(zip(*keys, strict=False), 1):
        assert (key_a == key_b) == (a[: end * size] == b[: end * size])


def test_small_pool_loses_the_tail_that_an_unlimited_cache_keeps():
    requests = [Request(t, (Segment(content, 21),), 1) for t, content in enumerate([1, 2, 1])]
    found = ceilings(requests, block_size=10, pooled_tokens=30, scored_from_s=2)
    assert found == pytest.approx((20 / 21, 10 / 21))


def test_trace_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "plain").write_text("\n".join(LINES))
    (tmp_path / "odd").write_bytes(gzip.compress("\r\n\r\n".join(LINES[::-1]).encode("utf-8-sig")))
    trace = read_mooncake(tmp_path / "plain")
    assert trace == read_mooncake(tmp_path / "odd")
    assert trace.requests[2] == Request(3.0, ((0, 512), (3, 88)), 5)
    assert trace.at_rate(3).requests[2].arrival_s == pytest.approx(1.0)


@pytest.mark.parametrize("broken", ["{", "[]", LINES[0].replace("600", "6000")])
def test_broken_line_is_named_by_number(tmp_path, broken):
    (tmp_path / "trace").write_text(f"{LINES[0]}\n\n{broken}\n")
    with pytest.raises(InputError, match="line 3"):
        read_mooncake(tmp_path / "trace")


@given(st.integers(0, 200), st.binary(max_size=4), st.booleans())
def test_damaged_trace_is_read_or_refused_cleanly(tmp_path_factory, at, junk, zipped):
    data = "\n".join(LINES).encode()
    data = gzip.compress(data, mtime=0) if zipped else data
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(data[:at] + junk + data[at + 2 :])
    with suppress(InputError):
        assert read_mooncake(path).requests


def test_published_trace_has_its_known_ceiling(shared_data):
    trace = read_mooncake(shared_data / "mooncake" / "conversation_trace.jsonl")
    assert len(trace.requests) == 12_031
    found = ceilings(trace.requests, block_size=512, pooled_tokens=3_200_000)
    assert found.infinite == pytest.approx(0.374, abs=0.002)
