"""The call that brings a report from our own Envoy."""

from picker.extproc.events import ProtocolError
from picker.extproc.reports import take_report
from picker.extproc.transports.http2.call import OK_TRAILERS, Call, CallError, Status, log_fault
from picker.extproc.transports.http2.stream import Stream


class ReportCall(Call):
    """Acts on a report where it is read. That waits for nothing, so the call has no task."""

    def __init__(self, stream: Stream, max_message_bytes: int, open_calls: set[Call]) -> None:
        super().__init__(stream, max_message_bytes)
        self._trailers = OK_TRAILERS
        self._open_calls = open_calls
        open_calls.add(self)

    def input_ended(self) -> None:
        super().input_ended()
        self._finish(self._trailers)

    def stream_closed(self) -> None:
        self._open_calls.discard(self)

    def _deliver(self, message: bytes | CallError) -> None:
        if isinstance(message, CallError):
            self._trailers = message.trailers()
            return
        try:
            take_report(message)
        except ProtocolError as error:
            self._reject(Status.INVALID_ARGUMENT, str(error))
        except Exception as error:
            log_fault(error)
            self._reject(Status.INTERNAL, "the picker failed")
