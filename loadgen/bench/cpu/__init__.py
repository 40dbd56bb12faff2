"""The picker's CPU time per request, beside that of a bare ext-proc echo."""

from loadgen.bench.cpu.cli import cpu
