"""Every setting of `picker serve`, once. Flags, variables and config keys are made from this."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from picker._errors import InputError
from picker.core._policies import POLICIES
from picker.core._router import DEFAULT_INDEX_MEMORY_MB, DEFAULT_OVERLOAD_THRESHOLD
from picker.fleet._endpoints import join_endpoint

_HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def _about(metavar: str, text: str, **limits: object) -> Meta:
    return Meta(title=metavar, description=text, extra=limits)


def _port(text: str) -> Meta:
    return _about("PORT", text, min=1, max=65535)


class Settings(Struct, frozen=True, kw_only=True):
    endpoints: Annotated[str | None, _about("IP:PORT,…", "The vLLM servers.")] = None
    endpoints_file: Annotated[
        Path | None, _about("FILE", "The vLLM servers, one per line; reloaded on change.")
    ] = None
    pod_api_key_file: Annotated[
        Path | None, _about("FILE", "The key for our own calls to pods that run with --api-key.")
    ] = None
    listen: Annotated[
        str | None, _about("HOST:PORT", "Also run Envoy in front, taking clients here.")
    ] = None
    bind: Annotated[str, _about("ADDRESS", "Where the picker's own ports listen.")] = "127.0.0.1"
    grpc_port: Annotated[int, _port("The ext-proc port.")] = 9002
    grpc_health_port: Annotated[int, _port("gRPC health checks, without TLS.")] = 9003
    metrics_port: Annotated[int, _port("Serves /metrics, /healthz and /readyz.")] = 9090
    secure_serving: Annotated[bool, _about("[BOOL]", "TLS on the ext-proc port.")] = True
    cert_path: Annotated[
        Path | None, _about("DIR", "Holds tls.crt and tls.key. Default: self-signed.")
    ] = None
    policy: Annotated[
        str, _about("NAME", f"One of: {', '.join(POLICIES)}.", choices=tuple(POLICIES))
    ] = "cost"
    overload_threshold: Annotated[
        int, _about("N", "A pod with N requests gets no more while another has fewer.", min=1)
    ] = DEFAULT_OVERLOAD_THRESHOLD
    max_prefix_tokens: Annotated[
        int | None, _about("N", "Read only this many leading tokens. Default: all.", min=1)
    ] = None
    tokenizer: Annotated[
        str | None, _about("NAME_OR_DIR", "A hub name or a folder. Default: learned from the pods.")
    ] = None
    kv_events_port: Annotated[
        int | None, _port("Where we dial each pod for KV events. Default: asked, else 5557.")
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
    decision_log: Annotated[Path | None, _about("DIR", "Log every decision in this folder.")] = None
    decision_log_max_mb: Annotated[
        int, _about("MIB", "Past this, the folder's oldest log files are deleted.", min=1)
    ] = 4096
    secret_file: Annotated[
        Path | None, _about("FILE", "Keys the log's hashes; made if missing.")
    ] = None
    tenant_header: Annotated[
        str | None, _about("NAME", "Names the tenant. Default: llm-d's fairness header.")
    ] = None
    trust_client_headers: Annotated[
        bool, _about("[BOOL]", "Our Envoy keeps clients' tenant and priority headers.")
    ] = False
    drain_timeout: Annotated[
        float, _about("SECONDS", "How long open requests get after SIGTERM.", duration=True)
    ] = 30.0

    def __post_init__(self) -> None:
        if self.endpoints is not None and self.endpoints_file is not None:
            raise InputError("give --endpoints or --endpoints-file, not both")
        if self.kv_events_port is not None and self.kv_events_bind is not None:
            raise InputError("give --kv-events-port or --kv-events-bind, not both")
        if self.tenant_header is not None and not _HEADER_NAME.fullmatch(self.tenant_header):
            raise InputError(f"--tenant-header {self.tenant_header!r} is not a header name")
        ports = [port for _, port in self.listeners.values()]
        if len(set(ports)) < len(ports):
            shared = max(ports, key=ports.count)
            flags = [flag for flag, (_, port) in self.listeners.items() if port == shared]
            raise InputError(f"{' and '.join(flags)} cannot share port {shared}")

    @property
    def bind_host(self) -> str:
        return _host(self.bind, "--bind")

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
        return own | {"--listen": self.listen_address} if self.listen_address else own

    def address(self, port: int) -> str:
        return join_endpoint(self.bind_host, port)


def dialable(host: str) -> str:
    """The address that reaches a listener on this host from the same machine."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _host(text: str, flag: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise InputError(f"{flag}: {text!r} is not an IP address of this machine") from None
