"""The routers that benchmarks compare: ours under any policy, and other projects' programs."""

from loadgen.peers.llm_d import SETUPS, running_llm_d
from loadgen.peers.network import isolate
from loadgen.peers.routers import (
    LLM_D,
    PEER_PROGRAMS,
    PLAIN_COST,
    Router,
    choose_routers,
    peer_options,
    proxy_command,
    running_proxy,
    running_router,
)
