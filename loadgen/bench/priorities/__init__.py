"""High-priority latency and tenants' shares under overload."""

from loadgen.bench.priorities.cli import priorities
