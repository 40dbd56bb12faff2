"""gRPC's health service."""

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from picker.extproc.transports.http2.call import Call, Status
from picker.extproc.transports.http2.stream import Stream

MAX_REQUEST_BYTES = 4096

_NOT_A_CHECK = "the request is no health check"


class Health:
    """Whether each service is serving, and the calls that watch for a change."""

    def __init__(self) -> None:
        self.serving: dict[str, bool] = {}
        self.watchers: set[WatchCall] = set()

    def set(self, name: str, serving: bool) -> None:
        self.serving[name] = serving
        for watcher in list(self.watchers):
            watcher.send_any_change()


class CheckCall(Call):
    """Answers once with a service's status."""

    def __init__(self, stream: Stream, health: Health) -> None:
        super().__init__(stream, MAX_REQUEST_BYTES)
        self._health = health
        self._name: str | None = None  # Of the service that it asks about.

    def message_received(self, message: bytes) -> None:
        if self._name is None:
            try:
                self._name = str(HealthCheckRequest.FromString(message).service)
            except DecodeError:
                self.fail(Status.INTERNAL, _NOT_A_CHECK)
            else:
                self._serve()

    def messages_ended(self) -> None:
        if self._name is None:
            self.fail(Status.INTERNAL, _NOT_A_CHECK)

    def _serve(self) -> None:
        if self._name in self._health.serving:
            self.send(self._answer())
            self.finish()
        else:
            self.fail(Status.NOT_FOUND, "no such service")

    def _answer(self) -> bytes:
        statuses = {True: "SERVING", False: "NOT_SERVING", None: "SERVICE_UNKNOWN"}
        answer = HealthCheckResponse(status=statuses[self._health.serving.get(self._name or "")])
        return bytes(answer.SerializeToString())


class WatchCall(CheckCall):
    """Sends a service's status, and again at each change, until the client leaves."""

    _last_answer: bytes | None = None

    def send_any_change(self) -> None:
        if (answer := self._answer()) != self._last_answer and not self._is_finished:
            self._last_answer = answer
            self.send(answer)

    def stream_closed(self) -> None:
        super().stream_closed()
        self._health.watchers.discard(self)

    def _serve(self) -> None:
        self._health.watchers.add(self)
        self.send_any_change()
