"""Watches the pods, and turns what they say into observations for the router.

`Fleet` is the way in. It keeps a `PodWatcher` for each address, which scrapes its metrics, lists
its models and follows its KV events. Each pod has its own engine, so one pool can mix them.

One KV event goes from events/sockets.py to events/stream.py, which puts it in order, has
vllm/kv_events.py decode it, and hands it to `Router.observe`.

To add an engine:

1. Make a folder beside vllm/ and sglang/, and fill in an `Engine` (see engine.py) as they do.
2. List it in registry.py. A pod gets it when `owned_by` on its /v1/models is the engine's name.
3. Test its parsers on recorded pages and events, as tests/engines/vllm does.
"""

from picker.engines.engine import PodEngines
from picker.engines.events import in_slices
from picker.engines.fleet import Fleet
from picker.engines.registry import (
    DEFAULT_ENGINE,
    ENGINES,
    EXTRAS_FIELDS,
    OWN_PATHS,
    PRIORITY_HEADERS,
    STEERING_FIELDS,
    STEERING_HEADERS,
)
from picker.engines.status import (
    EVENTS_PROBLEMS,
    UNSUPPORTED_SPLIT,
    EventsFault,
    PodStatus,
    ReadFault,
)
