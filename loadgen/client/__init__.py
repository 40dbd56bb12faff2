"""The load client: turns a workload into requests, sends each at its time, and sums up."""

from loadgen.client.bodies import PATHS, Api, Bodies
from loadgen.client.playing import (
    DEFAULT_WORKLOAD,
    EVEN_FLEETS,
    choose_traffic,
    concurrency_option,
    play_and_summarise,
    timing_notes,
    traffic_options,
)
from loadgen.client.sender import (
    ClientSettings,
    Result,
    Sender,
    client_session,
    play,
    play_workload,
)
from loadgen.client.summary import Summary, delivered, summarise, summary_table, workload_ceilings
