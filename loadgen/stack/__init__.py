"""Pods, pickers and Envoys as child processes on free loopback ports, and what they use.

The demo and every benchmark build on it:

    with running_stack(pods=4, pod_flags=["--time-scale=10"]) as (pods, picker):
        ...  # picker.url, picker.metrics_url, picker.log_dir, picker.pid, pods.endpoints
"""

from loadgen.stack.envoy import Gateway, running_envoy, running_gateway
from loadgen.stack.pickers import (
    ReplicaSlots,
    Slot,
    running_behind_gateway,
    running_picker,
    running_stack,
)
from loadgen.stack.pods import Pods, running_pods, scaled_pod_flags
from loadgen.stack.processes import (
    HOST,
    free_ports,
    http_status,
    running_module,
    running_program,
    scratch_folder,
    wait_until,
)
from loadgen.stack.usage import (
    THROTTLED_CORES,
    cpu_s,
    family,
    heap_mib,
    own_cpu_s,
    peak_memory_mib,
    process_cpu_s,
    require_linux,
    throttled,
)

__all__ = [
    "HOST",
    "THROTTLED_CORES",
    "Gateway",
    "Pods",
    "ReplicaSlots",
    "Slot",
    "cpu_s",
    "family",
    "free_ports",
    "heap_mib",
    "http_status",
    "own_cpu_s",
    "peak_memory_mib",
    "process_cpu_s",
    "require_linux",
    "running_behind_gateway",
    "running_envoy",
    "running_gateway",
    "running_module",
    "running_picker",
    "running_pods",
    "running_program",
    "running_stack",
    "scaled_pod_flags",
    "scratch_folder",
    "throttled",
    "wait_until",
]
