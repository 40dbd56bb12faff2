"""The choice between the two transports."""

from collections.abc import Callable

from picker.extproc.exchange import Exchange
from picker.extproc.handler import RequestHandler
from picker.extproc.transports.transport import Transport


def new_transport(
    name: str,
    new_exchange: Callable[[], Exchange],
    new_handler: Callable[[], RequestHandler],
    max_body_bytes: int,
) -> Transport:
    """Imports only the one chosen: grpcio brings its own threads and memory."""
    if name == "grpcio":
        from picker.extproc.transports.grpcio import GrpcService

        return GrpcService(new_exchange, new_handler)
    from picker.extproc.transports.http2 import BuiltinService

    return BuiltinService(new_exchange, new_handler, max_body_bytes)
