from picker.discovery.endpoints import (
    HOST_AND_PORT,
    HOST_NAME,
    host_of,
    join_endpoint,
    parse_endpoints,
    read_endpoints_file,
    watch_endpoints_file,
)
from picker.discovery.pool import PoolMember
