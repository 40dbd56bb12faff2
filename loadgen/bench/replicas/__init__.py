"""Several replicas against one, a roll of them, and the handover of an index."""

from loadgen.bench.replicas.cli import busy_plan, replicas
