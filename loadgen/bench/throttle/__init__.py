"""Waits and stalls behind a picker that has 5% of a core."""

from loadgen.bench.throttle.cli import throttle
