"""Places an event whose parent was announced before we listened, by a prompt sent to its pod."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice

from picker.core.facts import TokensStored
from picker.core.index.keys import Prompt, TokenPrompt

# An event can trail the response, so a few served prompts are kept.
_RECENT_PROMPTS = 4
_RECENT_TOKENS = 1 << 17  # Of them all, though the latest is kept whatever its length.
_PROMPTS_SEARCHED = 16
_MAX_LOST = 256


class Orphans:
    def __init__(self) -> None:
        self._served: deque[Prompt] = deque(maxlen=_RECENT_PROMPTS)
        self._lost: set[int] = set()  # Where chains that could not be placed end.

    def note_served(self, prompt: Prompt) -> None:
        if isinstance(prompt, TokenPrompt):  # A peer's has no tokens to search.
            served = self._served
            served.append(prompt)
            while len(served) > 1 and sum(each.tokens for each in served) > _RECENT_TOKENS:
                served.popleft()

    def prefix_of(self, event: TokensStored, in_flight: Iterable[Prompt]) -> bytes | None:
        """The packed keys up to its parent, if only one place fits."""
        found: set[bytes] = set()
        # An answer grows a block at a time, and no prompt holds it. One search is enough.
        if len(event.handles) > 1 or hash(event.parent) not in self._lost:
            for prompt in chain(islice(in_flight, _PROMPTS_SEARCHED), self._served):
                if isinstance(prompt, TokenPrompt) and prompt.exact:
                    found |= prompt.prefixes_before(event.tokens, event.block_size)
        if len(found) == 1:
            return found.pop()
        self._lost.discard(hash(event.parent))
        if len(self._lost) >= _MAX_LOST:
            self._lost.clear()
        self._lost.update(map(hash, event.handles[-1:]))
        return None
