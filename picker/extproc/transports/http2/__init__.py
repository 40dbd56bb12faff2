"""A small HTTP/2 server that speaks only gRPC, and echoes a streamed chunk cheaply."""

from picker.extproc.transports.http2.service import BuiltinService
