"""The checks that turn a pod's facts into findings, for the doctor and the running picker alike.

One cause gives one finding: a check says nothing of what an earlier one explains. The fix is in
the engine's own flags, so it comes from `Engine.fixes`.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from picker.core import LOW_TRUST, Cause
from picker.doctor.facts import Difference, PodFacts
from picker.doctor.findings import Check, Finding
from picker.engines import ENGINES, EVENTS_PROBLEMS, UNSUPPORTED_SPLIT, ReadFault

# Routing reads these fields of a scrape. The rest feed the savings gauges and the report.
_LOAD_FIELDS: Final = ("running", "waiting", "kv_usage")
_READ_PROBLEMS: Final[dict[ReadFault, str]] = {
    "refused": "cannot be connected to",
    "timeout": "does not answer in time",
    "denied": "refuses our API key, or the lack of one",
    "untrusted": "has a TLS certificate that we do not trust",
    "no_tls": "speaks no TLS",
    "hung_up": "hangs up without an answer",
    "too_large": "gives a larger answer than the picker reads",
    "bad_answer": "does not answer as a model server does",
}
_EJECTION_CAUSES: Final[dict[Cause, str]] = {
    "errors": "its requests keep failing",
    "unreachable": "requests could not connect to it",
    "hangs": "its requests hang",
}
_FIXES_FOR_ANY_ENGINE: Final = {
    "pods_tokenise": "Give the picker --tokenizer with the model's hub name or folder, and "
    "HF_TOKEN if it is gated.",
    "pod_wrong": "Give the picker --tokenizer with the model's hub name or folder, in the pods' "
    "time zone, or start vLLM with --enable-scale-out.",
}
_GUESSING: Final = "so evictions go unseen and hits are guessed from routing history."


class _Failure(NamedTuple):
    """A failed check, before its fix is looked up."""

    check: Check
    problem: str
    fix_key: str | None = None  # If it is not the check's name.


def check_pod(pod: PodFacts) -> list[Finding]:
    checks = (_serving, _metrics, _caching, _tokens) if pod.answers else (_unreachable,)
    fixes = {**_FIXES_FOR_ANY_ENGINE, **ENGINES[pod.engine].fixes}
    if pod.unsupported_split:
        fix = fixes["unsupported_split"]
        return [Finding(pod.endpoint, "unsupported_split", UNSUPPORTED_SPLIT, fix)]
    return [
        Finding(pod.endpoint, name, problem, fixes[fix_key or name])
        for check in checks
        for name, problem, fix_key in check(pod)
    ]


def _unreachable(pod: PodFacts) -> Iterator[_Failure]:
    fault = pod.metrics_fault or "bad_answer"
    yield _Failure("unreachable", f"It {_READ_PROBLEMS[fault]}.", fault)


def _serving(pod: PodFacts) -> Iterator[_Failure]:
    if pod.models_fault or not pod.models:
        fault = pod.models_fault or "bad_answer"
        problem = f"Its /v1/models {_READ_PROBLEMS[fault]}, so its models are not known."
        yield _Failure("no_models", problem, fault)
    if pod.request_fault:
        yield _Failure("failed_request", f"It failed a test request: {pod.request_fault}.")
    if pod.set_aside:
        cause = _EJECTION_CAUSES[pod.set_aside]
        yield _Failure("set_aside", f"It is ejected because {cause}, until it passes a probe.")


def _metrics(pod: PodFacts) -> Iterator[_Failure]:
    if fault := pod.metrics_fault:
        problem = f"Its /metrics {_READ_PROBLEMS[fault]}, so only our own requests count as load."
        yield _Failure("stale_metrics", problem, fault)
    elif missing := pod.missing_metrics:
        engine = ENGINES[pod.engine]
        lack = f"Its /metrics lacks {', '.join(engine.metric_prefix + name for name in missing)}"
        if any(engine.metric_names[field] in missing for field in _LOAD_FIELDS):
            yield _Failure("missing_metrics", f"{lack}, so its load is not fully known.")
        else:
            yield _Failure("few_metrics", f"{lack}, so its cache size or savings are estimated.")


def _caching(pod: PodFacts) -> Iterator[_Failure]:
    if pod.prefix_caching is False:
        yield _Failure("prefix_caching_off", "Its prefix caching is off, so no request can hit.")
        return
    yield from _events(pod)
    yield from _reporting(pod)
    yield from _hits(pod)


def _events(pod: PodFacts) -> Iterator[_Failure]:
    if fault := pod.events_fault:
        yield _Failure("no_events", f"{EVENTS_PROBLEMS[fault]}, {_GUESSING}", fault)
    elif pod.refused_event_ports:
        port = pod.refused_event_ports[0]
        yield _Failure("no_events", f"Nothing publishes KV events on its port {port}, {_GUESSING}")
    elif pod.events == "silent":
        problem = f"It computes new blocks but no KV event arrives, {_GUESSING}"
        yield _Failure("silent_events", problem)
    elif pod.lost_batches:
        problem = "Some of its KV events were lost or unreadable, so its index is in doubt."
        yield _Failure("lost_events", problem, None if pod.replay else "lost_without_replay")
    elif pod.events != "none" and not pod.replay:
        yield _Failure(
            "no_replay",
            "It has no replay socket, so missed events and those before a picker starts are lost.",
        )


def _reporting(pod: PodFacts) -> Iterator[_Failure]:
    if pod.reports_cached_tokens is False:
        yield _Failure(
            "no_cached_tokens",
            "Its responses give no cached tokens, so predictions cannot be checked or corrected.",
        )
    elif pod.stream_usage in ("if_asked", "never"):
        when = "only if the client asks" if pod.stream_usage == "if_asked" else "never"
        yield _Failure(
            "no_stream_usage",
            f"Its streams give cached tokens {when}, so some hits are predicted but not measured.",
        )


def _hits(pod: PodFacts) -> Iterator[_Failure]:
    if pod.distrusts_events:
        problem = "Its KV events kept being contradicted, so it is routed by history alone."
        yield _Failure("wrong_events", problem, "unmatched_events")
    if pod.trust is not None and pod.trust < LOW_TRUST:
        yield _Failure(
            "low_trust",
            "It keeps reporting fewer cached tokens than predicted, so its index counts for less.",
        )
    hit = pod.hit
    if hit is None or (pod.tokens and pod.tokens.state in ("odd", "unavailable")):
        return
    if pod.events == "arriving" and not hit.indexed:
        problem = "Its KV events arrive, but none announced our test prompt."
        yield _Failure("unmatched_events", problem)
    elif hit.cached_tokens == 0:
        problem = "It reported no cached tokens for a prompt that it had just served."
        yield _Failure("no_hit", problem)
    elif hit.cached_tokens is not None and hit.cached_tokens < (hit.predicted_tokens or 0):
        yield _Failure("partial_hit", "It reused less of a repeated prompt than predicted.")


def _tokens(pod: PodFacts) -> Iterator[_Failure]:
    if pod.tokens is None:
        return
    state, difference, cause = pod.tokens.state, pod.tokens.difference, pod.tokens.cause
    if state == "odd" and difference:
        problem = "It tokenises unlike the picker does for its pool, so its cache is missed"
        yield _Failure("tokens_differ", f"{problem}: {_first(difference)}.")
    elif difference:
        # Pods tokenise whatever differs. That is a fault only when it is nearly every request.
        is_basic = bool({"chat", "completions"} & set(difference.kinds))
        check: Check = "tokens_differ" if is_basic else "pods_tokenise"
        problem = "Our tokens differ from its own, so such requests wait for a pod to tokenise them"
        yield _Failure(check, f"{problem}: {_first(difference)}.", "wrong_local_tokenizer")
    elif cause == "no_template":
        problem = "Its model's files have no chat template, so each chat waits for a pod's tokens."
        yield _Failure("pods_tokenise", problem, "wrong_local_tokenizer")
    elif state == "by_pod":
        problem = "There is no local tokenizer for its model, so each request waits for a pod's."
        yield _Failure("pods_tokenise", problem)
    elif cause == "pod_wrong":
        problem = (
            "Its /tokenize gives other ids than its chats use, so chats go by routing history."
        )
        yield _Failure("no_tokens", problem, cause)
    elif state == "unavailable":
        problem = f"It gives no token ids ({cause}), so KV events cannot be matched with prompts."
        yield _Failure("no_tokens", problem, "denied" if cause == "pod_denied" else None)
    elif state == "unchecked":
        problem = f"It gives no token ids ({cause}), so ours are taken to equal its own."
        yield _Failure("unchecked_tokens", problem, "no_tokens")


def _first(difference: Difference) -> str:
    ours, theirs = (
        "the end" if id_ is None else id_ for id_ in (difference.ours, difference.theirs)
    )
    first, *others = difference.kinds
    also = f" (also differing: {', '.join(others)})" if others else ""
    return (
        f"token {difference.position} of our {first} probe is {theirs} where we have {ours}{also}"
    )
