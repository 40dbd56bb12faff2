"""What we believe one pod's prefix cache holds."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from picker.core._holdings import AnnouncedBlocks, ClaimedBlocks, RememberedBlocks
from picker.core._index import (
    ANNOUNCED,
    ANY_SOURCE,
    BITS_PER_POD,
    CLAIMED,
    REMEMBERED,
    BlockIndex,
    Match,
)
from picker.core._observations import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    EventsLost,
    Handle,
    Observation,
    PodMetrics,
    TokensStored,
)
from picker.core._prompt import TEXT_BLOCK_SIZE, Prompt, TokenPrompt, chain_keys, root_key

# Used until the pod's events or metrics say otherwise.
_ASSUMED_BLOCK_SIZE = 16
_ASSUMED_CACHE_TOKENS = 400_000
# An event can trail the response, so a few served prompts are kept to place an orphan in.
_RECENT_PROMPTS = 4
_PROMPTS_SEARCHED = 16
# After this many prefills in a row with no event, the stream is taken for dead.
_SILENT_PREFILLS = 32


@dataclass(slots=True, eq=False)
class Claim:
    """A prompt on its way into a pod's cache."""

    prompt: Prompt
    block_size: int
    announced_depth: int
    claimed: Sequence[int]

    @property
    def shows_first_token(self) -> bool:
        """Whether the event for its last block marks the end of its prefill."""
        keyed_blocks = len(self.prompt.keys(self.block_size))
        whole = keyed_blocks >= self.prompt.tokens // self.block_size
        return whole and self.prompt.exact and bool(self.claimed)


