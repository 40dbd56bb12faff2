"""A pod's findings, from its facts. The doctor and the running picker share these.

One cause gives one finding: a check says nothing of what an earlier one explains.
"""

from collections.abc import Iterator
from typing import Final, TypeAlias

from picker.core import LOW_TRUST, Cause
from picker.doctor.facts import Difference, PodFacts
from picker.doctor.findings import Check, Finding
from picker.engines import EventsFault, ReadFault

# Routing reads these. The rest feed the savings gauges and the report.
LOAD_METRICS: Final = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")

_Found: TypeAlias = Iterator[tuple[Check, str, str]]

_START_EVENTS: Final = (
    "Start vLLM with --kv-events-config "
    '\'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557",'
    '"replay_endpoint":"tcp://*:5558"}\''
)
_ADD_REPLAY: Final = 'Add "replay_endpoint":"tcp://*:5558" to vLLM\'s --kv-events-config'
_NAME_TOKENIZER: Final = (
    "Give the picker --tokenizer with a folder that holds the pods' tokenizer files and, if they "
    "run with --chat-template, that template."
)
_GIVE_KEY: Final = "Put the key of vLLM's --api-key in a file, and pass it as --pod-api-key-file."
_READ_FAULTS: Final[dict[ReadFault, tuple[str, str]]] = {
    "refused": (
        "cannot be connected to",
        "Check that vLLM is running, that its --host and --port match this address, and that no "
        "firewall or network policy is in the way.",
    ),
    "timeout": (
        "does not answer in time",
        "Read vLLM's log for a stall, give its API server more CPU (--api-server-count), and "
        "check for a firewall that drops packets.",
    ),
    "denied": ("refuses our API key, or the lack of one", _GIVE_KEY),
    "untrusted": (
        "has a TLS certificate that we do not trust",
        "Give --pod-ca-file the CA that signed vLLM's --ssl-certfile.",
    ),
    "no_tls": (
        "speaks no TLS",
        "Drop --pod-tls and --pod-ca-file, or start vLLM with --ssl-certfile and --ssl-keyfile.",
    ),
    "hung_up": (
        "hangs up without an answer",
        "If vLLM runs with --ssl-certfile, give the picker --pod-ca-file or --pod-tls.",
    ),
    "too_large": (
        "gives a larger answer than the picker reads",
        "Restart vLLM if old vllm:lora_requests_info series have piled up. Otherwise check that "
        "this address is one vLLM server's own --port.",
    ),
    "bad_answer": (
        "does not answer as vLLM does",
        "Check that this address is vLLM's own --port, with no proxy or --root-path between.",
    ),
}
_EVENTS_FAULTS: Final[dict[EventsFault, tuple[str, str]]] = {
    "off": ("Its KV events are switched off", f"{_START_EVENTS}."),
    "elsewhere": (
        "It publishes KV events to another address",
        'Set "endpoint":"tcp://*:5557" in vLLM\'s --kv-events-config, or give the picker '
        "--kv-events-bind with the address that it dials.",
    ),
    "shared_port": (
        "Its KV-event port could be that of another pod on its host",
        'Give each its own "endpoint" port in --kv-events-config (vLLM 0.32 or later), or use '
        "--kv-events-bind.",
    ),
    "overflow": (
        "Its KV-event port is past 65535 once its rank is added",
        "Lower --kv-events-port, and the port in vLLM's --kv-events-config.",
    ),
}
_SICKNESSES: Final[dict[Cause, str]] = {
    "errors": "its requests keep failing",
    "unreachable": "requests could not connect to it",
    "hangs": "its requests hang",
}
_GUESSING: Final = "so evictions go unseen and hits are guessed from routing history."


def check_pod(pod: PodFacts) -> list[Finding]:
    checks = (_serving, _metrics, _caching, _tokens) if pod.answers else (_unreachable,)
    return [Finding(pod.endpoint, *found) for check in checks for found in check(pod)]


