"""What replicas tell each other, so that they route like one."""

from picker.replicas.replicas import PeerSettings, Replicas