class PodCache:
    def __init__(self, index: BlockIndex, slot: int, key_seed: int) -> None:
        shift = slot * BITS_PER_POD
        self.slot = slot
        self._index = index
        self._key_seed = key_seed
        self._awaiting: dict[int, list[Claim]] = {}
        self._announced_bit = ANNOUNCED << shift
        self._settled_bits = (ANNOUNCED | REMEMBERED) << shift
        self._any_bits = ANY_SOURCE << shift
        self._announced = AnnouncedBlocks(index, self._announced_bit)
        self._claimed = ClaimedBlocks(index, CLAIMED << shift)
        self._history = RememberedBlocks(index, REMEMBERED << shift)
        # Events announce the same content under other keys, so text needs a history of its own.
        self._text_history = RememberedBlocks(index, REMEMBERED << shift)
        self._claims: dict[Claim, Callable[[], None]] = {}
        self._recent: deque[Prompt] = deque(maxlen=_RECENT_PROMPTS)
        self._silent_prefills = 0
        self._max_blocks = 0
        self._size_is_from_events = False
        self._caches_prefixes = True
        self.hears_events = False
        self.block_size = _ASSUMED_BLOCK_SIZE
        self.capacity_tokens = _ASSUMED_CACHE_TOKENS
        self.orphan_blocks = 0
        self.dropped_blocks = 0

    @property
    def blocks(self) -> int:
        return len(self._announced.key_of) + len(self._history) + len(self._text_history)

    def block_size_for(self, prompt: Prompt) -> int:
        return self.block_size if prompt.exact else TEXT_BLOCK_SIZE

    def cached_tokens(self, match: Match, prompt_tokens: int, block_size: int) -> int:
        depth = match.depth(self._any_bits)
        if not depth or not self._caches_prefixes:
            return 0
        # The engine always computes the last token, so the block that holds it is no hit.
        return block_size * min(depth, (prompt_tokens - 1) // block_size)

    def has_announced(self, prompt: Prompt) -> bool:
        keys = prompt.keys(self.block_size_for(prompt))
        return bool(keys) and not self._index.lacking(keys[-1:], self._announced_bit)

    def limit_to(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._trim()

    def learn_shape(self, metrics: PodMetrics) -> None:
        self._caches_prefixes = metrics.prefix_caching is not False
        if metrics.block_size and not self._size_is_from_events:
            self._resize(metrics.block_size)
        if metrics.cache_tokens and metrics.cache_tokens != self.capacity_tokens:
            self.capacity_tokens = metrics.cache_tokens
            self._trim()

    def observe(self, fact: Observation) -> Sequence[Claim]:
        """Returns the claims whose last block this announces."""
        match fact:
            case BlocksStored():
                return self.store(fact.keys, fact.keys, fact.block_size)
            case TokensStored():
                return self._store_tokens(fact)
            case BlocksRemoved():
                self.evict(fact.handles)
            case CacheCleared():
                self.clear()
            case EventsLost():
                self.doubt()
        return ()

    def _store_tokens(self, event: TokensStored) -> Sequence[Claim]:
        if event.parent is None:
            parent: int | None = root_key(self._key_seed, event.adapter, event.salt)
        else:
            parent = self.parent_key(event.parent, event.tokens, event.block_size)
        if parent is None:
            self.orphan_blocks += len(event.handles)
            return ()
        keys = chain_keys(parent, event.tokens, event.block_size)
        return self.store(event.handles, keys, event.block_size)

    def parent_key(self, handle: Handle, run: bytes, block_size: int) -> int | None:
        """The key of an event's parent. An unknown one is looked for in the prompts sent here."""
        self._hear(block_size)
        key = self._announced.key_of.get(handle)
        if key is not None:
            return key
        prompts = [claim.prompt for claim in islice(self._claims, _PROMPTS_SEARCHED)]
        found: set[int] = set()
        for prompt in (*prompts, *self._recent):
            if isinstance(prompt, TokenPrompt) and prompt.exact:
                found |= prompt.keys_before(run, block_size)
        if len(found) != 1:
            return None
        key = self._announced.key_of[handle] = found.pop()
        return key

    def store(self, handles: Sequence[Handle], keys: Sequence[int], block_size: int) -> list[Claim]:
        self._hear(block_size)
        self._silent_prefills = 0
        self._announced.store(handles, keys)
        self._history.forget(keys)
        self._trim()
        if not self._awaiting:
            return []
        return [claim for key in self._awaiting.keys() & keys for claim in self._awaiting[key]]

    def evict(self, handles: Sequence[Handle]) -> None:
        self._history.forget(self._announced.evict(handles))

    def doubt(self) -> None:
        """Turns announced blocks into history, so that those with a lost removal age out."""
        self._history.touch(reversed(self._announced.disown()))
        self._trim()

    def clear(self) -> None:
        self._announced.trim(0)
        self._history.trim(0)
        self._text_history.trim(0)
        self._size_is_from_events = False

    def claim(self, prompt: Prompt, match: Match) -> Claim:
        block_size = self.block_size_for(prompt)
        claimed = prompt.keys(block_size)[match.depth(self._settled_bits) :]
        claim = Claim(prompt, block_size, match.depth(self._announced_bit), claimed)
        self._claims[claim] = self._claimed.claim(claimed)
        if prompt.exact and claimed:
            self._awaiting.setdefault(claimed[-1], []).append(claim)
        return claim

    def release(self, claim: Claim, *, prefilled: bool) -> None:
        release = self._claims.pop(claim, None)
        if release is None:
            return
        release()
        if claim.prompt.exact and claim.claimed:
            waiting = self._awaiting[claim.claimed[-1]]
            waiting.remove(claim)
            if not waiting:
                del self._awaiting[claim.claimed[-1]]
        if prefilled and claim.block_size == self.block_size_for(claim.prompt):
            self._remember(claim)

    def abandon(self) -> None:
        """Leaves nothing in the index, so that the slot can go to another pod."""
        for claim in list(self._claims):
            self.release(claim, prefilled=False)
        self.clear()

    def correct(self, claim: Claim, predicted_tokens: int, reported_tokens: int) -> None:
        """A block that missed was not there, so the copy that the request made is its only one."""
        size = claim.block_size
        end = min(claim.announced_depth, predicted_tokens // size)
        self._announced.forget_spares(claim.prompt.keys(size)[reported_tokens // size : end])

    def _remember(self, claim: Claim) -> None:
        keys = claim.prompt.keys(claim.block_size)
        # The engine evicts a prompt's tail before its head, hence the reversals.
        if not claim.prompt.exact:
            self._text_history.touch(reversed(keys))
        elif unannounced := self._index.lacking(keys[claim.announced_depth :], self._announced_bit):
            self._history.touch(reversed(unannounced))
            self._recent.append(claim.prompt)
            self._silent_prefills += bool(claim.claimed)
            if self.hears_events and self._silent_prefills >= _SILENT_PREFILLS:
                self.hears_events = False
                self.doubt()
        self._trim()

    def _hear(self, block_size: int) -> None:
        self._resize(block_size)
        self._size_is_from_events = self.hears_events = True

    def _resize(self, block_size: int) -> None:
        if block_size != self.block_size:
            self._announced.trim(0)
            self._history.trim(0)
            self.block_size = block_size

    def _trim(self) -> None:
        eighth = self._max_blocks // 8
        self.dropped_blocks += self._announced.trim(6 * eighth)
        # History stands for the part of the cache that events do not account for. It keeps a
        # little room regardless, for blocks whose event is still on its way.
        capacity = self.capacity_tokens // self.block_size
        unaccounted = max(capacity - self._announced.copies, capacity // 8)
        self._history.trim(min(unaccounted, 7 * eighth - len(self._announced.key_of)))
        self._text_history.trim(min(self.capacity_tokens // TEXT_BLOCK_SIZE, eighth))
