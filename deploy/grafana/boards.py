"""What each dashboard shows."""

from dataclasses import dataclass

from deploy.grafana.queries import (
    RANGE,
    by_traffic,
    increase,
    per_model,
    per_pod,
    quantile,
    rate,
    ratio,
    series,
    total,
)
from deploy.grafana.savings import Savings


@dataclass(frozen=True, slots=True)
class Panel:
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # By legend.
    stacked: bool = False
    when_empty: str | None = None


@dataclass(frozen=True, slots=True)
class Board:
    name: str
    title: str
    headlines: tuple[Panel, ...]
    charts: tuple[Panel, ...]


_SHARE = "percentunit"
_PROBLEMS = 'severity="problem"'
_POD, _REPLICA = "{{endpoint}}", "{{instance}}"
_MODEL_AND_KIND = "{{model}}, {{kind}}"


def _one(title: str, description: str, unit: str, query: str, legend: str = "") -> Panel:
    return Panel(title, description, unit, {legend or title: query})


def _split(title: str, description: str, counter: str, label: str) -> Panel:
    queries = {"{{" + label + "}}": total(rate(counter), label)}
    return Panel(title, description, "reqps", queries, stacked=True)


def _percentiles(title: str, description: str, histogram: str) -> Panel:
    queries = {f"p{rank}": quantile(rank / 100, histogram) for rank in (50, 90, 99)}
    return Panel(title, description, "s", queries)


def _of_prompt_tokens(counter: str, by: str | None = None) -> str:
    return ratio(total(rate(counter), by), total(rate("prompt_tokens_total"), by))


_PERIOD, _PERIOD_BY_MODEL = Savings(RANGE), Savings(RANGE, "model")
_LATELY = Savings("5m", "model")
_AS_REPORTED = "For the period shown, as in picker report with the same --since and --until."

_SAVINGS = Board(
    "savings",
    "Hit rate and savings",
    (
        _one(
            "Hit rate",
            f"Share of prompt tokens that the pods had cached. {_AS_REPORTED}",
            _SHARE,
            _PERIOD.hit_rate(),
        ),
        _one(
            "Live baseline hit rate",
            f"The estimated hit rate of round robin on the same requests. {_AS_REPORTED}",
            _SHARE,
            _PERIOD.baseline_hit_rate(),
        ),
        _one(
            "Live work avoided",
            f"Estimated share of prefill and decode work saved over round robin. {_AS_REPORTED}",
            _SHARE,
            _PERIOD.factor(),
        ),
        _one(
            "Live prefill time avoided",
            f"Estimated time of one replica, saved over round robin. {_AS_REPORTED}",
            "s",
            _PERIOD.prefill_s(),
        ),
    ),
    (
        Panel(
            "Hit rate and its live baseline, by model",
            "Over the last five minutes. Only the gap between the two is a saving.",
            _SHARE,
            {
                "{{model}}, measured": _LATELY.hit_rate(),
                "{{model}}, round robin": _LATELY.baseline_hit_rate(),
            },
        ),
        _one(
            "Live work avoided, by model",
            "Over the last five minutes.",
            _SHARE,
            _LATELY.factor(),
            "{{model}}",
        ),
        _one(
            "Live prefill time avoided, by model",
            "In the last five minutes, so 5 minutes is the whole time of one replica.",
            "s",
            _LATELY.prefill_s(),
            "{{model}}",
        ),
        _one(
            "Pods running and needed",
            "Needed holds the latency targets at the present load, and is absent while unknown.",
            "none",
            f"{per_model('model_pods', 'running')} or {per_model('desired_replicas', 'needed')}",
            _MODEL_AND_KIND,
        ),
        Panel(
            "Hits on offer, and taken",
            "Shares of prompt tokens. The gap is what was given up to balance the load.",
            _SHARE,
            {
                "on the best pod": _of_prompt_tokens("best_cached_tokens_total"),
                "on the chosen pod": _of_prompt_tokens("predicted_cached_tokens_total"),
            },
        ),
        _split("Decisions", "Why each request went where it did.", "decisions_total", "reason"),
        _one(
            "Prediction error",
            "The gap between predicted and reported hits, as a share of prompt tokens.",
            _SHARE,
            by_traffic(series("prediction_error_ratio")),
        ),
        _split(
            "Predictions",
            "High: the pod held less than predicted. Low: it held more.",
            "predictions_total",
            "outcome",
        ),
    ),
)

