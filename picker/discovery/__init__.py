"""Who is in the pool: a `PoolMember` for each `ip:port`.

endpoints.py reads a list or a file, and host_names.py follows the names in it. `kubernetes` watches
the API server, and is imported by its own name so that a static pool does not load it.
"""

from picker.discovery.endpoints import (
    HOST_AND_PORT,
    HOST_NAME,
    host_of,
    join_endpoint,
    parse_endpoints,
    read_endpoints_file,
    watch_endpoints_file,
)
from picker.discovery.host_names import START_UP_WAIT_S, NamedPool
from picker.discovery.pool import PoolMember
