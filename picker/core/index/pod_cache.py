"""What we believe one pod's prefix cache holds."""

from collections.abc import Sequence
from itertools import count

from picker.core.facts import (
    BlocksOffloaded,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheIsHybrid,
    EventsLost,
    Handle,
    Observation,
    PodMetrics,
    TokensStored,
    WindowStored,
)
from picker.core.index.engine_hashes import BLOCKS_PER_STRETCH, Stretch, pack_handles
from picker.core.index.hit_rule import Window, window_of
from picker.core.index.keys import (
    TEXT_BLOCK_SIZE,
    Prompt,
    announceable_blocks,
    root_key,
)
from picker.core.index.orphans import Orphans
from picker.core.index.packing import KEY_BYTES, block_keys, pack, unpack
from picker.core.index.pending import Claim
from picker.core.index.pod_blocks import Holdings
from picker.core.index.prefix_index import Roster
from picker.core.index.tree import CPU, MAIN, STORAGE, WINDOW, Place, bitmap, cut

_TIER_NUMBERS: dict[str | None, int] = {
    None: MAIN,
    "cpu": CPU,
    "storage": STORAGE,
    "window": WINDOW,
}

# Used until the pod's events or metrics say otherwise.
_ASSUMED_BLOCK_SIZE = 16
_ASSUMED_CACHE_TOKENS = 400_000
# After this many prefills in a row with no event, the stream is taken for dead.
_SILENT_PREFILLS = 32
_UNCHECKED_BLOCKS = 256


