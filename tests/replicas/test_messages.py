"""The frame parser."""

import contextlib
import struct
from typing import get_args

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.replicas import messages as m
from picker.replicas.messages import FrameReader, MalformedError, frame

names, counts = st.text("aé€😀:", max_size=20), st.integers(0, m.MAX_TOKENS)
messages = st.one_of(
    st.builds(m.Hello, counts, counts, names, st.floats(0, 1e9)),
    st.builds(m.Picked, counts, names, st.booleans(), st.none() | counts, counts, st.binary()),
    st.builds(m.FirstToken, counts),
    st.builds(m.Finished, counts, st.booleans(), st.none() | counts),
    st.builds(m.ResponseStored, names, names),
    st.builds(m.CacheWanted, names),
    st.builds(m.Part, st.binary()),
    st.builds(m.StoredPart, st.dictionaries(names, names, max_size=3)),
    st.builds(m.End, st.booleans(), st.none() | st.binary()),
    st.sampled_from([m.Heartbeat(), m.ResponsesWanted(), m.NextWanted()]),
)
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def raw(kind, body):
    return struct.pack("!IB", len(body), kind) + body


def read(*chunks):
    reader, found = FrameReader(), []
    for chunk in chunks:
        reader.feed(chunk)
        found += reader.messages()
    return found


@seeded
@given(st.lists(messages, max_size=6), st.integers(1, 100))
def test_messages_arrive_whole_however_the_bytes_are_cut(sent, step):
    data = b"".join(map(frame, sent))
    assert read(*(data[i : i + step] for i in range(0, len(data), step))) == sent


@seeded
@given(messages, st.randoms(use_true_random=True))
def test_damaged_frame_is_a_message_or_malformed(message, random):
    for _ in range(30):
        data = bytearray(frame(message))
        for _ in range(random.randint(1, 3)):
            data[random.randrange(3, len(data))] = random.randrange(256)
        with contextlib.suppress(MalformedError):
            assert all(isinstance(each, get_args(m.Message)) for each in read(data))


def test_later_releases_kinds_and_fields_are_skipped():
    longer = raw(3, msgspec.msgpack.encode({"flight": 7, "new": [1, {}]}))
    assert read(raw(200, b"anything"), longer) == [m.FirstToken(7)]


def test_kinds_keep_their_numbers():
    assert [kind.__name__ for kind in get_args(m.Message)][:12] == [
        *("Hello", "Heartbeat", "Picked", "FirstToken", "Finished", "ResponseStored"),
        *("CacheWanted", "ResponsesWanted", "NextWanted", "Part", "StoredPart", "End"),
    ]


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("!IB", m.MAX_FRAME_BYTES + 1, 9),  # Refused before its body comes.
        raw(3, b""),
        raw(3, b"\x81\xa1x" + b"\x91" * 100_000),
        raw(6, b"\x81\xa3pod\xa1\xff"),
        raw(10, b"\x81\xa6pod_of\xdf\xff\xff\xff\xff"),
        frame(m.Finished(1, True, -1)),
        frame(m.ResponseStored("x" * 513, "pod")),
    ],
    ids=["huge", "empty", "deep", "not-utf8", "huge-map", "negative", "long"],
)
def test_frame_past_a_bound_is_malformed(data):
    with pytest.raises(MalformedError):
        read(data)
