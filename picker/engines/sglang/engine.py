"""SGLang as an `Engine`, with the advice that the doctor and the log give in its flags."""

from picker.engines.engine import Engine
from picker.engines.sglang import server_info, tokenizing
from picker.engines.sglang.kv_events import EventReader
from picker.engines.sglang.metrics import METRIC_NAMES, MetricsPage, fingerprint
from picker.engines.vllm import VLLM

_START_EVENTS = (
    "Start SGLang with --kv-events-config "
    '\'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\'.'
)
_ADD_REPLAY = 'Add "replay_endpoint":"tcp://*:5657" to SGLang\'s --kv-events-config'

_FIXES = {
    # A route cannot be read.
    "refused": "Check that SGLang is running, that its --host and --port match this address, and "
    "that no firewall or network policy is in the way.",
    "timeout": "Read SGLang's log for a stall, give its HTTP server more CPU "
    "(--tokenizer-worker-num), and check for a firewall that drops packets.",
    "denied": "Put the key of SGLang's --api-key in a file, and pass it as --pod-api-key-file.",
    "untrusted": "Give --pod-ca-file the CA that signed SGLang's --ssl-certfile.",
    "no_tls": "Drop --pod-tls and --pod-ca-file, or start SGLang with --ssl-certfile and "
    "--ssl-keyfile.",
    "hung_up": "If SGLang runs with --ssl-certfile, give the picker --pod-ca-file or --pod-tls.",
    "too_large": "Check that this address is one SGLang server's own --port.",
    "bad_answer": "Start SGLang with --enable-metrics, and check that this address is its own "
    "--port, with no proxy between.",
    # Requests and metrics.
    "unsupported_split": "Start SGLang without --disaggregation-mode, or put SGLang's own router "
    "in front of these pods.",
    "failed_request": "Read SGLang's log. If it is only busy, raise the doctor's --timeout; if the "
    "prompt is too long, SGLang's --context-length.",
    "set_aside": "Read SGLang's log, and restart it if it does not recover.",
    "missing_metrics": "Start SGLang with --enable-metrics.",
    "few_metrics": "Run SGLang 1.0 or later.",
    # KV events.
    "off": _START_EVENTS,
    "elsewhere": 'Set "endpoint":"tcp://*:5557" in SGLang\'s --kv-events-config, or give the '
    "picker --kv-events-bind with the address that it dials.",
    "shared_port": 'Give each its own "endpoint" port in --kv-events-config, or use '
    "--kv-events-bind.",
    "overflow": "Lower --kv-events-port, and the port in SGLang's --kv-events-config.",
    "no_events": f"{_START_EVENTS} If it runs so already, open that port to the picker. An "
    '"endpoint" that names an address also needs "bind":true.',
    "silent_events": "Check SGLang's --kv-events-config, and that --kv-events-port is this pod's. "
    'With --kv-events-bind, its "endpoint" must be the picker and its "topic" kv@ip:port@model.',
    "lost_events": 'Raise "buffer_steps" and "hwm" in SGLang\'s --kv-events-config, and check that '
    "only SGLang publishes on that port.",
    "lost_without_replay": f"{_ADD_REPLAY}, so that they can be asked for again.",
    "no_replay": f"{_ADD_REPLAY}, and open that port to the picker.",
    "unmatched_events": "Check that --kv-events-port, or the topic in SGLang's --kv-events-config, "
    "is this pod's, and that no proxy before it adds a cache_salt or spreads requests.",
    # Cache hits.
    "prefix_caching_off": "Start SGLang without --disable-radix-cache.",
    "no_cached_tokens": "Start SGLang with --enable-cache-report.",
    "no_stream_usage": "Start SGLang with --stream-response-default-include-usage.",
    "low_trust": "Look for a cache flush or lost events: check SGLang's --kv-events-config and its "
    '"replay_endpoint", then run picker doctor.',
    "no_hit": "Start SGLang without --disable-radix-cache, and check that this address is one "
    "server and not a balancer.",
    "partial_hit": "EAGLE (--speculative-algorithm) and hybrid models do so by design. Otherwise "
    "its cache is very short of room: raise --mem-fraction-static.",
    # Tokens.
    "tokens_differ": "Start it with the same --tokenizer-path and --chat-template as the other "
    "pods, and as the picker's --tokenizer.",
    "wrong_local_tokenizer": "Give the picker --tokenizer with a folder that holds the pods' "
    "tokenizer files and, if they run with --chat-template, that template.",
    "no_tokens": "Let the picker reach SGLang's /tokenize, and drop --skip-tokenizer-init.",
}

SGLANG = Engine(
    name=server_info.NAME,
    as_requested=server_info.as_requested,
    checks_model_names=False,
    rank_fields=(("/generate", "routed_dp_rank"),),
    high_priority_first=True,
    parse_metrics=MetricsPage,
    fingerprint_metrics=fingerprint,
    metric_prefix="sglang:",
    metric_names=METRIC_NAMES,
    sources_path="/server_info",
    parse_sources=server_info.parse_sources,
    parse_settings=server_info.parse_settings,
    plan_sources=VLLM.plan_sources,  # Its publisher has the same defaults and the same envelope.
    dp_rank_of=VLLM.dp_rank_of,
    event_reader=EventReader,
    fixes=_FIXES,
    tokenizing=tokenizing,
    own_paths=(
        *("/generate", "/encode", "/classify", "/invocations", "/v1/decisions", "/v1/systemone"),
        *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
    ),
    steering_fields=(
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
        *("routed_dp_rank", "disagg_prefill_dp_rank", "http_worker_ipc", "lora_id"),
        *("encoder_urls", "encoder_handoff", "kv_hints", "supernode_peer"),
    ),
    steering_headers=(
        *(f"x-override-bootstrap-{part}" for part in ("host", "port", "room")),
        *("x-override-routed-dp-rank", "x-override-disagg-prefill-dp-rank"),
        *("x-override-priority", "x-sgl-supernode-peer"),
    ),
    extras_fields=("custom_params", "sampling_params"),
    priority_header=None,
)
