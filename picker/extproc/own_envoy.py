"""What passes between the picker and our own Envoy, and no gateway.

No response crosses the picker there, so that none ever waits for it. A script in Envoy reports each
response instead, in calls of its own, under a key that came with the pick.
"""

import msgspec
from google.protobuf.message import DecodeError

from picker.extproc import messages_pb2 as wire
from picker.extproc.events import Failure, ProtocolError, Report, ResponseStarted, Route
from picker.extproc.fields import integer
from picker.extproc.names import ATTEMPTS

MAX_WAIT_S = 3600  # The most time that the picker can ask for.
PROCESS_FIELDS: dict[str, str] = {}  # Sent with every pick. A worker names its cluster here.


def instructions(route: Route, path: str, report_key: bytes) -> dict[str, str]:
    """The metadata that Envoy's clusters and scripts read."""
    # A lone pod is tried twice, since it may just have closed an idle connection.
    pods = (route.endpoint, *(route.runners_up or [route.endpoint]))
    fields = dict(zip(ATTEMPTS, pods, strict=False), key=report_key.decode(), **PROCESS_FIELDS)
    api = path.partition("?")[0].removeprefix("/v1").removeprefix("/").partition("/")[0]
    fields["shape"] = api if api in ("responses", "messages", "generate") else "stream"
    if route.renamed:
        asked, served = (msgspec.json.encode(name).decode() for name in route.renamed)
        fields |= {"asked": asked, "served": served}
    return fields | route.debug_headers if route.debug_headers else fields


def read_report(message: bytes) -> Report:
    try:
        report = wire.Report.FromString(message)
    except DecodeError:
        raise ProtocolError("the report is not valid protobuf") from None
    started = None
    if report.status:
        headers = {
            "content-type": report.content_type.decode("latin-1"),
            "content-encoding": report.content_encoding.decode("latin-1"),
        }
        pod, _, details = report.upstream.decode("latin-1").partition(" ")
        status = integer(report.status.decode("latin-1"))
        started = ResponseStarted(status, headers, pod if ":" in pod else None, _failure(details))
    return Report(report.key, started, report.excerpt, report.last)


def _failure(details: str) -> Failure | None:
    """Reads Envoy's response code details."""
    if not details.startswith("upstream_reset_before_response_started"):
        return None
    unreachable = "connection_failure" in details or "connection_timeout" in details
    return "pod_unreachable" if unreachable else "pod_reset"
