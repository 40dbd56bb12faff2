"""The reference transport, on grpcio. A package of its own, so that it loads only if chosen."""

from picker.extproc.transports.grpcio.service import SERVER_OPTIONS, GrpcService, grpc_credentials
