"""Why the hit rate is low, each cause with its fix."""

from collections.abc import Iterator

from picker.analysis.calculators import percent
from picker.analysis.report.hits import share
from picker.analysis.report.lever_findings import levers_to_try
from picker.analysis.report.replay import WhatIf
from picker.analysis.report.schema import MIN_REQUESTS, Finding, Fleet, Group, Sharing
from picker.analysis.report.store import Row, Store

# Of prompt tokens: a smaller loss is not worth anyone's time.
_NOTABLE = 0.05
_LARGE = 0.1
_EARLY_TOKENS = 1024
_NAMED_PODS = 3
_QUEUEING = 0.25

_SIGNS = """
SELECT count(*) AS requests, count(*) FILTER (reason = 'spill' AND policy != 'shadow') AS spills,
    sum(tokens) FILTER (token_source = 'local' AND tokens != read_tokens AND token_fallback IS NULL
        AND abs(predicted - reported) > 0) AS miscounted,
    sum(tokens) FILTER (token_fallback IN ('unproven', 'template_error')) AS unproven,
    sum(held - expected) FILTER (policy = 'cost') AS traded,
    mode(token_fallback) FILTER (token_source IS NULL AND tokens IS NOT NULL) AS blind_cause,
    mode(token_fallback) FILTER (token_source = 'text') AS text_cause,
    (SELECT avg((waiting > 0)::INT) FROM counters) AS queueing
FROM requests
"""


def find_causes(
    store: Store, whole: Group, sharing: Sharing, fleet: Fleet, policy: str, result: WhatIf
) -> list[Finding]:
    """The findings, the most pressing first. Each kind is one generator in the list below."""
    if whole.requests < MIN_REQUESTS:
        return list(_pods(fleet))
    signs, sizing = store.row(_SIGNS), result.sizing
    # No finding asks for more pods where the replay holds the target on today's.
    needed = sizing.routed.pods if sizing else None
    has_pods = bool(sizing and needed and needed <= (fleet.pods_at_end or sizing.pods))
    is_routed = policy == "cost"
    return [
        *_pods(fleet),
        *_reading(signs, whole, sharing),
        *levers_to_try(result, is_routed=is_routed),
        *_small_cache(whole, fleet, is_routed=is_routed, has_pods=has_pods),
        *_overload(signs, whole, is_routed=is_routed, has_pods=has_pods),
        *_misrouted(signs, whole),
        *_early_divergence(whole, sharing),
        *_disagreement(whole),
    ]


def _pods(fleet: Fleet) -> Iterator[Finding]:
    if uncached := [pod.endpoint for pod in fleet.pods if pod.prefix_caching is False]:
        yield Finding(
            cause="prefix_caching_off",
            problem=f"Prefix caching is off on {_named(uncached)}.",
            fix="Start vLLM with --enable-prefix-caching.",
        )
    quiet = [pod.endpoint for pod in fleet.pods if pod.hears_events is False]
    if quiet := [endpoint for endpoint in quiet if endpoint not in uncached]:
        yield Finding(
            cause="events_off",
            problem=f"No KV events came from {_named(quiet)}, so evictions there are only guessed.",
            fix="Start vLLM with --kv-events-config; `picker doctor` checks the connection.",
        )


def _reading(signs: Row, whole: Group, sharing: Sharing) -> Iterator[Finding]:
    unproven, miscounted = (_of_tokens(signs[name], whole) for name in ("unproven", "miscounted"))
    if max(unproven, miscounted) >= _LARGE:
        effect = "had to be tokenised by a pod" if unproven >= miscounted else "were miscounted"
        yield Finding(
            cause="wrong_chat_template",
            problem="The picker's chat template or tokenizer does not give the pods' tokens: "
            f"{percent(max(unproven, miscounted))} of prompt tokens {effect}.",
            fix="Point `picker serve --tokenizer` at the tokenizer and chat template that vLLM "
            "runs with.",
        )
    if (sharing.text_share or 0) >= _LARGE:
        yield Finding(
            cause="routed_by_text",
            problem=f"{percent(sharing.text_share or 0)} of tokens were matched by text, which KV "
            f"events cannot confirm.{_usual_cause(signs['text_cause'])}",
            fix="Give `picker serve --tokenizer` the pods' chat template, or let the picker reach "
            "/tokenize.",
        )
    if (sharing.blind_share or 0) >= _NOTABLE:
        yield Finding(
            cause="routed_blind",
            problem=f"{percent(sharing.blind_share or 0)} of tokens were routed blind, by load "
            f"alone.{_usual_cause(signs['blind_cause'])}",
            fix="Use an API whose prompt the picker reads; see docs/reference/engines.md.",
        )


def _usual_cause(fallback: str | None) -> str:
    return f" The usual cause was `{fallback}`." if fallback else ""


