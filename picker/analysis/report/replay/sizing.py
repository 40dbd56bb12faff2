"""Right-sizing: the log's peak, with headroom, on fleets of other sizes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from picker.analysis.report.options import Options
from picker.analysis.report.replay.windows import UNKNOWN_POD, Peak, logged_hit_tokens
from picker.analysis.report.schema import NOISE_FACTOR, Need, Retiree, Trial
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, MAX_PODS, Setup, Summary, Target, simulate
from picker.analysis.traces import Workload
from picker.records import DecisionRecord

DEFAULT_TTFT_SLO_S = 2.0
# The range of an answer: the peak a tenth lighter, and a tenth heavier.
_LOADS = (0.9, 1.0, 1.1)
_MAX_GROWTH = 8
_USUAL_UTILISATION = 0.65
_MIN_SCORED_REQUESTS = 30
_MIN_LIFETIMES = 4


@dataclass(frozen=True, slots=True)
class Freed:
    """Replicas that routing frees, with the range for a lighter and a heavier peak."""

    replicas: int
    low: int
    high: int

    def among_running(self, running: int, need: Need) -> "Freed":
        """The part that can be taken from today's fleet, which is all that a forecast promises."""
        pairs = ((self.replicas, need.pods), (self.low, need.high), (self.high, need.low))
        return Freed(*(max(0, min(count, running - (pods or running))) for count, pods in pairs))


def _choose_target(workload: Workload, routed: Setup, options: Options) -> tuple[Target, str]:
    """The latency target and its source. A default is raised if idle pods barely meet it."""
    ttft_s, tpot_s, profile = options.ttft_slo_s, options.tpot_slo_s, routed.profile
    if served := routed.targets:
        source = "given" if ttft_s or tpot_s else "given to `picker serve`"
        return Target(ttft_s or served.ttft_s, tpot_s or served.tpot_s), source
    p90, p99 = np.percentile([each.prompt_tokens for each in workload.requests], (90, 99))
    idle_s = [
        profile.overhead_s + profile.step_s + profile.prefill_work_s(n, 0) for n in (p90, p99)
    ]
    usual = Target(
        max(DEFAULT_TTFT_SLO_S, _rounded(max(2.5 * idle_s[0], idle_s[1]))),
        max(DEFAULT_TPOT_SLO_S, _rounded(3 * (profile.step_s + profile.decode_work_s(p90, 2)))),
    )
    target = Target(ttft_s or usual.ttft_s, tpot_s or usual.tpot_s)
    if ttft_s or tpot_s:
        return target, "given" if ttft_s and tpot_s else "partly given"
    if target == Target(DEFAULT_TTFT_SLO_S):
        return target, "the default"
    return target, "the default, raised to what these pods can do"


def _rounded(time_s: float) -> float:
    return float(f"{time_s:.2g}")


