"""vLLM as an `Engine`, with the advice that the doctor and the log give in its flags."""

from picker.engines.engine import Engine
from picker.engines.vllm import tokenizing
from picker.engines.vllm.event_sources import parse_sources, plan_sources
from picker.engines.vllm.kv_events import EventReader, dp_rank_of
from picker.engines.vllm.metrics import METRIC_NAMES, MetricsPage, fingerprint

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
_POOLING_TASKS = ("rerank", "score", "embed", "classify", "pooling")
_START_EVENTS = (
    "Start vLLM with --kv-events-config "
    '\'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557",'
    '"replay_endpoint":"tcp://*:5558"}\'.'
)
_ADD_REPLAY = 'Add "replay_endpoint":"tcp://*:5558" to vLLM\'s --kv-events-config'

_FIXES = {
    # A route cannot be read.
    "refused": "Check that vLLM is running, that its --host and --port match this address, and "
    "that no firewall or network policy is in the way.",
    "timeout": "Read vLLM's log for a stall, give its API server more CPU (--api-server-count), "
    "and check for a firewall that drops packets.",
    "denied": "Put the key of vLLM's --api-key in a file, and pass it as --pod-api-key-file.",
    "untrusted": "Give --pod-ca-file the CA that signed vLLM's --ssl-certfile.",
    "no_tls": "Drop --pod-tls and --pod-ca-file, or start vLLM with --ssl-certfile and "
    "--ssl-keyfile.",
    "hung_up": "If vLLM runs with --ssl-certfile, give the picker --pod-ca-file or --pod-tls.",
    "too_large": "Restart vLLM if old vllm:lora_requests_info series have piled up. Otherwise "
    "check that this address is one vLLM server's own --port.",
    "bad_answer": "Check that this address is vLLM's own --port, with no proxy or --root-path "
    "between.",
    # Requests and metrics.
    "failed_request": "Read vLLM's log. If it is only busy, raise the doctor's --timeout; if the "
    "prompt is too long, vLLM's --max-model-len.",
    "set_aside": "Read vLLM's log, and restart it if it does not recover.",
    "missing_metrics": "Start vLLM without --disable-log-stats.",
    "few_metrics": "Run vLLM 0.20 or later.",
    # KV events.
    "off": _START_EVENTS,
    "elsewhere": 'Set "endpoint":"tcp://*:5557" in vLLM\'s --kv-events-config, or give the picker '
    "--kv-events-bind with the address that it dials.",
    "shared_port": 'Give each its own "endpoint" port in --kv-events-config (vLLM 0.32 or later), '
    "or use --kv-events-bind.",
    "overflow": "Lower --kv-events-port, and the port in vLLM's --kv-events-config.",
    "no_events": f"{_START_EVENTS} If it runs so already, open that port to the picker, or name "
    "the right one with --kv-events-port.",
    "silent_events": "Check vLLM's --kv-events-config, and that --kv-events-port is this pod's. "
    'With --kv-events-bind, its "endpoint" must be the picker and its "topic" kv@ip:port@model.',
    "lost_events": 'Raise "buffer_steps" and "hwm" in vLLM\'s --kv-events-config, and check that '
    "only vLLM publishes on that port.",
    "lost_without_replay": f"{_ADD_REPLAY}, so that they can be asked for again.",
    "no_replay": f"{_ADD_REPLAY}, and open that port to the picker.",
    "unmatched_events": "Check that --kv-events-port, or the topic in vLLM's --kv-events-config, "
    "is this pod's, and that no proxy before it adds a cache_salt or spreads requests.",
    # Cache hits.
    "prefix_caching_off": "Start vLLM with --enable-prefix-caching, in place of "
    "--no-enable-prefix-caching.",
    "no_cached_tokens": "Start vLLM with --enable-prompt-tokens-details.",
    "no_stream_usage": "Start vLLM with --enable-force-include-usage.",
    "low_trust": "Look for a cache reset or lost events: check vLLM's --kv-events-config and its "
    '"replay_endpoint", then run picker doctor.',
    "no_hit": "Start vLLM with --enable-prefix-caching, and check that this address is one server "
    "and not a balancer.",
    "partial_hit": "Speculative decoding (--speculative-config) and hybrid models do so by design. "
    "Otherwise its cache is very short of room: raise --gpu-memory-utilization.",
    # Tokens.
    "tokens_differ": "Start it with the same --tokenizer, --chat-template and "
    "--default-chat-template-kwargs as the other pods, and as the picker's --tokenizer.",
    "wrong_local_tokenizer": "Give the picker --tokenizer with a folder that holds the pods' "
    "tokenizer files and, if they run with --chat-template, that template.",
    "no_tokens": "Let the picker reach vLLM's /tokenize.",
}

VLLM = Engine(
    name="vllm",
    parse_metrics=MetricsPage,
    fingerprint_metrics=fingerprint,
    metric_prefix="vllm:",
    metric_names=METRIC_NAMES,
    sources_path="/kv_event_sources",  # Releases before 0.32 lack it.
    parse_sources=parse_sources,
    plan_sources=plan_sources,
    event_reader=lambda pod, _: EventReader(pod),
    dp_rank_of=dp_rank_of,
    fixes=_FIXES,
    tokenizing=tokenizing,
    own_paths=(
        *("/tokenize", "/detokenize", "/invocations", "/version", "/generative_scoring"),
        *(
            "/inference/v1/generate",
            "/cohere/v2/chat",
            "/v1/chat/completions/batch",
            "/v1/systemone",
        ),
        *(f"{api}/render" for api in (*_COMPLETIONS, "/v1/messages", "/cohere/v2/chat")),
        *(f"{api}/derender" for api in _COMPLETIONS),
        *(f"{root}/{task}" for root in ("", "/v2") for task in _POOLING_TASKS),
    ),
    steering_fields=("kv_transfer_params", "ec_transfer_params"),
    extras_fields=("vllm_xargs", "sampling_params", "extra_args"),
    priority_header="x-vllm-priority",
)
