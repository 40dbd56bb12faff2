"""Everything in a report that needs a replay: the baseline, savings, forecast and fleet size."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from picker.analysis.calculators import counted
from picker.analysis.report.hits import share
from picker.analysis.report.options import Options
from picker.analysis.report.overview import Overview
from picker.analysis.report.replay.gain import Gain
from picker.analysis.report.replay.replays import Replays, pod_model
from picker.analysis.report.replay.sizing import Freed, Sizer, cheapest_to_lose
from picker.analysis.report.replay.windows import NoReplayError, Windows
from picker.analysis.report.schema import (
    MIN_REQUESTS,
    NOISE_FACTOR,
    Fleet,
    Forecast,
    Group,
    HitRate,
    Need,
    Replay,
    Savings,
    Sizing,
    Traffic,
)
from picker.analysis.report.snapshots import has_separate_pools, read_levers, typical_snapshots
from picker.analysis.report.store import Store
from picker.analysis.traces import LogTrace, log_trace
from picker.core import POLICIES

_ROUTED = "cost"
_STRAY_SHARE = 0.05  # Of a window, under another secret or policy.
_MIN_CREDIT = 0.8
_FAILED_SHARE = 0.01
_MIN_REPLAYED = 10


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known before any replay."""

    overview: Overview
    fleet: Fleet
    traffic: Traffic
    whole: Group


@dataclass(slots=True)
class WhatIf:
    savings: Savings
    baseline_hit_rate: float | None = None
    made: Gain | None = None  # Of the log's policy over the baseline.
    promised: Gain | None = None  # Of `cost` over the log's policy.
    forecast: Forecast | None = None
    sizing: Sizing | None = None
    replay: Replay | None = None
    peak: LogTrace | None = None
    no_replay_because: str | None = None
    no_sizing_because: str | None = None
    notes: list[str] = field(default_factory=list)


def run_what_if(store: Store, facts: Facts, options: Options, on_run: Callable[[], None]) -> WhatIf:
    """The simulated figures, or a note on why there are none. `on_run` follows each replay."""
    try:
        return _Analysis(store, facts, options, on_run).run()
    except NoReplayError as error:
        savings, cause = Savings(caveat=str(error)), str(error)
        note = f"No baseline, savings or fleet size: {cause}."
        return WhatIf(savings, no_replay_because=cause, no_sizing_because=cause, notes=[note])


def _windows(store: Store, facts: Facts, options: Options) -> Windows:
    """The windows to replay. Raises `NoReplayError`."""
    if not options.replay_requests:
        raise NoReplayError("the replay is switched off; raise --replay-requests")
    if facts.whole.requests < _MIN_REPLAYED:
        raise NoReplayError("the log has too few served requests")
    if has_separate_pools(store):
        raise NoReplayError("the logs are of separate pools; report on each by itself")
    fleet, duration_s = facts.fleet, facts.traffic.duration_s
    cache_tokens = (fleet.cache_tokens or options.assumptions.cache_tokens) * (
        fleet.pods_at_end or 1
    )
    slow_s = duration_s.p90 if duration_s else 0.0
    windows = Windows(store, facts.overview, options.replay_requests, cache_tokens, slow_s)
    for records in (*windows.samples, windows.peak.records):
        secrets = Counter(record.key_id for record in records)
        if max(secrets.values()) < (1 - _STRAY_SHARE) * len(records):
            raise NoReplayError(
                "replicas hashed prompts with different secrets; give all one "
                "`picker serve --secret-file`"
            )
        if sum(r.policy != facts.overview.policy for r in records) > _STRAY_SHARE * len(records):
            raise NoReplayError("the log mixes policies, and has no long stretch of one")
    return windows


def _hit_scale(hit_rate: HitRate) -> float:
    if hit_rate.source == "snapshots" and hit_rate.predicted and hit_rate.measured is not None:
        return hit_rate.measured / hit_rate.predicted
    return 1.0


