"""Qwen-Bailian usage traces: a record for each request, with its parent turn and block ids."""

from itertools import count
from pathlib import Path

import msgspec

from picker.analysis.traces.id_tree import IdTree
from picker.analysis.traces.reading import (
    OutputTokens,
    PromptTokens,
    Time,
    Trace,
    naming_line,
    records_of,
)
from picker.analysis.traces.traffic import DEFAULT_FLEET, Request, Workload, coarse_block_size

BLOCK_TOKENS = 16
_NO_PARENT = -1


class _Line(msgspec.Struct):
    chat_id: int
    timestamp: Time  # seconds
    input_length: PromptTokens
    output_length: OutputTokens
    hash_ids: msgspec.Raw
    parent_chat_id: int | None = _NO_PARENT


def read_bailian(path: Path) -> Trace:
    lines = sorted(records_of(path, _Line), key=lambda each: (each[1].timestamp, each[1].chat_id))
    origin_s = lines[0][1].timestamp
    tree = IdTree(count(1))
    by_chat_id: dict[int | None, Request] = {}
    requests: list[Request] = []
    for number, line in lines:
        with naming_line(path, number):
            segments = tree.segments(line.hash_ids, BLOCK_TOKENS, line.input_length)
        arrival_s = line.timestamp - origin_s
        # A turn whose parent came before the file starts is a first turn here.
        parent = None if line.parent_chat_id == _NO_PARENT else by_chat_id.get(line.parent_chat_id)
        request = by_chat_id[line.chat_id] = Request(
            arrival_s,
            segments,
            max(1, line.output_length),
            conversation=parent.conversation if parent else len(requests),
            think_s=arrival_s - parent.arrival_s if parent else 0.0,
        )
        requests.append(request)
    block_size = coarse_block_size(BLOCK_TOKENS, requests)
    return Trace(Workload("bailian", requests, DEFAULT_FLEET, block_size=block_size), [])
