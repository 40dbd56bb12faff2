"""WEKA's coding-agent sessions: one JSON object for each conversation, with its sub-agents."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random
from typing import Annotated, Literal, NamedTuple

import msgspec

from picker.analysis.traces.id_tree import IdTree
from picker.analysis.traces.reading import (
    OutputTokens,
    ReadOptions,
    Time,
    Trace,
    naming_line,
    records_of,
)
from picker.analysis.traces.traffic import DEFAULT_FLEET, Request, Workload, coarse_block_size
from picker.errors import InputError

_TTFT_SLO_S = 10.0  # about what a prompt of the median length takes with no hit
_NO_IDS = msgspec.Raw(b"[]")


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: Time
    type: str = "s"
    prompt_tokens: Annotated[int, msgspec.Meta(ge=0, le=1 << 24)] | None = msgspec.field(
        name="in", default=None
    )
    out: OutputTokens | None = None
    hash_ids: msgspec.Raw = _NO_IDS
    api_time: Time | None = None
    think_time: Time | None = None
    requests: "list[_Entry]" = []


class _Session(msgspec.Struct):
    requests: list[_Entry]
    id: str | int = ""
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)] = 64
    # Sessions share block ids only if this is "global".
    hash_id_scope: Literal["local", "global"] = "local"


class _Turn(NamedTuple):
    time_s: float  # from the start of its session
    think_s: float
    entry: _Entry


def session_files(folder: Path) -> list[Path]:
    """Without hidden files, such as those that macOS adds to an archive."""
    files = [*folder.glob("*.json"), *folder.glob("*.json.gz")]
    return sorted(file for file in files if not file.name.startswith("."))


def read_weka(path: Path, options: ReadOptions) -> Trace:
    """A folder of sessions, or one file. A sub-agent's requests are turns of its session."""
    files = session_files(path) if path.is_dir() else [path]
    sessions = [(each, file, line) for file in files for line, each in records_of(file, _Session)]
    sessions.sort(key=lambda found: str(found[0].id))
    names = count(1)
    shared = IdTree(names)
    conversations: list[list[Request]] = []
    for session, file, line in sessions:
        tree = shared if session.hash_id_scope == "global" else IdTree(names)
        with naming_line(file, line):
            if requests := _requests(session, tree, len(conversations)):
                conversations.append(requests)
    if not conversations:
        raise InputError(f"{path} holds no requests")
    requests = _overlapped(conversations, Random(f"starts {options.seed}"))
    block_size = coarse_block_size(min(each.block_size for each, _, _ in sessions), requests)
    workload = Workload(
        "weka", requests, DEFAULT_FLEET, block_size=block_size, ttft_slo_s=_TTFT_SLO_S
    )
    notes = []
    if len(conversations) > 1 and not options.closed_loop:
        notes.append(
            "the sessions do not say how they overlapped, so each starts at random within the "
            "longest; --concurrency plays them as agents do"
        )
    return Trace(workload, notes)


def _requests(session: _Session, tree: IdTree, conversation: int) -> list[Request]:
    turns = sorted(_turns(session.requests, 0.0), key=lambda turn: turn.time_s)
    return [
        Request(
            time_s - turns[0].time_s,
            tree.segments(entry.hash_ids, session.block_size, entry.prompt_tokens or 1),
            entry.out or 1,
            conversation=conversation,
            think_s=think_s,
        )
        for time_s, think_s, entry in turns
    ]


def _turns(entries: list[_Entry], start_s: float) -> Iterator[_Turn]:
    answered_s = None
    for entry in sorted(entries, key=lambda entry: entry.t):
        if entry.type == "subagent":
            yield from _turns(entry.requests, start_s + entry.t)
            continue
        if entry.prompt_tokens is None or entry.out is None:
            raise ValueError(f"the request at t = {entry.t:g} needs both `in` and `out`")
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
