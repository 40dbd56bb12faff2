"""The savings figures in PromQL, over any window. `picker report` gives the same for that period.

Both add up what the server logs with each request, so neither has a model of its own.
"""

from deploy.grafana.queries import increase, ratio, series, total

_FULL_COVERAGE = 0.9  # As in the report.


class Savings:
    """The whole pool's figures, or with `by="model"` each fleet's."""

    def __init__(self, window: str, by: str | None = None) -> None:
        self._window, self._by = window, by

    def hit_rate(self) -> str:
        """From the responses if they cover enough, and else from the pods' own counters."""
        reported = ratio(self._tokens("reported"), self._tokens("reported_of"))
        coverage = ratio(self._tokens("reported_of"), self._tokens("looked_up"))
        by_pods = ratio(self._tokens("pod_hits"), self._tokens("pod_queries"))
        return f"({reported} and {coverage} >= {_FULL_COVERAGE} or {by_pods} or {reported})"

    def baseline_hit_rate(self) -> str:
        gained = f"({self._tokens('gained')} - {self._tokens('lost')})"
        return f"clamp({self.hit_rate()} - {ratio(gained, self._tokens('looked_up'))}, 0, 1)"

    def factor(self) -> str:
        return f"1 - {ratio(self._seconds('routed'), self._seconds('baseline'))}"

    def prefill_s(self) -> str:
        return f"({self._seconds('gained')} - {self._seconds('lost')})"

    def gpu_hours(self) -> str:
        return self._hours_times(f"max by (model) ({series('replica_gpus')})")

    def usd(self) -> str:
        return self._hours_times(f"max by (model, inputs) ({series('replica_hourly_usd')})")

    def _hours_times(self, of_a_replica: str) -> str:
        return f"{self.prefill_s()} / 3600 * on (model) group_right () {of_a_replica}"

    def _tokens(self, kind: str) -> str:
        return self._growth("live_tokens_total", kind)

    def _seconds(self, kind: str) -> str:
        return self._growth("live_seconds_total", kind)

    def _growth(self, counter: str, kind: str) -> str:
        return total(increase(counter, f'kind="{kind}"', window=self._window), self._by)
