"""What one policy gains over another on the same requests.

Both sides come from the same replay, so its errors cancel. The log then only ever lowers the gain:
hits that the replay cannot explain go to the baseline too, and hits that it gives but the pods did
not are struck off.
"""

from dataclasses import dataclass

import numpy as np

from picker.analysis.report.intervals import Interval, ratio_interval
from picker.analysis.report.replay.replays import Floats, Mask, Replayed, Replays
from picker.analysis.sim import queue_grows

_SHRINKING_GAP = 0.02
_FAR_SHORT = 0.05


@dataclass(frozen=True, slots=True)
class Gain:
    replays: Replays
    before_policy: str
    after_policy: str
    is_forecast: bool  # The log ran under the first policy, and not the second.

    @property
    def before(self) -> Replayed:
        return self.replays.under(self.before_policy)

    @property
    def after(self) -> Replayed:
        return self.replays.under(self.after_policy)

    @property
    def is_trivial(self) -> bool:
        return self.before_policy == self.after_policy

    def credit(self, among: Mask) -> float:
        """The share of the replayed gain that the log bears out."""
        before, after, logged = self._rates(among)
        if after <= before:
            return 1.0
        if not self.is_forecast:
            gain = min(after, logged) - before
        elif logged < min(before / 2, before - _FAR_SHORT):
            gain = (after - before) * logged / before  # These pods do not hit as modelled ones do.
        else:
            gain = after - max(before, logged)
        return max(0.0, gain / (after - before))

    def hit_gain(self, among: Mask) -> float:
        before, after, _ = self._rates(among)
        return self.credit(among) * (after - before)

    def baseline_excess(self, among: Mask) -> float:
        """How far the logged hit rate lies above the baseline's. Negative if it is below."""
        before, after, logged = self._rates(among)
        return 0.0 if self.is_trivial else min(after, logged) - before

    def forecast_hit_rate(self, pods: int | None = None) -> float:
        replays, among = self.replays, self.replays.counted
        today = self._rates(among)[2] + self.hit_gain(among)
        replayed_today, replayed = (
            replays.rate(replays.under(self.after_policy, size).hit_tokens, among)
            for size in (None, pods)
        )
        # Chance in the logged hits must not carry over to a policy that leaves nothing to chance.
        if self.credit(among) > 0.5:
            return replayed
        return min(1.0, max(0.0, today + replayed - replayed_today))

    def factor(self, among: Mask) -> Interval | None:
        return self._work_share(self.before.prefill_s + self.before.decode_s, among)

    def prefill_factor(self, among: Mask) -> Interval | None:
        return self._work_share(self.before.prefill_s, among)

    def prefill_s_per_avoided_token(self) -> float:
        before, after, among = self.before, self.after, self.replays.counted
        tokens = (after.hit_tokens - before.hit_tokens)[among].sum()
        seconds = (before.prefill_s - after.prefill_s)[among].sum()
        return max(0.0, float(seconds / tokens)) if tokens else 0.0

    def miss_cut_margin(self) -> float | None:
        """Half the width of the miss cut's interval."""
        among, before = self.replays.scored, self.before.hit_tokens
        gained = self.credit(among) * (self.after.hit_tokens - before)
        spread = ratio_interval(gained[among], (self.replays.tokens - before)[among])
        return None if spread is None or spread.low is None else spread.value - spread.low

    def baseline_work_s(self) -> float:
        """The first policy's work on all that the windows were chosen from."""
        replays = self.replays
        work_s = self.before.prefill_s + self.before.decode_s
        return replays.rate(work_s, replays.counted) * replays.windows.log_tokens

    def latency_cut(self, field: str) -> Interval | None:
        """How far a median latency falls. None where either side is overloaded."""
        among = self.replays.scored & ~np.isnan(self.before.ttft_s)
        if not among.any() or any(map(self._queue_grows, (self.before, self.after))):
            return None
        before, after = (getattr(side, field)[among] for side in (self.before, self.after))
        parts = np.array_split(np.arange(len(before)), min(5, len(before)))
        cuts = [1 - np.median(after[part]) / np.median(before[part]) for part in parts]
        value = 1 - np.median(after) / np.median(before)
        credit = self.credit(among)
        return Interval(*(float(credit * x) for x in (value, min(*cuts, value), max(*cuts, value))))

    @property
    def is_settled(self) -> bool:
        """Whether the baseline's caches have filled. Until then, any router looks good."""
        replays = self.replays
        if self.is_trivial:
            return True
        computed = (replays.tokens - self.before.hit_tokens)[~replays.scored].sum()
        if computed >= len(replays.traces) * replays.fleet_cache_tokens:
            return True
        gap = self.after.hit_tokens - self.before.hit_tokens
        late = replays.place > np.median(replays.place[replays.scored])
        early_gap, late_gap = (replays.rate(gap, replays.scored & half) for half in (~late, late))
        return early_gap - late_gap <= _SHRINKING_GAP

    def _rates(self, among: Mask) -> tuple[float, float, float]:
        replays = self.replays
        hits = (self.before.hit_tokens, self.after.hit_tokens, replays.logged_hit_tokens)
        before, after, logged = (replays.rate(each, among) for each in hits)
        return before, after, logged

    def _work_share(self, work_s: Floats, among: Mask) -> Interval | None:
        avoided_s = self.credit(among) * (self.before.prefill_s - self.after.prefill_s)
        return ratio_interval(avoided_s[among], work_s[among])

    def _queue_grows(self, side: Replayed) -> bool:
        replays = self.replays
        arrivals_s = np.array([record.time for record in replays.records])
        served = replays.scored & ~np.isnan(side.ttft_s)
        windows = (served & (replays.window == number) for number in range(len(replays.traces)))
        return any(queue_grows(arrivals_s[among], side.ttft_s[among]) for among in windows)
