"""Every setting of `picker serve`, once. Flags, variables and config keys are made from this.

So are --help and, by `make docs`, the tables of docs/reference/settings.md.
"""

import ipaddress
import re
import socket
from pathlib import Path
from typing import Annotated, get_args

from msgspec import Meta, Struct
from msgspec.structs import asdict

from picker.core import DEFAULT_INDEX_MEMORY_MB, POLICIES, Split
from picker.discovery import join_endpoint
from picker.envoy import EnvoySettings
from picker.errors import InputError

_PRIORITY = re.compile(r"\s*([^\s=]{1,253})\s*=\s*([+-]?[0-9]{1,9})\s*")
_OTLP_URL = re.compile(r"https?://[^\s/@]+/?")
_HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_MAX_ADMISSION_WAIT_S = 1800


def _about(metavar: str, text: str, **limits: object) -> Meta:
    return Meta(title=metavar, description=text, extra=limits)


def _port(text: str) -> Meta:
    return _about("PORT", text, min=1, max=65535)


class Settings(Struct, frozen=True, kw_only=True):
    endpoints: Annotated[str | None, _about("IP:PORT,…", "The pods' addresses or host names.")] = (
        None
    )
    endpoints_file: Annotated[
        Path | None, _about("FILE", "A file with one pod on each line, reloaded when it changes.")
    ] = None
    pool_name: Annotated[
        str | None,
        _about(
            "NAME",
            "A Kubernetes InferencePool. Beside --endpoint-selector, only the name that "
            "objectives and rewrites use.",
        ),
    ] = None
    pool_namespace: Annotated[
        str | None,
        _about("NAME", "The pods' namespace. Default: $NAMESPACE, or else the picker's own."),
    ] = None
    pool_group: Annotated[str, _about("GROUP", "The InferencePool's API group.")] = (
        "inference.networking.k8s.io"
    )
    endpoint_selector: Annotated[
        str | None, _about("LABELS", "Find Kubernetes pods by label, with no InferencePool.")
    ] = None
    endpoint_target_ports: Annotated[
        str | None, _about("PORT,…", "The ports that those pods serve on.")
    ] = None
    kubeconfig: Annotated[
        Path | None,
        _about("FILE", "The cluster. Default: $KUBECONFIG, or else the picker's service account."),
    ] = None
    pod_tls: Annotated[
        bool, _about("[BOOL]", "Use HTTPS to the pods, accepting any certificate.")
    ] = False
    pod_ca_file: Annotated[
        Path | None,
        _about("FILE", "Use HTTPS to the pods, trusting this CA. Host names are not checked."),
    ] = None
    pod_api_key_file: Annotated[
        Path | None,
        _about(
            "FILE",
            "The pods' --api-key, for the picker's own calls and those of clients in "
            "--api-keys-file.",
        ),
    ] = None
    listen: Annotated[
        str | None, _about("HOST:PORT", "Run the built-in Envoy, and take clients' requests here.")
    ] = None
    workers: Annotated[
        int, _about("N", "Picker processes behind --listen, to use more cores.", min=1, max=16)
    ] = 1
    listen_cert_path: Annotated[
        Path | None,
        _about(
            "DIR", "Serve HTTPS, from tls.crt and tls.key in this folder. Renewals need no restart."
        ),
    ] = None
    api_keys_file: Annotated[
        Path | None,
        _about(
            "FILE",
            "Require one of these keys. Each line is KEY [tenant=NAME] [objective=NAME]. "
            "Reloaded when it changes.",
        ),
    ] = None
    envoy_dir: Annotated[
        Path | None,
        _about("DIR", "A folder shared with an Envoy that you run from `picker envoy-config`."),
    ] = None
    envoy_memory_mb: Annotated[
        int,
        _about(
            "MIB", "Envoy answers 503 while it uses more memory than this.", min=64, max=1 << 20
        ),
    ] = 4096
    shadow: Annotated[
        bool, _about("[BOOL]", "Only log what the picker would choose, and change no request.")
    ] = False
    shadow_upstream: Annotated[
        str | None,
        _about(
            "HOST:PORT",
            "With --shadow, the built-in Envoy sends everything to this balancer. Default: round "
            "robin.",
        ),
    ] = None
    bind: Annotated[
        str | None,
        _about(
            "ADDRESS",
            "The address of the picker's own ports. Default: loopback, or all on Kubernetes.",
        ),
    ] = None
    grpc_port: Annotated[int, _port("The ext-proc port, which a gateway calls.")] = 9002
    grpc_health_port: Annotated[int, _port("gRPC health checks, without TLS.")] = 9003
    metrics_port: Annotated[
        int, _port("Serves /metrics, /status, /healthz and /readyz, with no authentication.")
    ] = 9090
    secure_serving: Annotated[bool, _about("[BOOL]", "Use TLS on the ext-proc port.")] = True
    cert_path: Annotated[
        Path | None,
        _about(
            "DIR",
            "That port's tls.crt and tls.key. Renewals need no restart. Default: self-signed.",
        ),
    ] = None
    client_ca_file: Annotated[
        Path | None,
        _about("FILE", "Require a client certificate from this CA on the ext-proc port."),
    ] = None
    transport: Annotated[
        str,
        _about(
            "NAME",
            "The gRPC server: builtin, or the slower grpcio to rule out a fault.",
            choices=("builtin", "grpcio"),
        ),
    ] = "builtin"
    fallback_list: Annotated[
        bool,
        _about(
            "[BOOL]",
            "Also name the next best pods, for a gateway that takes a list, such as Istio.",
        ),
    ] = False
    peers: Annotated[
        str | None,
        _about("IP:PORT,…", "The other pickers. On Kubernetes they are found automatically."),
    ] = None
    peer_port: Annotated[int, _port("Where the other pickers reach this one.")] = 9004
    policy: Annotated[
        str, _about("NAME", f"How to choose a pod: {', '.join(POLICIES)}.", choices=tuple(POLICIES))
    ] = "cost"
    overload_threshold: Annotated[
        int | None,
        _about(
            "N",
            "A pod with N open requests gets no more while another has fewer. Default: none, but "
            "256 for prefix-hash.",
            min=1,
        ),
    ] = None
    split: Annotated[
        str,
        _about(
            "WHEN",
            "When to prefill on a separate pod: auto, always or never.",
            choices=get_args(Split),
        ),
    ] = "auto"
    ttft_slo: Annotated[
        float | None,
        _about(
            "SECONDS",
            "Target for P90 time to first token, for pacing and the scaling signal.",
            duration=True,
        ),
    ] = None
    tpot_slo: Annotated[
        float | None,
        _about(
            "SECONDS",
            "Target for P90 time per output token. Given both targets, the picker delays "
            "prefills that would stall streams.",
            duration=True,
        ),
    ] = None
    admission_wait: Annotated[
        float,
        _about(
            "SECONDS",
            "Let a conversation wait this long for cache space, up to 30m. Default: off.",
            duration=True,
        ),
    ] = 0.0
    queue_budget: Annotated[
        float | None,
        _about(
            "SECONDS",
            "Queue requests in the picker while every pod's wait is longer than this.",
            duration=True,
        ),
    ] = None
    queue_size: Annotated[
        int, _about("N", "The most requests that can wait in the picker.", min=0, max=100_000)
    ] = 1000
    queue_timeout: Annotated[
        float,
        _about(
            "SECONDS", "Answer 429 after this long in the queue of --queue-budget.", duration=True
        ),
    ] = 30.0
    priorities: Annotated[
        str | None,
        _about(
            "NAME=N,…",
            "Each objective's priority, highest first. An InferenceObjective of the same name "
            "wins.",
        ),
    ] = None
    isolate_tenants: Annotated[
        bool, _about("[BOOL]", "Keep tenants' caches apart, by setting cache_salt in each request.")
    ] = False
    max_prefix_tokens: Annotated[
        int | None,
        _about(
            "N", "Match only this many leading tokens. Default: the pods' context length.", min=1
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        _about("NAME_OR_DIR", "A Hugging Face name or a folder. Default: learned from the pods."),
    ] = None
    kv_events_port: Annotated[
        int | None,
        _port("The pods' port for KV events. Default: what each pod reports, or else 5557."),
    ] = None
    kv_events_replay_port: Annotated[
        int | None,
        _port("Their port for missed events. Default: what each reports, or else the next port."),
    ] = None
    kv_events_bind: Annotated[
        str | None,
        _about(
            "HOST:PORT",
            "Have pods send KV events to this address, with the topic kv@ip:port@model.",
        ),
    ] = None
    index_memory_mb: Annotated[
        int,
        _about("MIB", "The most memory for the prefix index. Its oldest entries go first.", min=1),
    ] = DEFAULT_INDEX_MEMORY_MB
    max_body_mb: Annotated[int, _about("MIB", "A larger request gets 413.", min=1, max=1024)] = 64
    max_buffered_mb: Annotated[
        int,
        _about(
            "MIB", "The most memory for bodies that await routing. Further requests get 503.", min=1
        ),
    ] = 512
    decision_log: Annotated[
        Path | None, _about("DIR", "Log every routing decision in this folder.")
    ] = None
    decision_log_max_mb: Annotated[
        int, _about("MIB", "Delete the oldest log files past this size.", min=1)
    ] = 4096
    secret_file: Annotated[
        Path | None,
        _about(
            "FILE",
            "The secret for links between pickers, log hashes and tenants' salts. Created if "
            "missing. Default: $XDG_STATE_HOME/picker/secret.",
        ),
    ] = None
    tenant_header: Annotated[
        str | None,
        _about("NAME", "The header that names the tenant. Default: x-llm-d-inference-fairness-id."),
    ] = None
    trust_client_headers: Annotated[
        bool, _about("[BOOL]", "Let clients set their own tenant, priority and KV-transfer fields.")
    ] = False
    debug_headers: Annotated[
        bool,
        _about(
            "[BOOL]",
            "Add x-picker-id, x-picker-endpoint, x-picker-reason and "
            "x-picker-predicted-cached-tokens to responses. They reveal cache state.",
        ),
    ] = False
    otlp_endpoint: Annotated[
        str | None, _about("URL", "Send a span for each decision here, by OTLP over gRPC.")
    ] = None
    drain_timeout: Annotated[
        float,
        _about("SECONDS", "How long open requests get to finish after SIGTERM.", duration=True),
    ] = 3600.0
    gpu: Annotated[
        str | None, _about("NAME", "The GPU's type, such as H100, for its list price.")
    ] = None
    hourly: Annotated[
        float | None, _about("USD", "Dollars for one GPU for an hour.", price=True)
    ] = None
    gpus_per_replica: Annotated[
        int | None, _about("N", "GPUs in one replica of the model.", min=1)
    ] = None
    model_size: Annotated[
        str | None, _about("NAME", "Assume the usual GPUs per replica for this size, such as 70B.")
    ] = None
    replica_hourly: Annotated[
        float | None, _about("USD", "Dollars for a whole replica for an hour.", price=True)
    ] = None
    workload: Annotated[
        str | None,
        _about("NAME", "Also export the saving that `picker savings` assumes for this workload."),
    ] = None
    assumptions: Annotated[
        Path | None, _about("FILE", "A file from `picker savings --save-assumptions`.")
    ] = None
    metrics_max_pods: Annotated[
        int, _about("N", "With more pods than this, metrics name only those that stand out.", min=0)
    ] = 128
    llm_d_metrics: Annotated[
        bool, _about("[BOOL]", "Also export what autoscalers read, under llm-d's names.")
    ] = False
    conformance_headers: Annotated[
        bool, _about("[BOOL]", "Obey the gateway conformance suite's headers. For tests only.")
    ] = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.endpoints, self.endpoints_file, self.on_kubernetes))) > 1:
            raise InputError("give one pool: --endpoints, --endpoints-file or one on Kubernetes")
        if not self.secure_serving and self.client_ca_file:
            raise InputError("--client-ca-file needs TLS, which --secure-serving=false turns off")
        if 0 in (self.ttft_slo, self.tpot_slo):
            raise InputError(
                "--ttft-slo and --tpot-slo take a time above zero, such as 2s and 60ms"
            )
        if self.admission_wait > _MAX_ADMISSION_WAIT_S:
            raise InputError("--admission-wait is at most 30m: proxies give up on a silent request")
        if self.kv_events_port is not None and self.kv_events_bind is not None:
            raise InputError("give --kv-events-port or --kv-events-bind, not both")
        if self.workers > 1 and not self.listen:
            raise InputError("--workers needs --listen; behind a gateway, run more replicas")
        if self.workers > 1 and self.kv_events_bind:
            raise InputError(
                "--workers: only one process can hear --kv-events-bind, so leave it out"
            )
        if self.peers and self.secret_file is None:
            raise InputError("--peers needs --secret-file, with the same secret on every replica")
        if self.tenant_header is not None and not _HEADER_NAME.fullmatch(self.tenant_header):
            raise InputError(f"--tenant-header {self.tenant_header!r} is not a header name")
        if self.otlp_endpoint is not None and not _OTLP_URL.fullmatch(self.otlp_endpoint):
            raise InputError("--otlp-endpoint takes a URL such as http://collector:4317")
        if (self.kv_events_port or 0) + len(self.target_ports) > 65536:
            raise InputError("--kv-events-port is past 65535 once each target port's rank is added")
        if self.isolate_tenants and self.shadow:
            raise InputError("--isolate-tenants has to change requests, which --shadow never does")
        if self.listen or self.envoy_dir:
            self.require_tenants()
        _ = self.priority_map
        ports = [port for _, port in self.listeners.values()]
        if len(set(ports)) < len(ports):
            shared = max(ports, key=ports.count)
            flags = [flag for flag, (_, port) in self.listeners.items() if port == shared]
            raise InputError(f"{' and '.join(flags)} cannot share port {shared}")

    def require_tenants(self) -> None:
        """For the built-in Envoy, which has no gateway in front of it to name them."""
        has_source = self.api_keys_file or self.tenant_header or self.trust_client_headers
        if self.isolate_tenants and not has_source:
            raise InputError(
                "--isolate-tenants cannot tell tenants apart, as the built-in Envoy drops clients' "
                "tenant headers: add --api-keys-file, --tenant-header or --trust-client-headers"
            )

    def require_own_envoy(self) -> None:
        """Behind a gateway these would guard nothing, in silence."""
        if (self.api_keys_file or self.listen_cert_path) and not (self.listen or self.envoy_dir):
            flag = "--api-keys-file" if self.api_keys_file else "--listen-cert-path"
            raise InputError(f"{flag} is for the built-in Envoy: add --listen or --envoy-dir")

    def require_pool(self) -> None:
        if self.endpoints is None and self.endpoints_file is None and not self.on_kubernetes:
            raise InputError(
                "no pool given: pass --endpoints, --endpoints-file, --pool-name or "
                "--endpoint-selector"
            )

    @property
    def priority_map(self) -> dict[str, int]:
        priorities = {}
        for entry in filter(str.strip, (self.priorities or "").split(",")):
            if not (match := _PRIORITY.fullmatch(entry)):
                raise InputError(f"--priorities: {entry[:80]!r} is not like batch=-1")
            priorities[match[1]] = int(match[2])
        return priorities

    @property
    def bind_host(self) -> str:
        if self.bind is not None:
            return _host(self.bind, "--bind")
        if not self.on_kubernetes:
            return "127.0.0.1"
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"

    @property
    def on_kubernetes(self) -> bool:
        return self.pool_name is not None or self.endpoint_selector is not None

    @property
    def pods_use_tls(self) -> bool:
        return self.pod_tls or self.pod_ca_file is not None

    @property
    def target_ports(self) -> tuple[int, ...]:
        ports = (self.endpoint_target_ports or "").replace(",", " ").split()
        if not all(port.isdecimal() and len(port) < 6 for port in ports):
            raise InputError("--endpoint-target-ports takes port numbers, such as 8000,8001")
        return tuple(map(int, ports))

    @property
    def listen_address(self) -> tuple[str, int] | None:
        if self.listen is None:
            return None
        host, colon, port = self.listen.rpartition(":")
        if not (colon and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
            raise InputError(f"--listen {self.listen!r} is not host:port, such as 127.0.0.1:8080")
        return _host(host or "0.0.0.0", "--listen"), int(port)

    @property
    def listeners(self) -> dict[str, tuple[str, int]]:
        """Each address that we listen on, by the flag that moves it."""
        own = {
            "--grpc-port": (self.bind_host, self.grpc_port),
            "--grpc-health-port": (self.bind_host, self.grpc_health_port),
            "--metrics-port": (self.bind_host, self.metrics_port),
        }
        if self.peers:
            own["--peer-port"] = (self.bind_host, self.peer_port)
        return own | {"--listen": self.listen_address} if self.listen_address else own

    def for_envoy(self, *, has_objectives: bool = False) -> EnvoySettings:
        """`has_objectives` says that priorities come from Kubernetes too."""
        own = asdict(self)
        return EnvoySettings(
            picker_address=(dialable(self.bind_host), self.grpc_port),
            has_priorities=has_objectives or bool(self.priority_map),
            **{name: own[name] for name in EnvoySettings.__struct_fields__ if name in own},
        )

    def address(self, port: int) -> str:
        return join_endpoint(self.bind_host, port)


def dialable(host: str) -> str:
    """The address that reaches a listener on this host from the same machine."""
    return "127.0.0.1" if host in ("0.0.0.0", "::") else host  # `::` takes IPv4 too


def _host(text: str, flag: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise InputError(f"{flag}: {text!r} is not an IP address of this machine") from None