def _unreachable(pod: PodFacts) -> _Found:
    problem, fix = _READ_FAULTS[pod.metrics_fault or "bad_answer"]
    yield "unreachable", f"It {problem}.", fix


def _serving(pod: PodFacts) -> _Found:
    if pod.models_fault or not pod.models:
        problem, fix = _READ_FAULTS[pod.models_fault or "bad_answer"]
        yield "no_models", f"Its /v1/models {problem}, so its models are not known.", fix
    if pod.request_fault:
        yield (
            "failed_request",
            f"It failed a test request: {pod.request_fault}.",
            "Read vLLM's log. If it is only busy, raise the doctor's --timeout; if the prompt is "
            "too long, vLLM's --max-model-len.",
        )
    if pod.set_aside:
        yield (
            "set_aside",
            f"It is ejected because {_SICKNESSES[pod.set_aside]}, until it passes a probe.",
            "Read vLLM's log, and restart it if it does not recover.",
        )


def _metrics(pod: PodFacts) -> _Found:
    if pod.metrics_fault:
        problem, fix = _READ_FAULTS[pod.metrics_fault]
        yield (
            "stale_metrics",
            f"Its /metrics {problem}, so only our own requests count as load.",
            fix,
        )
    elif pod.missing_metrics:
        names = ", ".join(f"vllm:{name}" for name in pod.missing_metrics)
        if set(pod.missing_metrics) & set(LOAD_METRICS):
            yield (
                "missing_metrics",
                f"Its /metrics lacks {names}, so its load is not fully known.",
                "Start vLLM without --disable-log-stats.",
            )
        else:
            yield (
                "few_metrics",
                f"Its /metrics lacks {names}, so its cache size or savings are estimated.",
                "Run vLLM 0.20 or later.",
            )


def _caching(pod: PodFacts) -> _Found:
    if pod.prefix_caching is False:
        yield (
            "prefix_caching_off",
            "Its prefix caching is off, so no request can hit.",
            "Start vLLM with --enable-prefix-caching, in place of --no-enable-prefix-caching.",
        )
        return
    yield from _events(pod)
    yield from _reporting(pod)
    yield from _hits(pod)


def _events(pod: PodFacts) -> _Found:
    if pod.events_fault:
        problem, fix = _EVENTS_FAULTS[pod.events_fault]
        yield "no_events", f"{problem}, {_GUESSING}", fix
    elif pod.refused_event_ports:
        yield (
            "no_events",
            f"Nothing publishes KV events on its port {pod.refused_event_ports[0]}, {_GUESSING}",
            f"{_START_EVENTS}. If it runs so already, open that port to the picker, or name the "
            "right one with --kv-events-port.",
        )
    elif pod.events == "silent":
        yield (
            "silent_events",
            f"It computes new blocks but no KV event arrives, {_GUESSING}",
            "Check vLLM's --kv-events-config, and that --kv-events-port is this pod's. With "
            '--kv-events-bind, its "endpoint" must be the picker and its "topic" kv@ip:port@model.',
        )
    elif pod.lost_batches:
        yield (
            "lost_events",
            "Some of its KV events were lost or unreadable, so its index is in doubt.",
            'Raise "buffer_steps" and "hwm" in vLLM\'s --kv-events-config, and check that only '
            "vLLM publishes on that port."
            if pod.replay
            else f"{_ADD_REPLAY}, so that they can be asked for again.",
        )
    elif pod.events != "none" and not pod.replay:
        yield (
            "no_replay",
            "It has no replay socket, so missed events and those before a picker starts are lost.",
            f"{_ADD_REPLAY}, and open that port to the picker.",
        )


