"""Traffic for the simulator and the load generator: generated, or read from a file.

traffic.py says what a `Workload` is, and workloads.py generates the named ones. To add a trace
format, write a module that reads a file into a `Trace`, and give it a row in `READERS` in
formats.py.
"""

from picker.analysis.traces.closed_loop import MAX_CLIENTS, SAMPLE_S, Clients, in_closed_loop
from picker.analysis.traces.conversations import conversations_by_keys
from picker.analysis.traces.decision_log import LogTrace, log_trace, read_log
from picker.analysis.traces.formats import read_trace
from picker.analysis.traces.reading import ReadOptions, Trace
from picker.analysis.traces.traffic import (
    ENGINE_BLOCK_SIZE,
    Ceilings,
    ClosedLoop,
    PodPlan,
    Request,
    Segment,
    Workload,
    block_keys,
    ceilings,
    with_reply,
)
from picker.analysis.traces.workloads import (
    DEFAULT_DURATION_S,
    WARM_UP_SHARE,
    WORKLOADS,
    RateOutOfRangeError,
    default_rate_rps,
    generate,
)