class Sizer:
    """Finds the fewest pods that hold the target at the peak, for each policy."""

    def __init__(
        self,
        peak: Workload,
        window: Peak,
        routed: Setup,
        options: Options,
        on_run: Callable[[], None],
    ) -> None:
        headroom = options.assumptions.headroom
        self.pods = len(peak.pods)
        self.target, self.target_source = _choose_target(peak, routed, options)
        self._peak = peak
        self._warm_up = min(window.lead_requests, len(peak.requests) - 1)
        # Pacing for one target would be no fair try at holding another.
        self._setup = routed.on(routed.profile, self.target) if routed.targets else routed
        self._headroom = headroom
        self._boost = window.boost
        self._on_run = on_run
        self._runs: dict[tuple[str, float, int], tuple[bool, Summary]] = {}
        self._needs: dict[str, list[int | None]] = {}
        scored = peak.requests[self._warm_up :]
        self.start_s = scored[0].arrival_s
        self._scored = len(scored)
        self._span_s = (scored[-1].arrival_s - self.start_s) / headroom / window.boost
        self.peak_rps = len(scored) / self._span_s / headroom if self._span_s > 0 else 0.0

    @property
    def is_long_enough(self) -> bool:
        """Whether the peak outlasts several requests. Any fleet gets through a shorter one."""
        outputs = np.median([each.output_tokens for each in self._peak.requests])
        lifetime_s = float(outputs * self._setup.profile.step_s)
        return self._scored >= _MIN_SCORED_REQUESTS and self._span_s >= _MIN_LIFETIMES * lifetime_s

    def needs(self, policy: str, work_s_per_request: float) -> list[int | None]:
        """The fewest pods for the light, the logged and the heavy peak."""
        if policy not in self._needs:
            work = work_s_per_request * self._scored / self._span_s
            light, logged, heavy = _LOADS
            need = self._fewest(policy, logged, ceil(work / _USUAL_UTILISATION))
            self._needs[policy] = (
                [None] * len(_LOADS)
                if need is None
                else [
                    self._fewest(policy, light, need - 1, enough=need),
                    need,
                    self._fewest(policy, heavy, need, too_few=need - 1),
                ]
            )
        return self._needs[policy]

    def freed(self, before: str, after: str) -> Freed | None:
        """The replicas that can go because there is less work, if one can at all three loads."""
        old, new = self._needs[before], self._needs[after]
        if old[1] is None or new[1] is None:
            return None
        work_s = [
            summary.prefill_work_s + summary.decode_work_s
            for _, summary in (self._runs[before, 1.0, old[1]], self._runs[after, 1.0, new[1]])
        ]
        if work_s[1] > (1 - NOISE_FACTOR) * work_s[0]:
            return Freed(0, 0, 0)
        gaps = [max(0, a - b) if a and b else 0 for a, b in zip(old, new, strict=True)]
        return Freed(gaps[1] if min(gaps) else 0, min(gaps), max(gaps))

    def trials(self) -> list[Trial]:
        return [
            Trial(
                policy=policy,
                pods=pods,
                hit_rate=summary.hit_rate,
                ttft_p90_s=summary.ttft_p90_s,
                tpot_p90_s=summary.tpot_p90_s,
                holds=holds,
            )
            for (policy, load, pods), (holds, summary) in sorted(self._runs.items())
            if load == 1
        ]

    def _fewest(
        self, policy: str, load: float, guess: int, *, too_few: int = 0, enough: int | None = None
    ) -> int | None:
        """Strides away from the guess until the answer is bracketed, then halves."""
        most = min(MAX_PODS, _MAX_GROWTH * max(self.pods, 4))
        pods, stride = max(1, min(guess, most)), 1
        while enough is None or enough - too_few > 1:
            if self._holds(policy, load, pods):
                enough, pods = pods, pods - stride
            elif pods >= most:
                return None
            else:
                too_few, pods = pods, min(most, pods + stride)
            stride *= 2
            if enough is not None and not too_few < pods < enough:
                pods = (too_few + enough) // 2
        return enough

    def _holds(self, policy: str, load: float, pods: int) -> bool:
        workload = self._at(load).on_pods(pods)
        setup = replace(self._setup, policy=policy)
        run = simulate(workload, setup, give_up_on=self.target)
        holds = not run.abandoned and self.target.strain(run.summary) <= 1
        holds = holds and not run.ends_with_growing_queue
        self._runs[policy, load, pods] = holds, run.summary
        self._on_run()
        return holds

    def _at(self, load: float) -> Workload:
        """The peak at this load. Half its warm-up comes at half pace, as real fleets are warm."""
        pace, slow_until_s = (
            load * self._headroom,
            self._peak.requests[self._warm_up // 2].arrival_s,
        )

        def replayed_s(time_s: float) -> float:
            # A boost makes up for a true peak that lies in the warm-up, which needs none itself.
            warm_s = min(time_s, self.start_s)
            return (warm_s + min(time_s, slow_until_s) + (time_s - warm_s) / self._boost) / pace

        requests = [
            each._replace(arrival_s=replayed_s(each.arrival_s)) for each in self._peak.requests
        ]
        return replace(
            self._peak, requests=requests, scored_from_s=requests[self._warm_up].arrival_s
        )


def cheapest_to_lose(latest: list[DecisionRecord], count: int) -> list[Retiree]:
    """The pods to remove first: those with the fewest hits that no other pod could give."""
    requests: Counter[str] = Counter()
    sole_hit_tokens: Counter[str] = Counter()
    recent = latest[len(latest) // 2 :]
    for record in recent:
        rivals = [each for each in record.candidates if each.endpoint != record.endpoint]
        requests.update(dict.fromkeys((each.endpoint for each in rivals), 0))
        if record.endpoint and record.endpoint != UNKNOWN_POD:
            elsewhere = max((each.inputs.get("cached_tokens", 0) for each in rivals), default=0)
            requests[record.endpoint] += 1
            sole_hit_tokens[record.endpoint] += max(0, logged_hit_tokens(record) - int(elsewhere))
    # A pod that has since left the pool is no candidate.
    last = recent[-max(50, 5 * len(requests)) :]
    present = {each.endpoint for record in last for each in record.candidates}
    present &= requests.keys()
    ranked = sorted(present or requests, key=lambda pod: (sole_hit_tokens[pod], requests[pod], pod))
    return [
        Retiree(endpoint=pod, requests=requests[pod], sole_hit_tokens=sole_hit_tokens[pod])
        for pod in ranked[: max(0, count)]
    ]
