"""How a running picker's CPU and memory grow with its pool, and with a prompt's length."""

from loadgen.bench.growth.cli import growth
