"""The gRPC servers that carry ext-proc: our own small one, and grpcio as the reference."""

from picker.extproc.transports.choice import new_transport
from picker.extproc.transports.transport import READINESS_NAMES, Transport
