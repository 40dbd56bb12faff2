from picker.extproc.transports.grpcio import SERVER_OPTIONS, grpc_credentials
from picker.extproc.transports.transport import new_transport
