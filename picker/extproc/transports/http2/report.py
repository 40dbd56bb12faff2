"""The call that brings a report from our own Envoy."""

from picker.extproc.events import ProtocolError
from picker.extproc.reports import take_report
from picker.extproc.transports.http2.call import Call, Status


class ReportCall(Call):
    def message_received(self, message: bytes) -> None:
        try:
            take_report(message)
        except ProtocolError as error:
            self.fail(Status.INVALID_ARGUMENT, str(error))
        except Exception as error:
            self.fault(error)
