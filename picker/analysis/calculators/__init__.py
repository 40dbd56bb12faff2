"""Pure formulas: three published planning models, and what a pod's work costs.

The models are in savings.py, affinity.py and budget.py, and take their constants from
assumptions.py. worth.py turns replicas into GPU-hours, dollars and CO₂ for every caller.
kv_size.py sizes a model's cache. The server uses this package too, so it must stay quick to import.
"""

from picker.analysis.calculators.affinity import (
    PUBLISHED_RUN,
    Affinity,
    estimate_affinity,
    miss_cut,
    random_return_chance,
    shared_share,
)
from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions, Span, edited, flattened
from picker.analysis.calculators.budget import (
    KvCompression,
    Memento,
    check_claims,
    compare_compression,
    estimate_concurrency,
    estimate_pipeline,
    graph_speedup,
    peak_kv_from_cache,
)
from picker.analysis.calculators.kv_size import KvSize, derive_kv_size
from picker.analysis.calculators.numbers import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_NONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    SKEW,
    Allowed,
    choose,
    counted,
    exact,
    find,
    number,
    percent,
    plain,
    price,
    seconds,
    times,
    usd,
)
from picker.analysis.calculators.profiles import DEFAULT_PROFILE, PROFILES, Profile, read_profile
from picker.analysis.calculators.saved import dump_assumptions, parse_assumptions
from picker.analysis.calculators.savings import (
    Savings,
    estimate_savings,
)
from picker.analysis.calculators.worth import (
    DAY_S,
    Hardware,
    ReplicaCost,
    Worth,
    busy_replicas,
    covers_a_day,
    replica_cost,
)
