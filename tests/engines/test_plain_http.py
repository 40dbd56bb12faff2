"""The cheap HTTP read, against answers of every shape."""

import asyncio
from itertools import pairwise
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.engines.plain_http import PlainConnection

OK = b"HTTP/1.1 200 OK\r\n"


def read(answer, cuts=()):
    """The body, and whether the connection was still open."""

    async def exchange():
        connection = PlainConnection(max_bytes=100)
        connection.connection_made(Mock())
        asking = asyncio.create_task(connection.ask(b"GET"))
        await asyncio.sleep(0)
        edges = sorted({0, len(answer), *(cut % len(answer) for cut in cuts)})
        for start, end in pairwise(edges):
            connection.data_received(answer[start:end])
        was_open = connection.is_open
        connection.connection_lost(None)
        return await asking, was_open

    return asyncio.run(exchange())


@given(st.binary(max_size=100), st.lists(st.integers(0, 200)))
def test_body_is_whole_however_it_is_cut(body, cuts):
    assert read(OK + b"Content-Length: %d\r\n\r\n%s" % (len(body), body), cuts) == (body, True)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 500 Oops\r\ncontent-length: 1\r\n\r\nx",
        OK + b"\r\nx",
        OK + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\nx",
        OK + b"content-length: 1\r\nContent-Encoding: gzip\r\n\r\nx",
        OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\nx",
        OK + b"content-length: -1\r\n\r\n",
        OK + b"content-length: 101\r\n\r\n",
        OK + b"content-length: 1\r\n\r\nxy",
        OK + b"x" * 20_000,
    ],
    ids=lambda answer: repr(answer[9:70]),
)
def test_any_other_answer_closes_the_connection(answer):
    assert read(answer) == (None, False)


def test_body_that_is_cut_short_is_not_taken():
    assert read(OK + b"content-length: 2\r\n\r\nx") == (None, True)