class _Analysis:
    def __init__(
        self, store: Store, facts: Facts, options: Options, on_run: Callable[[], None]
    ) -> None:
        windows, fleet = _windows(store, facts, options), facts.fleet
        snapshots = typical_snapshots(store, fleet.pods)
        model = pod_model(windows.peak.records, snapshots, options.profile, fleet.cache_tokens)
        traces = [log_trace(records, snapshots) for records in windows.samples]
        if model.timing.cache_tokens < max(trace.workload.block_size for trace in traces):
            raise NoReplayError("the pods' caches are too small to model")
        self._facts = facts
        self._options = options
        levers, scale = (
            read_levers(store, windows.latest[-1].time),
            _hit_scale(facts.whole.hit_rate),
        )
        self._replays = Replays(windows, traces, model, levers, scale, on_run)
        self._peak, routed = (
            log_trace(windows.peak.records, snapshots),
            self._replays.setup(_ROUTED),
        )
        self._sizer = Sizer(self._peak.workload, windows.peak, routed, options, on_run)
        # In shadow mode the user's balancer chose, and the baseline is our picture of it.
        policy = facts.overview.policy
        self._policy = policy if policy in POLICIES else options.baseline
        unread = windows.unread
        self._caveats: dict[Gain, str] = {}
        self._notes = [f"The replay is incomplete, as {unread}."] if unread else []

    def run(self) -> WhatIf:
        facts, replays = self._facts, self._replays
        made = Gain(replays, self._options.baseline, self._policy, is_forecast=False)
        promised = None
        if self._policy != _ROUTED:
            promised = Gain(replays, self._policy, _ROUTED, is_forecast=True)
        main = promised or made
        if promised and any(pod.prefix_caching is False for pod in facts.fleet.pods):
            raise NoReplayError("some pods have prefix caching switched off")
        if not replays.windows.whole_log and not main.is_settled:
            raise NoReplayError(self._too_short("the baseline's caches to fill"))

        obstacle, whole = self._sizing_obstacle(), facts.whole
        # Requests from before a change of policy were not replayed, and gained nothing.
        replayed = share(replays.windows.log_tokens, whole.prompt_tokens) or 0.0
        baseline = whole.hit_rate.less(replayed * made.baseline_excess(replays.counted))
        savings = self._savings(made, self._freed(made, obstacle))
        result = WhatIf(savings.between(baseline, whole.hit_rate.logged), baseline, made, promised)
        freed = self._freed(main, obstacle)
        if obstacle:
            result.no_sizing_because = obstacle
            self._notes.append(f"No fleet size: {obstacle}.")
        else:
            result.sizing = self._sizing(main, freed)
        if promised:
            pods = result.sizing.advised_pods if result.sizing else None
            if freed and result.sizing:
                freed = freed.among_running(self._running, result.sizing.routed)
            hit_rate = promised.forecast_hit_rate()
            result.forecast = Forecast(
                hit_rate=hit_rate,
                pods=pods,
                hit_rate_on_fewest=promised.forecast_hit_rate(pods) if pods else None,
                savings=self._savings(promised, freed).between(whole.hit_rate.logged, hit_rate),
            )
        result.replay, result.peak = self._replay(), self._peak
        result.notes = list(dict.fromkeys(self._notes))
        return result

    def _too_short(self, purpose: str) -> str:
        windows = self._replays.windows
        if windows.whole_log:
            return f"the log is too short for {purpose}; log more traffic"
        wanted = max(windows.wanted_requests, 2 * self._options.replay_requests)
        return f"the replay is too short for {purpose}; try --replay-requests {wanted}"

    def _sizing_obstacle(self) -> str | None:
        if self._facts.whole.requests < MIN_REQUESTS:
            return "the log has too few served requests"
        if doubt := self._replays.model.doubt:
            return f"{doubt}; --profile can give the pod's constants"
        return None if self._sizer.is_long_enough else self._too_short("queues to settle")

    def _needs(self, policy: str) -> list[int | None]:
        replayed, scored = self._replays.under(policy), self._replays.scored
        work_s = float((replayed.prefill_s + replayed.decode_s)[scored].mean())
        return self._sizer.needs(policy, work_s)

    def _freed(self, gain: Gain, obstacle: str | None) -> Freed | None:
        """None where the log cannot tell. `obstacle` is why it cannot size a fleet."""
        if obstacle:
            if self._is_surely_noise(gain):
                return Freed(0, 0, 0)
            self._caveats[gain] = obstacle
            return None
        if not self._beats_noise(gain):
            return Freed(0, 0, 0)
        self._needs(gain.before_policy)
        self._needs(gain.after_policy)
        freed = self._sizer.freed(gain.before_policy, gain.after_policy)
        if freed is None:
            self._caveats[gain] = (
                "no fleet that was tried holds the latency target under both policies; "
                "check --ttft-slo and --tpot-slo"
            )
            self._notes.append(f"No replica is put down to routing: {self._caveats[gain]}.")
            return None
        if gain.credit(self._replays.scored) < _MIN_CREDIT:
            self._caveats[gain] = "the logged hits do not bear out the replay"
        elif not gain.is_settled:
            self._caveats[gain] = self._too_short("the baseline's caches to fill")
        else:
            return freed
        self._notes.append(f"No replica is put down to routing: {self._caveats[gain]}.")
        return Freed(0, 0, freed.high)

    def _beats_noise(self, gain: Gain) -> bool:
        factor = None if gain.is_trivial else gain.factor(self._replays.scored)
        return factor is not None and factor.value >= NOISE_FACTOR and (factor.low or 0) > 0

    def _is_surely_noise(self, gain: Gain) -> bool:
        """Whether the gain is known to be too small, and not merely too uncertain to count."""
        factor = gain.factor(self._replays.scored)
        if self._facts.whole.requests < MIN_REQUESTS or factor is None or factor.high is None:
            return gain.is_trivial and self._facts.whole.requests >= MIN_REQUESTS
        return factor.high < NOISE_FACTOR

    def _savings(self, gain: Gain, freed: Freed | None) -> Savings:
        replays = self._replays
        factor, prefill = gain.factor(replays.scored), gain.prefill_factor(replays.scored)
        cuts = (gain.latency_cut("ttft_s"), gain.latency_cut("duration_s"))
        ttft_cut, duration_cut = (cut.value if cut else None for cut in cuts)
        avoided_tokens = round(gain.hit_gain(replays.counted) * replays.windows.log_tokens)
        avoided_s = avoided_tokens * gain.prefill_s_per_avoided_token()
        is_timed = not replays.model.is_borrowed
        savings = Savings(
            factor=factor.value if factor else None,
            factor_low=factor.low if factor else None,
            factor_high=factor.high if factor else None,
            prefill_factor=prefill.value if prefill else None,
            ttft_cut=ttft_cut,
            duration_cut=duration_cut,
            prefill_tokens_avoided=avoided_tokens,
            prefill_s_avoided=avoided_s if is_timed or not avoided_tokens else None,
            baseline_work_s=gain.baseline_work_s() if is_timed else None,
            caveat=self._caveats.get(gain),
        )
        if freed is None:
            return savings
        return replace(
            savings,
            replicas_freed=freed.replicas,
            replicas_freed_low=freed.low,
            replicas_freed_high=freed.high,
            replicas_not_bought=self._not_bought(gain, freed),
        )

    def _not_bought(self, gain: Gain, freed: Freed) -> int:
        if gain.is_forecast or not freed.replicas:
            return 0
        _, needed, _ = self._needs(gain.before_policy)
        return max(0, min(freed.replicas, (needed or 0) - self._running))

    @property
    def _running(self) -> int:
        return self._facts.fleet.pods_at_end or self._sizer.pods

    def _sizing(self, gain: Gain, freed: Freed | None) -> Sizing:
        sizer, windows, overview = self._sizer, self._replays.windows, self._facts.overview
        baseline, routed = self._need(gain.before_policy), self._need(gain.after_policy)
        sizing = Sizing(
            pods=sizer.pods,
            peak_start=windows.peak.records[0].time + sizer.start_s,
            peak_rps=sizer.peak_rps,
            headroom=self._options.assumptions.headroom,
            ttft_slo_s=sizer.target.ttft_s,
            tpot_slo_s=sizer.target.tpot_s,
            target_source=sizer.target_source,
            baseline=baseline,
            routed=routed,
            advised_pods=self._fleet_after(baseline, routed, freed),
            spare_replicas=max(0, sizer.pods - baseline.pods) if baseline.pods else None,
            trials=sizer.trials(),
            cheapest_to_lose=[],
        )
        unserved = overview.outcomes.failed + overview.outcomes.rejected
        if unserved > _FAILED_SHARE * overview.requests:
            self._notes.append(
                f"{unserved:,} requests failed or were refused; the fleet size omits their load."
            )
        now = self._running
        if baseline.pods and baseline.pods > now and freed and freed.replicas:
            unbought = "The forecast leaves out" if gain.is_forecast else "The saving includes"
            self._notes.append(
                f"Under {baseline.policy} the target takes {baseline.pods} pods, and {now} run. "
                f"{unbought} the pods that need not be bought."
            )
        surplus = now - (sizing.advised_pods or now)
        return replace(sizing, cheapest_to_lose=cheapest_to_lose(windows.latest, surplus))

    def _need(self, policy: str) -> Need:
        low, pods, high = self._needs(policy)
        replays = self._replays
        hits = replays.under(policy, pods).hit_tokens if pods else None
        hit_rate = None if hits is None else replays.rate(hits, replays.counted)
        return Need(policy=policy, pods=pods, low=low, high=high, hit_rate=hit_rate)

    @staticmethod
    def _fleet_after(baseline: Need, routed: Need, freed: Freed | None) -> int | None:
        """The fleet size to advise: smaller only by replicas that we would put down to routing."""
        if routed.pods is None or baseline.pods is None or freed is None:
            return routed.pods
        return max(routed.pods, baseline.pods - freed.replicas)

    def _replay(self) -> Replay:
        replays, windows = self._replays, self._replays.windows
        count, warm_up = len(replays.traces), windows.warm_up_requests
        sampled = (
            f"{counted(count, 'evenly spaced window')} of {len(windows.samples[0]):,} requests"
        )
        peak = len(windows.peak.records) - windows.peak.lead_requests
        method = (
            f"Replayed: {'the whole log' if windows.whole_log else sampled}, with the first "
            f"{warm_up:,} as a warm-up. For the fleet size: the busiest {peak:,} requests in a "
            f"row, after the {windows.peak.lead_requests:,} before them."
        )
        if self._facts.fleet.cache_tokens is None:
            self._notes.append(
                "No snapshot gives the pods' cache size, so the replay takes "
                f"{replays.model.timing.cache_tokens:,} tokens. More would help the baseline."
            )
        if guessed := sum(trace.guessed_outputs for trace in replays.traces):
            self._notes.append(
                f"{guessed:,} replayed requests have no output length, so a typical one stands in."
            )
        return Replay(
            requests=len(replays.records),
            windows=count,
            whole_log=windows.whole_log,
            method=method,
            profile=replays.model.source,
            hit_rate=replays.rate(replays.under(self._policy).hit_tokens, replays.counted),
            logged_hit_rate=replays.rate(replays.logged_hit_tokens, replays.counted),
        )
