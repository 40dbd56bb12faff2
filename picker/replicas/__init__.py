"""What replicas tell each other, so that they route like one.

Start with replicas.py. Peers (addresses.py, kubernetes.py) are joined by a mesh of TLS links, which
carry reservations as they change, and snapshots of the index for a replica that has just started.
"""

from picker.replicas.doors import pass_to_worker
from picker.replicas.replicas import PeerSettings, Replicas
