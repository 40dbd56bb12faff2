"""gRPC's health service."""

import asyncio

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from picker.extproc.transports.http2.call import Call, CallError, Status
from picker.extproc.transports.http2.stream import Stream

MAX_REQUEST_BYTES = 4096


class Health:
    def __init__(self) -> None:
        self.serving: dict[str, bool] = {}
        self.changed = asyncio.Event()

    def set(self, name: str, serving: bool) -> None:
        self.serving[name] = serving
        self.changed.set()
        self.changed = asyncio.Event()


class CheckCall(Call):
    def __init__(self, stream: Stream, health: Health) -> None:
        super().__init__(stream, MAX_REQUEST_BYTES)
        self._health = health

    async def serve(self) -> None:
        name = await self._read_name()
        if name not in self._health.serving:
            raise CallError(Status.NOT_FOUND, "no such service")
        await self.write(self._answer(name))

    async def _read_name(self) -> str:
        try:
            if (message := await self.read()) is not None:
                return str(HealthCheckRequest.FromString(message).service)
        except DecodeError:
            pass
        raise CallError(Status.INTERNAL, "the request is no health check")

    def _answer(self, name: str) -> bytes:
        statuses = {True: "SERVING", False: "NOT_SERVING", None: "SERVICE_UNKNOWN"}
        answer = HealthCheckResponse(status=statuses[self._health.serving.get(name)])
        return bytes(answer.SerializeToString())


class WatchCall(CheckCall):
    async def serve(self) -> None:
        name, last = await self._read_name(), None
        while True:
            changed = self._health.changed
            if (answer := self._answer(name)) != last:
                await self.write(last := answer)
            await changed.wait()
