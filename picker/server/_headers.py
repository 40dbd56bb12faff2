"""The headers by which a gateway says who is asking, and those by which we steer a pod."""

from collections.abc import Mapping, Sequence

RANK = "x-data-parallel-rank"
PREFILLER = "x-prefiller-host-port"
DROPPED_REASON = "x-llm-d-request-dropped-reason"

# The current name, which wins, and then the old one.
OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
REWRITE_HEADERS = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")


def first_of(headers: Mapping[str, str], names: Sequence[str]) -> str | None:
    for name in names:
        if value := headers.get(name):
            return value
    return None
