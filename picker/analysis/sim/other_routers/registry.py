"""The other routers' rules, by the names that `--policy` takes."""

from picker.analysis.sim.other_routers.base import OtherRouter
from picker.analysis.sim.other_routers.dynamo import Dynamo, DynamoTwoTier
from picker.analysis.sim.other_routers.rules import (
    LlmD,
    LlmDPrecise,
    LlmDTokens,
    LMetric,
    LMetricQueued,
    Sglang,
    Smg,
    VllmRouter,
)
from picker.analysis.sim.other_routers.thunderagent import ThunderAgent, TunedThunderAgent

OTHER_ROUTERS: dict[str, type[OtherRouter]] = {
    "sglang": Sglang,
    "smg": Smg,
    "vllm-router": VllmRouter,
    "llm-d": LlmD,
    "llm-d-precise": LlmDPrecise,
    "llm-d-tokens": LlmDTokens,
    "dynamo": Dynamo,
    "dynamo-two-tier": DynamoTwoTier,
    "thunderagent": ThunderAgent,
    "thunderagent-tuned": TunedThunderAgent,
    "lmetric": LMetric,
    "lmetric-queued": LMetricQueued,
}
