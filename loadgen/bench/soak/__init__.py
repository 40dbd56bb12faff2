"""The picker's memory over a long run in which pods come and go."""

from loadgen.bench.soak.cli import soak
