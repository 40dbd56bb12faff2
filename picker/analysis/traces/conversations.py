"""Conversations found from prompts alone, for a trace that does not name them."""

from collections.abc import Hashable, Iterable, Sequence

from picker.analysis.traces.traffic import Request, block_keys


def with_conversations(requests: list[Request], block_size: int) -> list[Request]:
    """Makes each request a turn of the conversation that it continues, or the first of a new one.

    It continues an earlier request if it is longer, and holds half or more of the blocks which
    that one was the first to send. A request is continued only once, so a shared system prompt
    does not join conversations. Think time is the whole gap between the two arrivals.
    """
    keys = (block_keys(each, block_size)[: each.prompt_tokens // block_size] for each in requests)
    return conversations_by_keys(requests, keys)


def conversations_by_keys(
    requests: list[Request], prompt_keys: Iterable[Sequence[Hashable]]
) -> list[Request]:
    """As `with_conversations`, from any chained hashes of each prompt."""
    seen: set[Hashable] = set()
    last_turns: dict[Hashable, Request] = {}  # by the middle one of their new blocks
    turns: list[Request] = []
    for request, keys in zip(requests, prompt_keys, strict=True):
        tokens = request.prompt_tokens
        new = [key for key in keys if key not in seen]
        seen.update(new)
        mark = next((key for key in reversed(keys) if key in last_turns), None)
        if mark is not None and last_turns[mark].prompt_tokens < tokens:
            before = last_turns.pop(mark)
            think_s = request.arrival_s - before.arrival_s
            turn = request._replace(conversation=before.conversation, think_s=think_s)
        else:
            mark, turn = None, request._replace(conversation=len(turns))
        mark = new[len(new) // 2] if new else mark
        if mark is not None:
            last_turns[mark] = turn
        turns.append(turn)
    return turns