# Apart from the rest, so that a pool with no price has no panel of dollars.
_COST = Board(
    "cost",
    "GPU-hours and dollars",
    (
        Panel(
            "Live GPU-hours avoided",
            f"The prefill time avoided, times a replica's GPUs. {_AS_REPORTED}",
            "short",
            {"{{model}}": _PERIOD_BY_MODEL.gpu_hours()},
            when_empty="The GPUs are not known: give picker serve --gpus-per-replica",
        ),
        Panel(
            "Live worth of that time",
            "At the price shown. It is saved only if replicas go: picker report says how many "
            f"can. {_AS_REPORTED}",
            "currencyUSD",
            {"{{model}} at {{inputs}}": _PERIOD_BY_MODEL.usd()},
            when_empty="No price is known: give picker serve --gpu or --replica-hourly",
        ),
    ),
    (),
)

_LATENCY = Board(
    "latency",
    "Latency",
    (
        _one("Requests", "Ended requests.", "reqps", total(rate("responses_total"))),
        _one("First token, p90", "Streamed responses only.", "s", quantile(0.9, "ttft")),
        _one("Whole request, p90", "Arrival to end.", "s", quantile(0.9, "request_duration")),
        _one("Pick, p99", "Reading the prompt and choosing a pod.", "s", quantile(0.99, "pick")),
    ),
    (
        _percentiles("Time to first token", "From arrival; streamed responses only.", "ttft"),
        _percentiles("Request duration", "From arrival to the end.", "request_duration"),
        _percentiles("Time to pick", "From the whole body to the choice of a pod.", "pick"),
        _split(
            "Responses",
            "By status class; none means that the stream ended before any response.",
            "responses_total",
            "code",
        ),
        _one(
            "Prompt tokens a second",
            "Where the picker counted them or the response reported them.",
            "short",
            total(rate("prompt_tokens_total")),
        ),
        _one(
            "Output tokens a second",
            "From responses that carry usage.",
            "short",
            total(rate("output_tokens_total")),
        ),
    ),
)

_PODS = Board(
    "pods",
    "Pod load and cache",
    (
        _one("Pods", "Endpoints in the pool.", "none", f"max({series('pods')})"),
        _one(
            "Cordoned",
            "Pods that take no new requests.",
            "none",
            total(per_pod(series("pod_cordoned"))),
        ),
        _one(
            "Without KV events",
            "Pods whose event stream is down, on the picker replica that misses the most.",
            "none",
            f"max({series('pods_without_kv_events')})",
        ),
        _one(
            "Pool cache, in tokens",
            "The KV caches of all pods together.",
            "short",
            total(per_pod(series("pod_cache_tokens"))),
        ),
    ),
    tuple(
        _one(title, description, unit, query, _POD)
        for title, description, unit, query in (
            (
                "Requests sent",
                "By all picker replicas.",
                "reqps",
                total(rate("requests_total"), "endpoint"),
            ),
            (
                "In flight",
                "Open requests of all picker replicas.",
                "short",
                total(series("requests_in_flight"), "endpoint"),
            ),
            ("Running", "As the pod reports.", "short", per_pod(series("pod_requests_running"))),
            ("Waiting", "As the pod reports.", "short", per_pod(series("pod_requests_waiting"))),
            (
                "Reported hit rate",
                "Too low if some responses carry no cached_tokens.",
                _SHARE,
                _of_prompt_tokens("cached_tokens_total", "endpoint"),
            ),
            (
                "Predicted hit rate",
                "What the picker expected the pod to hold.",
                _SHARE,
                _of_prompt_tokens("predicted_cached_tokens_total", "endpoint"),
            ),
            (
                "KV cache in use",
                "Held by running requests. Cached prefixes that nothing is using count as free.",
                _SHARE,
                per_pod(series("pod_kv_usage_ratio")),
            ),
            (
                "Indexed blocks",
                "Announced by the pod, or remembered from routing.",
                "short",
                per_pod(series("index_blocks")),
            ),
            (
                "Spills",
                "Requests turned away from the pod at --overload-threshold.",
                "reqps",
                total(rate("spills_total"), "endpoint"),
            ),
            (
                "Cached tokens lost to spills, a second",
                "What the pod held beyond the one that took the request.",
                "short",
                total(rate("spill_lost_tokens_total"), "endpoint"),
            ),
            (
                "Prefill time per token",
                "As learned. A slow pod stands out here.",
                "s",
                per_pod(series("pod_prefill_seconds_per_token"), "avg"),
            ),
            (
                "Restarts",
                "As the picker noticed.",
                "short",
                per_pod(increase("pod_restarts_total")),
            ),
        )
    ),
)