def _small_cache(
    whole: Group, fleet: Fleet, *, is_routed: bool, has_pods: bool
) -> Iterator[Finding]:
    if (evicted := _of_tokens(whole.misses.evicted, whole)) < _LARGE:
        return
    size = f" Each pod caches {fleet.cache_tokens:,} tokens." if fleet.cache_tokens else ""
    route = "" if is_routed else "Route by cache, so that pods stop holding copies. "
    enlarge = " or quantise the KV cache" if has_pods else ", quantise the KV cache, or add pods"
    yield Finding(
        cause="small_cache",
        problem=f"The caches are too small: {percent(evicted)} of prompt tokens had been seen "
        f"before, and were evicted from every pod.{size}",
        fix=f"{route}Raise vLLM's --gpu-memory-utilization{enlarge}.",
    )


def _overload(signs: Row, whole: Group, *, is_routed: bool, has_pods: bool) -> Iterator[Finding]:
    traded = _of_tokens(signs["traded"], whole)
    spilled, queueing = share(signs["spills"], signs["requests"]) or 0, signs["queueing"] or 0
    fired = [
        f"{percent(value)} of {sign}"
        for value, limit, sign in (
            (traded, _LARGE, "prompt tokens were given up to balance load"),
            (spilled, _NOTABLE, "requests met the overload threshold"),
            (queueing, _QUEUEING, "snapshots found a pod with a queue"),
        )
        if value >= limit
    ]
    if not fired:
        return
    if not has_pods:
        fix = "Add pods or shed load." if is_routed else "Route by cache, add pods or shed load."
    elif is_routed:
        fix = "In the replay, today's pods still hold the latency target."
    else:
        fix = "Route by cache: in the replay, today's pods then hold the latency target."
    if spilled >= _NOTABLE:
        fix += " If latency has room, raise `picker serve --overload-threshold`."
    state = "show signs of load" if has_pods else "are overloaded"
    yield Finding(cause="overload", problem=f"The pods {state}: {'; '.join(fired)}.", fix=fix)


def _misrouted(signs: Row, whole: Group) -> Iterator[Finding]:
    misses, traded = whole.misses, _of_tokens(signs["traded"], whole)
    if (overlooked := _of_tokens(misses.load_tradeoff, whole) - traded) >= _NOTABLE:
        yield Finding(
            cause="cache_blind_balancer",
            problem=f"{percent(overlooked)} of prompt tokens were cached on a pod that the "
            "balancer did not choose.",
            fix="Let the picker route, with `picker serve --policy cost`.",
        )
    if (wrong := _of_tokens(misses.wrong_index, whole)) >= _NOTABLE:
        yield Finding(
            cause="wrong_index",
            problem=f"{percent(wrong)} of prompt tokens were predicted as hits, and the pods "
            "reported them as misses.",
            fix="Look for lost KV events, cache resets, or queues long enough for a prefix to be "
            "evicted before its turn.",
        )


def _early_divergence(whole: Group, sharing: Sharing) -> Iterator[Finding]:
    """Prompts that differ early. Chained hashes cannot show whether the rest is alike."""
    stop = sharing.stop
    if stop is None or stop.to_token > _EARLY_TOKENS or stop.request_share < 0.5:
        return
    after = _of_tokens(stop.unshared_tokens, whole)
    if after >= 0.6 and whole.prompt_tokens / whole.requests >= 3 * stop.to_token:
        yield Finding(
            cause="early_divergence",
            problem=f"{percent(stop.request_share)} of prompts stop sharing between tokens "
            f"{stop.from_token:,} and {stop.to_token:,}, and {percent(after)} of all prompt "
            "tokens come after that point.",
            fix="If a timestamp, request id or user name stands there, move it to the end of the "
            "prompt. If the prompts really differ from there on, routing cannot help.",
        )


def _disagreement(whole: Group) -> Iterator[Finding]:
    rates = whole.hit_rate
    ours = rates.measured if rates.source == "responses" else rates.predicted
    if rates.engine is not None and ours is not None and abs(rates.engine - ours) >= _LARGE:
        side = "responses report" if rates.source == "responses" else "the picker predicted"
        yield Finding(
            cause="counters_disagree",
            problem=f"The pods' counters show a hit rate of {percent(rates.engine)}, and {side} "
            f"{percent(ours)}.",
            fix="Look for traffic that bypasses the picker, or for pre-empted requests, which "
            "vLLM counts again. No saving is claimed from the difference.",
        )


def _of_tokens(tokens: int | None, whole: Group) -> float:
    return share(tokens, whole.prompt_tokens) or 0.0


def _named(endpoints: list[str]) -> str:
    others = len(endpoints) - _NAMED_PODS
    return ", ".join(endpoints[:_NAMED_PODS]) + (f" and {others} more" if others > 0 else "")
