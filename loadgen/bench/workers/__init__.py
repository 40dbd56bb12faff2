"""Two workers against one, and what killing a worker and restarting the service cost."""

from loadgen.bench.workers.cli import workers