_HEALTH = Board(
    "health",
    "Picker health",
    (
        _one("Replicas", "Pickers that answer scrapes.", "none", f"count({series('pods')})"),
        _one(
            "Discovery age",
            "Since the API server confirmed the pool, on the worst replica. Kubernetes only.",
            "s",
            f"max({series('discovery_age_seconds')})",
        ),
        _one(
            "Oldest pod metrics",
            "Since the last good scrape of a pod.",
            "s",
            f"max({series('pod_metrics_age_seconds')})",
        ),
        _one(
            "Faults a second",
            "Errors in the picker that a request survived.",
            "short",
            total(rate("faults_total")),
        ),
    ),
    (
        _one(
            "Problems",
            "As the picker's own checks find them. Its /status page names the pods and the fix.",
            "none",
            f"max by (check) ({series('findings', _PROBLEMS)})",
            "{{check}}",
        ),
        _one(
            "Problems by pod",
            "On the replica that finds the most.",
            "none",
            per_pod(series("pod_findings", _PROBLEMS)),
            _POD,
        ),
        _split(
            "Token sources",
            "Text is matched against routing history alone, not KV events.",
            "token_source_total",
            "source",
        ),
        _split(
            "Token fallbacks",
            "Why a request was not tokenised locally. Empty until one is not.",
            "token_fallbacks_total",
            "cause",
        ),
        _one(
            "KV event batches a second",
            "On the replica that hears the fewest.",
            "short",
            per_pod(rate("kv_event_batches_total"), "min"),
            _POD,
        ),
        Panel(
            "Trouble with pods",
            "Over all pods, each as its worst replica counts.",
            "short",
            {
                legend: total(per_pod(increase(counter)))
                for legend, counter in {
                    "event gaps": "kv_event_gaps_total",
                    "replays": "kv_event_replays_total",
                    "lost batches": "kv_event_lost_batches_total",
                    "bad frames": "kv_event_bad_frames_total",
                    "failed scrapes": "pod_scrape_failures_total",
                }.items()
            },
        ),
        Panel(
            "Blocks left out of the index, a second",
            "Orphans have no known parent. Drops call for a larger --index-memory-mb.",
            "short",
            {
                "orphans": total(per_pod(rate("index_orphan_blocks_total"))),
                "dropped": total(per_pod(rate("index_dropped_blocks_total"))),
            },
        ),
        _one(
            "Discovery age by replica",
            "Normally under 15 s. Kubernetes only.",
            "s",
            series("discovery_age_seconds"),
            _REPLICA,
        ),
        _one(
            "CPU cores",
            "Routing runs on one event loop, which can use one core.",
            "short",
            rate("process_cpu_seconds_total"),
            _REPLICA,
        ),
        _one("Memory", "Resident.", "bytes", series("process_resident_memory_bytes"), _REPLICA),
        _one(
            "Event loop lag, p99",
            "How late timers run. Requests wait as long.",
            "s",
            quantile(0.99, "event_loop_lag", "instance"),
            _REPLICA,
        ),
        Panel(
            "Trouble in the picker",
            "Over all replicas.",
            "short",
            {
                "faults": total(increase("faults_total")),
                "Envoy restarts": total(increase("envoy_restarts_total")),
                "log lines lost": total(increase("log_dropped_lines_total")),
            },
        ),
    ),
)

BOARDS = (_SAVINGS, _COST, _LATENCY, _PODS, _HEALTH)
