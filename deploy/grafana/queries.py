"""PromQL over one pool. A pool is a `namespace` and a `job`; each `instance` is a picker replica.

Replicas split the requests, so what they count of those is summed. Each of them watches every pod,
so what they say about a pod is one fact told several times, and is never summed.
"""

POOL = 'namespace="$namespace", job="$job"'
WINDOW = "$__rate_interval"
RANGE = "$__range"  # The whole period that a dashboard shows.
# The time over which the picker's live gauges fade.
_GAUGE_WINDOW = "5m"


def series(name: str, *matchers: str) -> str:
    return f"picker_{name}{{{', '.join((POOL, *matchers))}}}"


def rate(name: str, *matchers: str, window: str = WINDOW) -> str:
    return f"rate({series(name, *matchers)}[{window}])"


def increase(name: str, *matchers: str, window: str = WINDOW) -> str:
    return f"increase({series(name, *matchers)}[{window}])"


def total(query: str, by: str | None = None) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"


def per_pod(query: str, pick: str = "max") -> str:
    """One replica's account of each pod."""
    return f"{pick} by (endpoint) ({query})"


def ratio(part: str, whole: str) -> str:
    """No value, rather than NaN, while idle."""
    return f"{part} / ({whole} > 0)"


def by_traffic(gauge: str) -> str:
    """The mean of the replicas' live ratios. One that takes no requests has no say."""
    weight = total(rate("decisions_total", window=_GAUGE_WINDOW), "instance")
    weighted = f"{gauge} * on (instance) group_left () {weight}"
    # A replica that lacks the gauge must not count below the line either.
    weights = f"({gauge} * 0 + 1) * on (instance) group_left () {weight}"
    return ratio(total(weighted), total(weights))


def quantile(share: float, histogram: str, by: str | None = None) -> str:
    buckets = total(rate(f"{histogram}_seconds_bucket"), f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets})"


def per_model(name: str, kind: str) -> str:
    """A fact that every replica tells of each model, with a `kind` to name it by."""
    return f'label_replace(max by (model) ({series(name)}), "kind", "{kind}", "", "")'
