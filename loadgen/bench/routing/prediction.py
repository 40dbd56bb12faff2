"""What the simulator gives for a live run's requests, under its copy of the router's rule."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from loadgen.bench.routing.trial import Plan
from loadgen.peers import Router
from picker.analysis.calculators import PROFILES
from picker.analysis.sim import POLICY_NAMES, Scenario, Setup, Target, compare_policies
from picker.analysis.traces import Workload

AtRate = Callable[[float], Workload]


class Prediction(msgspec.Struct, frozen=True):
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_max_s: float | None
    tpot_p90_s: float | None
    delivered_rps: float | None
    goodput_rps: float | None


def predict(router: Router, plan: Plan, at_rate: AtRate | None) -> Prediction | None:
    """With `at_rate`, it also searches for the goodput."""
    if router.policy not in POLICY_NAMES:
        return None
    traffic = plan.traffic
    profile = replace(PROFILES[plan.profile], cache_tokens=plan.cache_tokens)
    target = Target(traffic.ttft_slo_s, plan.tpot_slo_s)
    scenario = Scenario(traffic, None, at_rate or traffic.at_rate, profile, target, [])
    has_levers = router.name == "cost"
    wait_s = plan.admission_wait_s if has_levers else None
    setup = Setup(router.policy, profile, plan.seed, admission_wait_s=wait_s, paces=has_levers)
    result = compare_policies(
        scenario, [setup], lambda *_: None, at_rate is not None, False, tune_hash=False
    )
    return msgspec.convert(result["policies"][router.policy], Prediction)
