"""The routing decision, with no I/O, thread or clock: time and randomness are passed in.

`router` is the way in, and `facts` is all that it can be told. `index` knows what each pod holds,
`scoring` what each would cost, and `admission` who goes when. The server and the simulator drive
this same code.
"""

from picker.core.admission import (
    Admission,
    Limits,
    RewriteRule,
    Rewrites,
    Targets,
    Ticket,
    TrafficRules,
)
from picker.core.facts import (
    MAX_GROUPS,
    AdaptersLoaded,
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    CacheIsHybrid,
    EngineHash,
    EventsLost,
    Fact,
    KeysStored,
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodMetrics,
    PodPlaced,
    PodRemoved,
    Role,
    ServedModel,
    Tier,
    TokensStored,
    WindowStored,
    address_of,
    rank_name,
)
from picker.core.health import Cause
from picker.core.index import (
    BYTES_PER_BLOCK,
    COARSE_STEP_TOKENS,
    FINE_LIMIT_TOKENS,
    FINE_STEP_TOKENS,
    LOW_TRUST,
    MAX_KEYED_TOKENS,
    TOKEN_BYTES,
    CacheRestorer,
    KeyedPrompt,
    Prompt,
    RoundRobinEstimate,
    TokenPrompt,
    chain_keys,
    export_cache,
    pack_prompt,
    root_key,
    tokens_covered,
    unpack_prompt,
)
from picker.core.router import (
    DEFAULT_INDEX_MEMORY_MB,
    Reservation,
    Router,
)
from picker.core.scoring import (
    POLICIES,
    RULE_VERSION,
    Candidate,
    Decision,
    Pod,
    PodInputs,
    Policy,
    Request,
    RequestInputs,
    Split,
    cost_order,
    cost_terms,
    held_tokens,
)
