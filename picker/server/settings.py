"""Every setting of `picker serve`, once. Flags, variables and config keys are made from this."""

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
    endpoints: Annotated[str | None, _about("IP:PORT,…", "The vLLM servers.")] = None
    endpoints_file: Annotated[
        Path | None, _about("FILE", "The vLLM servers, one per line; reloaded on change.")
    ] = None
    pool_name: Annotated[str | None, _about("NAME", "An InferencePool.")] = None
    pool_namespace: Annotated[
        str | None, _about("NAME", "Of the pool or the pods. Default: $NAMESPACE, else our own.")
    ] = None
    pool_group: Annotated[str, _about("GROUP", "The InferencePool's API group.")] = (
        "inference.networking.k8s.io"
    )
    endpoint_selector: Annotated[
        str | None, _about("LABELS", "Pods by label, with no InferencePool.")
    ] = None
    endpoint_target_ports: Annotated[
        str | None, _about("PORT,…", "The ports of those pods; each is an endpoint.")
    ] = None
    kubeconfig: Annotated[
        Path | None, _about("FILE", "Default: $KUBECONFIG, else our service account.")
    ] = None
    pod_tls: Annotated[bool, _about("[BOOL]", "Pods speak HTTPS; take any certificate.")] = False
    pod_ca_file: Annotated[
        Path | None, _about("FILE", "Pods speak HTTPS, with certificates from this CA.")
    ] = None
    pod_api_key_file: Annotated[
        Path | None, _about("FILE", "The key of pods that run with --api-key.")
    ] = None
    listen: Annotated[
        str | None, _about("HOST:PORT", "Also run Envoy in front, taking clients here.")
    ] = None
    workers: Annotated[
        int, _about("N", "Picker processes behind --listen, for more cores.", min=1, max=16)
    ] = 1
    listen_cert_path: Annotated[
        Path | None, _about("DIR", "Our Envoy serves TLS, from tls.crt and tls.key. Reloaded.")
    ] = None
    api_keys_file: Annotated[
        Path | None, _about("FILE", "Clients' keys: KEY [tenant=NAME] [objective=NAME]. Reloaded.")
    ] = None
    envoy_dir: Annotated[
        Path | None, _about("DIR", "Shared with an Envoy that runs `picker envoy-config`'s output.")
    ] = None
    envoy_memory_mb: Annotated[
        int, _about("MIB", "Past this, our Envoy answers 503.", min=64, max=1 << 20)
    ] = 4096
    shadow: Annotated[
        bool, _about("[BOOL]", "Only watch and log; your own balancer still chooses.")
    ] = False
    shadow_upstream: Annotated[
        str | None, _about("HOST:PORT", "With --shadow, our Envoy sends to this balancer of yours.")
    ] = None
    bind: Annotated[
        str | None,
        _about("ADDRESS", "For the picker's own ports. Default: loopback; on Kubernetes, all."),
    ] = None
    grpc_port: Annotated[int, _port("The ext-proc port.")] = 9002
    grpc_health_port: Annotated[int, _port("gRPC health checks, without TLS.")] = 9003
    metrics_port: Annotated[int, _port("Serves /metrics, /status and the probes.")] = 9090
    secure_serving: Annotated[bool, _about("[BOOL]", "TLS on the ext-proc port.")] = True
    cert_path: Annotated[
        Path | None, _about("DIR", "Holds tls.crt and tls.key. Reloaded. Default: self-signed.")
    ] = None
    client_ca_file: Annotated[
        Path | None, _about("FILE", "Require a certificate from this CA on the ext-proc port.")
    ] = None
    transport: Annotated[
        str,
        _about("NAME", "For ext-proc: builtin or grpcio.", choices=("builtin", "grpcio")),
    ] = "builtin"
    fallback_list: Annotated[
        bool, _about("[BOOL]", "Also name the next best pods, for a gateway that takes a list.")
    ] = False
    peers: Annotated[
        str | None, _about("IP:PORT,…", "Other replicas. On Kubernetes they are found.")
    ] = None
    peer_port: Annotated[int, _port("Where other replicas reach this one.")] = 9004
    policy: Annotated[
        str, _about("NAME", f"One of: {', '.join(POLICIES)}.", choices=tuple(POLICIES))
    ] = "cost"
    overload_threshold: Annotated[
        int | None,
        _about("N", "A pod with N requests gets no more while another has fewer.", min=1),
    ] = None
    split: Annotated[
        str, _about("WHEN", "Use prefill pods: auto, always or never.", choices=get_args(Split))
    ] = "auto"
    ttft_slo: Annotated[
        float | None, _about("SECONDS", "Target for P90 time to first token.", duration=True)
    ] = None
    tpot_slo: Annotated[
        float | None,
        _about("SECONDS", "Target for P90 time per token. With both, we pace.", duration=True),
    ] = None
    admission_wait: Annotated[
        float,
        _about("SECONDS", "Longest hold for room in the caches; 0 is off.", duration=True),
    ] = 0.0
    queue_budget: Annotated[
        float | None,
        _about("SECONDS", "Hold requests while every pod's wait is longer.", duration=True),
    ] = None
    queue_size: Annotated[
        int, _about("N", "Past this many held, the lowest is shed or sent.", min=0, max=100_000)
    ] = 1000
    queue_timeout: Annotated[
        float, _about("SECONDS", "The longest wait for --queue-budget; then 429.", duration=True)
    ] = 30.0
    priorities: Annotated[
        str | None, _about("NAME=N,…", "Objectives' priorities, beside InferenceObjectives.")
    ] = None
    isolate_tenants: Annotated[
        bool, _about("[BOOL]", "Keep tenants' caches apart, by setting cache_salt.")
    ] = False
    max_prefix_tokens: Annotated[
        int | None, _about("N", "Read only this many leading tokens. Default: as pods take.", min=1)
    ] = None
    tokenizer: Annotated[
        str | None, _about("NAME_OR_DIR", "A hub name or a folder. Default: learned from the pods.")
    ] = None
    kv_events_port: Annotated[
        int | None, _port("Where we dial each pod for KV events. Default: asked, else 5557.")
    ] = None
    kv_events_replay_port: Annotated[
        int | None, _port("Where we ask each pod for missed events. Default: asked, else the next.")
    ] = None
    kv_events_bind: Annotated[
        str | None, _about("HOST:PORT", "Pods dial us here, with the topic kv@ip:port@model.")
    ] = None
    index_memory_mb: Annotated[
        int, _about("MIB", "The most memory that the prefix index takes.", min=1)
    ] = DEFAULT_INDEX_MEMORY_MB
    max_body_mb: Annotated[
        int, _about("MIB", "A larger request is answered with 413.", min=1, max=1024)
    ] = 64
    max_buffered_mb: Annotated[
        int, _about("MIB", "For all request bodies that wait for a pick; then 503.", min=1)
    ] = 512
    decision_log: Annotated[Path | None, _about("DIR", "Log every decision in this folder.")] = None
    decision_log_max_mb: Annotated[
        int, _about("MIB", "Past this, the folder's oldest log files are deleted.", min=1)
    ] = 4096
    secret_file: Annotated[
        Path | None, _about("FILE", "Keys the log and the replicas' channel; made if missing.")
    ] = None
    tenant_header: Annotated[
        str | None, _about("NAME", "Names the tenant. Default: llm-d's fairness header.")
    ] = None
    trust_client_headers: Annotated[
        bool, _about("[BOOL]", "Clients may set tenant, priority and KV-transfer fields.")
    ] = False
    debug_headers: Annotated[
        bool, _about("[BOOL]", "Responses name their pod, reason and predicted hit.")
    ] = False
    otlp_endpoint: Annotated[
        str | None, _about("URL", "Send a span for each pick here, by OTLP over gRPC.")
    ] = None
    drain_timeout: Annotated[
        float, _about("SECONDS", "How long open requests get after SIGTERM.", duration=True)
    ] = 3600.0
    gpu: Annotated[str | None, _about("NAME", "Prices the savings gauges at its list price.")] = (
        None
    )
    hourly: Annotated[float | None, _about("USD", "For one GPU for an hour.", price=True)] = None
    gpus_per_replica: Annotated[int | None, _about("N", "GPUs in one replica.", min=1)] = None
    model_size: Annotated[str | None, _about("NAME", "Has a usual number of GPUs.")] = None
    replica_hourly: Annotated[
        float | None, _about("USD", "For a whole replica for an hour.", price=True)
    ] = None
    workload: Annotated[str | None, _about("NAME", "Gives the gauges an assumed saving.")] = None
    assumptions: Annotated[
        Path | None, _about("FILE", "Saved assumptions, for the savings gauges.")
    ] = None
    metrics_max_pods: Annotated[
        int, _about("N", "In a larger pool, metrics name only the pods that stand out.", min=0)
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
        """For our own Envoy, which has no gateway in front of it to name them."""
        has_source = self.api_keys_file or self.tenant_header or self.trust_client_headers
        if self.isolate_tenants and not has_source:
            raise InputError(
                "--isolate-tenants cannot tell tenants apart, as our Envoy drops clients' tenant "
                "headers: add --api-keys-file, --tenant-header or --trust-client-headers"
            )

    def require_own_envoy(self) -> None:
        """Behind a gateway these would guard nothing, in silence."""
        if (self.api_keys_file or self.listen_cert_path) and not (self.listen or self.envoy_dir):
            flag = "--api-keys-file" if self.api_keys_file else "--listen-cert-path"
            raise InputError(f"{flag} is for our own Envoy: add --listen or --envoy-dir")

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
