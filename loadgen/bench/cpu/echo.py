"""The yardstick: the least that a grpc.aio ext-proc service can do in full duplex.

Run as `python -m loadgen.bench.cpu.echo PORT POD…`. It sends requests to the pods in turn, reads
nothing and keeps nothing. Event loop, TLS and server options are the picker's own.
"""

import itertools
import sys
from typing import Any

import grpc
import uvloop

from picker.extproc import SERVICE, CertificateFiles, ProxyMessage, changed, echo, unchanged
from picker.extproc.transports.grpcio import SERVER_OPTIONS, grpc_credentials


async def _serve(port: str, pods: list[str]) -> None:
    routes = itertools.cycle([changed("request_headers", destination=pod) for pod in pods])
    response_headers = unchanged("response_headers")

    async def process(_messages: object, stream: Any) -> None:
        chunks = []
        while isinstance(raw := await stream.read(), bytes):
            message = ProxyMessage.FromString(raw)
            match message.WhichOneof("phase"):
                case "request_headers" if message.request_headers.end_of_stream:
                    await stream.write(next(routes))
                case "request_body":
                    chunks.append(message.request_body.body)
                    if message.request_body.end_of_stream:
                        await stream.write(next(routes))
                        for reply in echo("request_body", b"".join(chunks), ends=True):
                            await stream.write(reply)
                case "response_headers":
                    await stream.write(response_headers)
                case "response_body":
                    chunk = message.response_body
                    for reply in echo("response_body", chunk.body, ends=chunk.end_of_stream):
                        await stream.write(reply)

    server = grpc.aio.server(options=SERVER_OPTIONS)
    methods: dict[str, Any] = {"Process": grpc.stream_stream_rpc_method_handler(process)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_secure_port(f"127.0.0.1:{port}", grpc_credentials(CertificateFiles(None)))
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], sys.argv[2:]))