def _reporting(pod: PodFacts) -> _Found:
    if pod.reports_cached_tokens is False:
        yield (
            "no_cached_tokens",
            "Its responses give no cached tokens, so predictions cannot be checked or corrected.",
            "Start vLLM with --enable-prompt-tokens-details.",
        )
    elif pod.stream_usage in ("if_asked", "never"):
        when = "only if the client asks" if pod.stream_usage == "if_asked" else "never"
        yield (
            "no_stream_usage",
            f"Its streams give cached tokens {when}, so some hits are predicted but not measured.",
            "Start vLLM with --enable-force-include-usage.",
        )


def _hits(pod: PodFacts) -> _Found:
    if pod.trust is not None and pod.trust < LOW_TRUST:
        yield (
            "low_trust",
            "It keeps reporting fewer cached tokens than predicted, so its index counts for less.",
            "Look for a cache reset or lost events: check vLLM's --kv-events-config and its "
            '"replay_endpoint", then run picker doctor.',
        )
    hit = pod.hit
    if hit is None or (pod.tokens and pod.tokens.state in ("odd", "unavailable")):
        return
    if pod.events == "arriving" and not hit.indexed:
        yield (
            "unmatched_events",
            "Its KV events arrive, but none announced our test prompt.",
            "Check that --kv-events-port, or the topic in vLLM's --kv-events-config, is this "
            "pod's, and that no proxy before it adds a cache_salt or spreads requests.",
        )
    elif hit.cached_tokens == 0:
        yield (
            "no_hit",
            "It reported no cached tokens for a prompt that it had just served.",
            "Start vLLM with --enable-prefix-caching, and check that this address is one server "
            "and not a balancer.",
        )
    elif hit.cached_tokens is not None and hit.cached_tokens < (hit.predicted_tokens or 0):
        yield (
            "partial_hit",
            "It reused less of a repeated prompt than predicted.",
            "Speculative decoding (--speculative-config) and hybrid models do so by design. "
            "Otherwise its cache is very short of room: raise --gpu-memory-utilization.",
        )


def _tokens(pod: PodFacts) -> _Found:
    if pod.tokens is None:
        return
    state, difference, cause = pod.tokens.state, pod.tokens.difference, pod.tokens.cause
    if state == "odd" and difference:
        yield (
            "tokens_differ",
            f"It tokenises unlike the picker does for its pool, so its cache is missed: "
            f"{_first(difference)}.",
            "Start it with the same --tokenizer, --chat-template and "
            "--default-chat-template-kwargs as the other pods, and as the picker's --tokenizer.",
        )
    elif difference:
        # Pods tokenise whatever differs. That is a fault only when it is nearly every request.
        is_basic = bool({"chat", "completions"} & set(difference.kinds))
        yield (
            "tokens_differ" if is_basic else "pods_tokenise",
            f"Our tokens differ from its own, so such requests wait for a pod to tokenise them: "
            f"{_first(difference)}.",
            _NAME_TOKENIZER,
        )
    elif state == "by_pod":
        yield (
            "pods_tokenise",
            "There is no local tokenizer for its model, so each request waits for a pod's.",
            "Give the picker --tokenizer with the model's hub name or folder, and HF_TOKEN if it "
            "is gated.",
        )
    elif state == "unavailable":
        yield (
            "no_tokens",
            f"It gives no token ids ({cause}), so KV events cannot be matched with prompts.",
            _GIVE_KEY if cause == "pod_denied" else "Let the picker reach vLLM's /tokenize.",
        )
    elif state == "unchecked":
        yield (
            "unchecked_tokens",
            f"It gives no token ids ({cause}), so ours are taken to equal its own.",
            "Let the picker reach vLLM's /tokenize.",
        )


def _first(difference: Difference) -> str:
    ours, theirs = (
        "the end" if id_ is None else id_ for id_ in (difference.ours, difference.theirs)
    )
    first, *others = difference.kinds
    also = f" (also differing: {', '.join(others)})" if others else ""
    return (
        f"token {difference.position} of our {first} probe is {theirs} where we have {ours}{also}"
    )
