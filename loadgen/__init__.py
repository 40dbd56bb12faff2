"""The `picker-loadgen` command: simulated pods, a load client, the demo and benchmarks."""
