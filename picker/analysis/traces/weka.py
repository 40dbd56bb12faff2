"""WEKA's coding-agent sessions: one JSON object for each conversation, with its sub-agents."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random
from typing import Annotated, Literal, NamedTuple

import msgspec

from picker.analysis.traces.id_tree import IdTree
from picker.analysis.traces.reading import ReadOptions, Trace, naming_line
from picker.analysis.traces.traffic import PodPlan, Request, Workload, coarse_block_size
from picker.errors import InputError

_Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: _Seconds
    type: str = "s"
    input: Annotated[int, msgspec.Meta(ge=0, le=1 << 24)] | None = msgspec.field(
        name="in", default=None
    )
    out: Annotated[int, msgspec.Meta(ge=0, le=10_000_000)] = 0
    hash_ids: list[int] = []
    api_time: _Seconds | None = None
    think_time: _Seconds | None = None
    requests: "list[_Entry]" = []


class _Session(msgspec.Struct):
    requests: list[_Entry]
    id: str | int = ""
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 64
    hash_id_scope: Literal["local", "global"] = "local"


class _Turn(NamedTuple):
    time_s: float  # from the start of its session
    think_s: float
    entry: _Entry


def read_weka(path: Path, options: ReadOptions) -> Trace:
    """A folder of sessions, or one file."""
    names = count(1)
    shared = IdTree(names)
    conversations: list[list[Request]] = []
    block_size = 1
    for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
        with naming_line(file, 1):
            session = msgspec.json.decode(file.read_bytes(), type=_Session, strict=False)
            tree = shared if session.hash_id_scope == "global" else IdTree(names)
            if requests := _requests(session, tree, len(conversations)):
                conversations.append(requests)
            block_size = max(block_size, session.block_size)
    if not conversations:
        raise InputError(f"{path} holds no requests")
    requests = _overlapped(conversations, Random(f"starts {options.seed}"))
    block_size = coarse_block_size(block_size, requests)
    workload = Workload("weka", requests, (PodPlan(),) * 8, block_size=block_size, ttft_slo_s=10.0)
    return Trace(workload, [])


def _requests(session: _Session, tree: IdTree, conversation: int) -> list[Request]:
    turns = sorted(_turns(session.requests, 0.0), key=lambda turn: turn.time_s)
    requests = []
    for time_s, think_s, entry in turns:
        assert entry.input is not None
        requests.append(
            Request(
                time_s - turns[0].time_s,
                tree.segments(entry.hash_ids, session.block_size, entry.input),
                max(1, entry.out),
                conversation=conversation,
                think_s=think_s,
            )
        )
    return requests


def _turns(entries: list[_Entry], start_s: float) -> Iterator[_Turn]:
    answered_s = None
    for entry in entries:
        if entry.type == "subagent":
            yield from _turns(entry.requests, start_s + entry.t)
            continue
        think_s = entry.think_time
        if think_s is None:
            think_s = 0.0 if answered_s is None else entry.t - answered_s
        answered_s = entry.t + (entry.api_time or 0.0)
        yield _Turn(start_s + entry.t, max(0.0, think_s), entry)


def _overlapped(conversations: list[list[Request]], random: Random) -> list[Request]:
    """All requests on one clock. Each conversation falls at random within the longest one."""
    longest_s = max(turns[-1].arrival_s for turns in conversations)
    requests = []
    for turns in conversations:
        start_s = random.uniform(0, longest_s - turns[-1].arrival_s)
        requests += [turn._replace(arrival_s=start_s + turn.arrival_s) for turn in turns]
    return sorted(requests, key=lambda request: request.arrival_s)
