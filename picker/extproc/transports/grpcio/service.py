"""The ext-proc service and its health checks, on grpcio."""

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from picker.errors import InputError
from picker.extproc.events import ProtocolError
from picker.extproc.exchange import Exchange
from picker.extproc.handler import RequestHandler, run_exchange
from picker.extproc.names import REPORT_PATH, SERVICE
from picker.extproc.reports import take_report
from picker.extproc.tls import CertificateFiles
from picker.extproc.transports.transport import (
    LIVENESS_NAMES,
    LOCAL_SOCKET_MODE,
    READINESS_NAMES,
    local_socket,
)
from picker.faults import note_fault

_log = logging.getLogger(__name__)

SERVER_OPTIONS = (
    # Otherwise a second picker could take the same port and half of the streams.
    ("grpc.so_reuseport", 0),
    # A buffered body is one message. The exchange answers an oversized one with 413, where gRPC's
    # own limit would fail the stream.
    ("grpc.max_receive_message_length", (1 << 31) - 1),
    # gRPC sheds streams when more than 1,000 wait to be accepted, as they do in a burst.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.http2.max_ping_strikes", 0),
    # A fixed window. gRPC would widen it for a fast pod, and hold all that no client has read yet.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
)


class GrpcService:
    def __init__(
        self, new_exchange: Callable[[], Exchange], new_handler: Callable[[], RequestHandler]
    ) -> None:
        self._new_handler = new_handler
        self._new_exchange = new_exchange
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        self._health_server = grpc.aio.server(options=SERVER_OPTIONS)
        self._local_server: grpc.aio.Server | None = None
        self._last_active_s = time.monotonic()
        self.open_streams = 0

    @property
    def idle_s(self) -> float:
        return 0.0 if self.open_streams else time.monotonic() - self._last_active_s

    async def start(
        self, address: str, health_address: str, certificates: CertificateFiles | None
    ) -> None:
        credentials = grpc_credentials(certificates) if certificates else None
        self._add_ext_proc(self._server)
        await self.set_health(LIVENESS_NAMES, True)
        await self.set_health(READINESS_NAMES, False)
        _listen(self._server, address, credentials)
        _listen(self._health_server, health_address, None)
        for server in (self._server, self._health_server):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()

    async def listen_locally(self, path: Path) -> None:
        local_socket(path).close()  # gRPC would not say why it cannot bind.
        self._local_server = server = grpc.aio.server(options=SERVER_OPTIONS)
        self._add_ext_proc(server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        _listen(server, f"unix:{path}", None)
        await server.start()
        path.chmod(LOCAL_SOCKET_MODE)

    async def set_health(self, names: Iterable[str], serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in names:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def refuse_new_streams(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def stop(self) -> None:
        await self._server.stop(0)
        await self._health_server.stop(0)
        if self._local_server:
            await self._local_server.stop(0)

    def _add_ext_proc(self, server: grpc.aio.Server) -> None:
        for path, serve in ((f"/{SERVICE}/Process", self._process), (REPORT_PATH, self._report)):
            _, service, method = path.split("/")
            methods: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(serve)}
            handler = grpc.method_handlers_generic_handler(service, methods)
            server.add_generic_rpc_handlers([handler])

    async def _report(self, _messages: object, stream: Any) -> None:
        self._last_active_s = time.monotonic()
        try:
            while isinstance(message := await stream.read(), bytes):
                take_report(message)
        except Exception as error:
            await _fail(stream, error)

    async def _process(self, _messages: object, stream: Any) -> None:
        self.open_streams += 1
        try:
            await run_exchange(self._new_exchange(), self._new_handler(), stream.read, stream.write)
        except grpc.aio.InternalError:
            pass  # The proxy reset the stream under a write: its client has gone.
        except Exception as error:
            await _fail(stream, error)
        finally:
            self.open_streams -= 1
            self._last_active_s = time.monotonic()


async def _fail(stream: Any, error: Exception) -> None:
    """Ends a call. grpcio would log and send an error's message, which could quote a prompt."""
    if isinstance(error, grpc.aio.BaseError):
        raise error  # It is grpcio's own, as when the server stops.
    if isinstance(error, ProtocolError):
        _log.debug("ext-proc stream failed: %s", error)
        await stream.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    else:
        note_fault(error, "serving a gRPC call")
        await stream.abort(grpc.StatusCode.INTERNAL, "the picker failed")


def grpc_credentials(certificates: CertificateFiles) -> grpc.ServerCredentials:
    def configuration() -> grpc.ServerCertificateConfiguration:
        identity = certificates.current()
        pair = (identity.key, identity.chain)
        return grpc.ssl_server_certificate_configuration([pair], identity.client_authorities)

    asks_clients = certificates.current().client_authorities is not None
    return grpc.dynamic_ssl_server_credentials(configuration(), configuration, asks_clients)


def _listen(
    server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None
) -> None:
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            server.add_secure_port(address, credentials)
    except RuntimeError:
        raise InputError(f"cannot listen on {address}") from None
