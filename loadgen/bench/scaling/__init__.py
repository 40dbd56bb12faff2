"""Follows `picker_desired_replicas` through a simulated day, and compares that with hindsight."""

from loadgen.bench.scaling.cli import scaling
