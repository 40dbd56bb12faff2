"""The prefix index: what we believe each pod has cached.

A block is known in one of three ways, and a look-up counts them alike:

- *Confirmed*: the pod's KV events said that it was stored, and none has said that it left.
- *Pending*: a request that we sent there will store it. So a burst finds its own prefix.
- *Inferred*: the pod served a prompt with it and no event spoke of it, or events were lost. Such
  blocks age out, least recently used first, from the part of the cache that events leave over.

A request goes through `keys` and `lookup`, and an event through `events` and `pod_blocks`. Both end
at `tree`, which all pods share. `hit_rule` says how much of a match an engine will reuse,
and `trust` falls back on routing history when a pod's events prove wrong.
"""

from picker.core.index.events import apply_event
from picker.core.index.keys import (
    COARSE_STEP_TOKENS,
    FINE_LIMIT_TOKENS,
    FINE_STEP_TOKENS,
    MAX_KEYED_TOKENS,
    TOKEN_BYTES,
    KeyCache,
    KeyedPrompt,
    Prompt,
    TokenPrompt,
    chain_keys,
    root_key,
    tokens_covered,
)
from picker.core.index.lookup import Lookup
from picker.core.index.pending import PendingBlocks
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import BYTES_PER_BLOCK, PrefixIndex
from picker.core.index.round_robin import RoundRobinEstimate
from picker.core.index.snapshot import CacheRestorer, export_cache, pack_prompt, unpack_prompt
from picker.core.index.trust import LOW_TRUST, check_hit, credit, judge_events
