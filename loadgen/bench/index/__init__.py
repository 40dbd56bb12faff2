"""The prefix index's memory and pauses when full, and a pick's cost as the pool grows."""

from loadgen.bench.index.cli import index
