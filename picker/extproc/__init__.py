"""Envoy's external-processing protocol, by which a proxy asks the picker where a request goes.

`handler.py` drives one stream: `exchange.py` turns its messages into events, with no I/O, and a
`RequestHandler` answers them. `transports` carries the streams over gRPC.
"""

from picker.extproc.budget import BodyBudget
from picker.extproc.events import (
    Document,
    OwnAnswer,
    Refusal,
    RequestRead,
    RequestTooLarge,
    ResponseStarted,
    Route,
)
from picker.extproc.exchange import Exchange
from picker.extproc.fields import integer, signed_integer
from picker.extproc.messages_pb2 import ProxyMessage
from picker.extproc.names import (
    ATTEMPTS,
    CLIENT,
    DEBUG_ENDPOINT,
    DEBUG_HEADERS,
    DESTINATION,
    DROPPED_REASON,
    FAIL_CLOSED_ROUTE,
    FAIL_OPEN_ROUTE,
    GATEWAY_HEADERS,
    OBJECTIVE_HEADERS,
    OWN_ENVOY_HEALTH,
    OWN_NAMESPACE,
    PREFILLER,
    RANK,
    REPORT_PATH,
    REQUEST_ID,
    REWRITE_HEADERS,
    ROUTE_NAME,
    ROUTING_HEADERS,
    SERVICE,
    TENANT_HEADERS,
    UPSTREAM_ADDRESS,
    first_of,
)
from picker.extproc.own_envoy import MAX_WAIT_S, PROCESS_FIELDS
from picker.extproc.replies import changed, echo, unchanged
from picker.extproc.tls import CertificateFiles, read_pair
from picker.extproc.watching import WatchingExchange