class PodCache:
    def __init__(self, roster: Roster, slot: int, key_seed: int) -> None:
        self.slot = slot
        self.index = roster.index
        self.roster = roster
        self._key_seed = key_seed
        self._clock = count(1)
        self.holdings = Holdings(self.index, self._clock)
        self._claims: dict[Claim, None] = {}
        self._awaiting: dict[int, list[Claim]] = {}  # By the run that they end in.
        self._orphans = Orphans()
        self._silent_prefills = self._unchecked_blocks = 0
        self._size_is_from_events = False
        self._caches_prefixes = True
        self.is_abandoned = False
        self.hears_events = False
        self.is_hybrid = False  # Whether the pod may reuse less than its main cache holds.
        self.window: Window | None = None
        self.block_size = _ASSUMED_BLOCK_SIZE
        self.capacity_tokens = _ASSUMED_CACHE_TOKENS
        self.orphan_blocks = 0
        self.dropped_blocks = 0
        self._enrol()

    @property
    def blocks(self) -> int:
        held = self.holdings
        named = sum(table.blocks for table in held.handles)
        return named + held.history.blocks + held.text_history.blocks

    def block_size_for(self, prompt: Prompt) -> int:
        return self.block_size if prompt.exact else TEXT_BLOCK_SIZE

    def has_announced(self, prompt: Prompt) -> bool:
        blocks = announceable_blocks(prompt, self.block_size)
        path = self.index.find(pack(prompt.keys(self.block_size)[:blocks])) if blocks else []
        last = cut(path, blocks - 1, blocks)
        return any(self.holdings.announced(run) >> block & 1 for run, block, _ in last)

    def learn_shape(self, metrics: PodMetrics) -> None:
        if self._caches_prefixes != (metrics.prefix_caching is not False):
            self._caches_prefixes = not self._caches_prefixes
            self._enrol()
        if metrics.block_size and not self._size_is_from_events:
            self.resize(metrics.block_size)
        self.capacity_tokens = metrics.cache_tokens or self.capacity_tokens
        self.trim()

    def observe(self, fact: Observation) -> Sequence[Claim]:
        """Returns the claims whose last block this announces."""
        match fact:
            case TokensStored() if len(fact.handles) == 1 and self._append(fact):
                self._stored(1)
            case TokensStored() | BlocksStored():
                return self._store(fact)
            case BlocksRemoved():
                self.holdings.evict(pack_handles(fact.handles[::-1]), _TIER_NUMBERS[fact.tier])
            case BlocksOffloaded():
                self._offload(pack_handles(fact.handles), _TIER_NUMBERS[fact.tier])
            case WindowStored():
                window = window_of(fact.window_tokens, fact.block_size, self.block_size)
                # A group whose hashes match none of the main cache's would veto every hit.
                if window and self._offload(pack_handles(fact.handles), WINDOW):
                    self.window = window
            case CacheIsHybrid():
                self.is_hybrid = True
            case CacheCleared():
                self.is_hybrid = False
                self.clear()
            case EventsLost():
                self.doubt()
        return ()

    def doubt(self) -> None:
        """Turns announced blocks into history, so that those with a lost removal age out."""
        self.holdings.doubt()
        self.trim()

    def clear(self) -> None:
        """Forgets all but the prompts in flight."""
        self._renew()
        self._size_is_from_events = False

    def claim(self, prompt: Prompt, keys: bytes) -> Claim:
        size = self.block_size_for(prompt)
        path = self.index.grow(self.index.start, keys)
        announced, settled = self.holdings.depths(path)
        announceable = announceable_blocks(prompt, size)
        claimed = cut(path, settled, len(keys))
        now = next(self._clock)
        claim = Claim(prompt, size, now, announced, settled, announceable, path, claimed)
        self._claims[claim] = None
        self.holdings.claim(claimed)
        if path:
            path[-1][0].users += 1
            if claim.awaits_event:
                self._awaiting.setdefault(path[-1][0].number, []).append(claim)
        return claim

    def release(self, claim: Claim, *, prefilled: bool) -> None:
        if claim not in self._claims:
            return
        del self._claims[claim]
        if not claim.path:
            return
        last_run = claim.path[-1][0]
        if claim.awaits_event:
            waiting = self._awaiting[last_run.number]
            waiting.remove(claim)
            if not waiting:
                del self._awaiting[last_run.number]
        if prefilled and claim.block_size == self.block_size_for(claim.prompt):
            self._remember(claim)
        self.holdings.unclaim(claim.claimed)
        self.index.release(last_run)

    def abandon(self) -> None:
        """Leaves nothing in the index, so that the slot can go to another pod."""
        for claim in list(self._claims):
            self.release(claim, prefilled=False)
        self._renew()
        self.roster.leave(self.slot)
        self.index.free_lane(self.holdings.lane)
        self.is_abandoned = True

    def correct(self, claim: Claim, predicted_tokens: int, reported_tokens: int) -> None:
        """Takes the pod's word for what a served prompt hit."""
        size = claim.block_size
        if reported_tokens < predicted_tokens:
            end = min(claim.announced_depth, predicted_tokens // size)
            for run, start, blocks in cut(claim.path, reported_tokens // size, end):
                self.holdings.refute(run, bitmap(start, blocks), claim.made_at)
        elif claim.was_silent and reported_tokens // size >= claim.announceable_depth:
            # The blocks are history by now. The pod had them all, so it owed no event.
            claim.was_silent = False
            self._silent_prefills = max(0, self._silent_prefills - 1)

    def hear(self, block_size: int) -> None:
        self.resize(block_size)
        self._size_is_from_events = self.hears_events = True

    def resize(self, block_size: int) -> None:
        if block_size != self.block_size:
            self.block_size = block_size
            self._renew()

    def uses_tier(self, tier: int) -> None:
        if tier in (CPU, STORAGE):
            self.roster.offloading_lanes |= 1 << self.holdings.lane

    def trim(self) -> None:
        self.index.tidy()
        self._unchecked_blocks = 0
        held, share = self.holdings, self.roster.blocks_per_pod
        if self.roster.tree_is_full:
            share = min(share, self.blocks * 7 // 8)
        eighth = share // 8
        room = 6 * eighth
        for tier in (MAIN, WINDOW, CPU, STORAGE):
            if (table := held.handles[tier]).blocks:
                self.dropped_blocks += held.trim_handles(tier, max(0, room))
                room -= table.weight
        if held.history.blocks:
            held.trim_history(held.history, self._unaccounted_blocks(), max(0, room) + eighth)
        if held.text_history.blocks:
            held.trim_history(held.text_history, self.capacity_tokens // TEXT_BLOCK_SIZE, eighth)

    def _unaccounted_blocks(self) -> int:
        """History stands for the part of the cache that events do not account for."""
        capacity = self.capacity_tokens // self.block_size
        # It keeps a little room regardless, for blocks whose event is still on its way.
        return max(capacity - self.holdings.copies, capacity // 8)

    def _store(self, event: TokensStored | BlocksStored) -> Sequence[Claim]:
        tier = _TIER_NUMBERS[event.tier] if isinstance(event, TokensStored) else 0
        if not tier:
            self.hear(event.block_size)
        handles = pack_handles(event.keys if isinstance(event, BlocksStored) else event.handles)
        # A tier's events may leave out the salt, so what the main cache has said comes first.
        if tier and (
            event.block_size != self.block_size
            or self.holdings.handles[0].find(handles[-KEY_BYTES:])
        ):
            self._offload(handles, tier)
            return ()
        after, place = None, self.index.start
        if event.parent is not None:
            parent = self._parent(event.parent, event, tier)
            if parent is None:
                self.orphan_blocks += len(handles) // KEY_BYTES
                return ()
            after, place = parent[0] if not tier else None, (parent[0].run, parent[1] + 1)
        keys = handles if isinstance(event, BlocksStored) else self._keys(event, place)
        spans = self.index.grow(place, keys)
        self.holdings.store(spans, handles, tier, after)
        if tier:
            self.uses_tier(tier)
            self.trim()
            return ()
        self._stored(len(handles) // KEY_BYTES + BLOCKS_PER_STRETCH)
        return [
            claim
            for run, start, blocks in spans
            for claim in self._awaiting.get(run.number, ())
            if start < claim.path[-1][2] <= start + blocks
        ]

    def _append(self, event: TokensStored) -> bool:
        """The short way, for the commonest event by far."""
        if event.tier or event.parent is None or event.block_size != self.block_size:
            return False
        self._size_is_from_events = self.hears_events = True
        parent, handle = pack_handles((event.parent,)), pack_handles(event.handles)
        return self.holdings.append(parent, handle, event.tokens)

    def _stored(self, weight: int) -> None:
        self._silent_prefills = 0
        # A look at the budget costs as much as storing a block.
        self._unchecked_blocks += weight
        history = self.holdings.history
        if self._unchecked_blocks >= _UNCHECKED_BLOCKS:
            self.trim()
        elif history.blocks and history.blocks > (room := self._unaccounted_blocks()):
            self.holdings.trim_history(history, room)

    def _keys(self, event: TokensStored, place: Place) -> bytes:
        if event.parent is None:
            parent = root_key(self._key_seed, event.adapter, event.salt)
        else:
            parent = unpack(place[0].keys)[place[1] - 1]
        return block_keys(parent, event.tokens, event.block_size)

    def _parent(
        self, parent: Handle, event: TokensStored | BlocksStored, tier: int
    ) -> tuple[Stretch, int] | None:
        """An unknown one is looked for in the prompts sent here."""
        handle, tables = pack_handles((parent,)), self.holdings.handles
        known = tables[0].find(handle) or (tables[tier].find(handle) if tier else None)
        if known or tier or isinstance(event, BlocksStored):
            return known
        prefix = self._orphans.prefix_of(event, (claim.prompt for claim in self._claims))
        if prefix is None:
            return None
        run, _, blocks = self.index.grow(self.index.start, prefix)[-1]
        self.holdings.name((run, blocks - 1, 1), handle, 0)
        return tables[0].find(handle)

    def _offload(self, handles: bytes, tier: int) -> bool:
        """Returns whether the main cache knew any of them."""
        held = self.holdings
        known = list(held.handles[MAIN].locate(handles))
        for stretch, bits in reversed(known):
            blocks = bits.bit_count()
            start = bits.bit_length() - blocks
            held.store([(stretch.run, start, blocks)], stretch.part(start, blocks), tier)
            self.uses_tier(tier)
        self.trim()
        return bool(known)

    def _remember(self, claim: Claim) -> None:
        held, prompt = self.holdings, claim.prompt
        is_new = False
        # The engine evicts a prompt's tail before its head.
        for run, start, blocks in reversed(cut(claim.path, claim.announced_depth, 1 << 62)):
            if bits := bitmap(start, blocks) & ~held.announced(run):
                held.remember(run, bits, is_text=not prompt.exact)
                is_new = True
        if is_new and prompt.exact:
            self._orphans.note_served(prompt)
            owed = cut(claim.path, claim.settled_depth, claim.announceable_depth)
            claim.was_silent = any(bitmap(at, n) & ~held.announced(run) for run, at, n in owed)
            self._silent_prefills += claim.was_silent
            if self.hears_events and self._silent_prefills >= _SILENT_PREFILLS:
                self.hears_events = False
                held.doubt()
        self.trim()

    def _renew(self) -> None:
        """Moves to an empty lane, which is quick however much the old one holds."""
        if self.is_abandoned:
            return
        old, self.holdings = self.holdings, Holdings(self.index, self._clock)
        self.window = None
        for claim in self._claims:
            self.holdings.claim(claim.claimed)
        self._enrol()
        old.discard()

    def _enrol(self) -> None:
        size = self.block_size if self._caches_prefixes else None
        self.roster.enter(self.slot, self.holdings.lane, size)
        for tier, table in enumerate(self.holdings.handles):
            if table.blocks:
                self.uses_tier(tier)
