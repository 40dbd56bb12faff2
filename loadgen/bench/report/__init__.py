"""Time and memory of `picker report`, on logs that are made on a virtual clock."""

from loadgen.bench.report.cli import report
from loadgen.bench.report.log import VirtualLog, virtual_log
