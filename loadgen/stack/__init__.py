"""Pods, pickers and Envoys as child processes on free loopback ports, and what they use.

The demo and every benchmark build on it:

    with running_stack(pods=4, pod_flags=["--time-scale=10"]) as (pods, picker):
        ...  # picker.url, picker.metrics_url, picker.log_dir, picker.pid, pods.endpoints
"""

from loadgen.stack.envoy import Gateway, running_bare_envoy, running_envoy, running_gateway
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
    running_together,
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
    picking_pids,
    process_cpu_s,
    require_linux,
    throttled,
)
