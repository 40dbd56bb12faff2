"""The prompts that were sent to one pod and await prefill, and how events are matched to them."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from picker.core.facts import TokensStored
from picker.core.index.keys import TOKEN_BYTES, Prompt, TokenPrompt, block_keys, pack, unpack
from picker.core.index.tree import Span

# An event can trail the response, so a few served prompts are kept.
_RECENT_PROMPTS = 4
_RECENT_TOKENS = 1 << 17  # Of them all, though the latest is kept whatever its length.
_PROMPTS_SEARCHED = 16
_MAX_LOST = 256


class Fallback(NamedTuple):
    """A request on a pod that is routed by history, while its events are still being judged."""

    pending: "PendingBlocks"  # In that history.
    hit_by_events: int  # In tokens.


@dataclass(slots=True, eq=False)
class PendingBlocks:
    """The blocks that a request in flight will store. Lengths are in blocks, as of its pick."""

    prompt: Prompt
    block_size: int
    made_at: int
    confirmed_length: int
    known_length: int  # Confirmed or inferred.
    confirmable_length: int  # What events could confirm.
    path: list[Span] = field(repr=False)  # The whole prompt's.
    spans: list[Span] = field(repr=False)  # The part after `known_length`.
    was_silent: bool = False  # It was prefilled, and an event that it owed had not come.
    fallback: Fallback | None = None

    @property
    def awaits_event(self) -> bool:
        return self.known_length < self.confirmable_length

    @property
    def shows_first_token(self) -> bool:
        """Whether the event for its last block marks the end of its prefill."""
        whole = self.confirmable_length >= self.prompt.tokens // self.block_size
        return whole and self.awaits_event


class PendingPrompts:
    """One pod's pending blocks, and the last few prompts that it served."""

    def __init__(self) -> None:
        self.open: dict[PendingBlocks, None] = {}  # Oldest first.
        self._awaiting: dict[int, list[PendingBlocks]] = {}  # By the node that they end in.
        self._served: deque[Prompt] = deque(maxlen=_RECENT_PROMPTS)
        self._lost: set[int] = set()  # Where chains of events that could not be placed end.

    def add(self, pending: PendingBlocks) -> None:
        self.open[pending] = None
        if pending.path and pending.awaits_event:
            self._awaiting.setdefault(pending.path[-1][0].number, []).append(pending)

    def remove(self, pending: PendingBlocks) -> None:
        del self.open[pending]
        if pending.path and pending.awaits_event:
            number = pending.path[-1][0].number
            self._awaiting[number].remove(pending)
            if not self._awaiting[number]:
                del self._awaiting[number]

    def ending_in(self, spans: list[Span]) -> list[PendingBlocks]:
        """Those that await an event, and whose last block is in these spans."""
        return [
            pending
            for node, start, blocks in spans
            for pending in self._awaiting.get(node.number, ())
            if start < pending.path[-1][2] <= start + blocks
        ]

    def note_served(self, prompt: Prompt) -> None:
        if isinstance(prompt, TokenPrompt):  # A peer's has no tokens to search.
            served = self._served
            served.append(prompt)
            while len(served) > 1 and sum(each.tokens for each in served) > _RECENT_TOKENS:
                served.popleft()

    def recent(self) -> list[Prompt]:
        """The prompts that an event may be about, likeliest first."""
        in_flight = (each.prompt for each in islice(self.open, _PROMPTS_SEARCHED))
        return [prompt for prompt in (*in_flight, *reversed(self._served)) if prompt.exact]

    def prefix_of_ending(self, tokens: bytes, block_size: int, seed: int) -> bytes | None:
        """The packed keys up to these blocks, in the first prompt that ends with them.

        It needs only keys, so it finds a peer's prompts too.
        """
        blocks = len(tokens) // TOKEN_BYTES // block_size
        for prompt in self.recent():
            keys = prompt.keys(block_size)
            for end in {(prompt.tokens - 1) // block_size, prompt.tokens // block_size}:
                if blocks < end <= len(keys):
                    theirs = block_keys(keys[end - blocks - 1], tokens, block_size, seed)
                    if unpack(theirs)[-1] == keys[end - 1]:
                        return pack(keys[: end - blocks])
        return None

    def prefix_of(self, event: TokensStored, block_size: int) -> bytes | None:
        """The packed keys up to an event's unknown parent, if its tokens fit just one place."""
        found: set[bytes] = set()
        # An answer grows a block at a time, and no prompt holds it. One search is enough.
        if len(event.hashes) > 1 or hash(event.parent) not in self._lost:
            for prompt in self.recent():
                if isinstance(prompt, TokenPrompt):
                    found |= prompt.prefixes_before(event.tokens, block_size)
        if len(found) == 1:
            return found.pop()
        self._lost.discard(hash(event.parent))
        if len(self._lost) >= _MAX_LOST:
            self._lost.clear()
        self._lost.update(map(hash, event.hashes[-1:]))
        return None
