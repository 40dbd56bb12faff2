"""CPU, added latency and memory of the picker and of other routers, in one run."""

from loadgen.bench.overhead.cli import overhead
from loadgen.bench.overhead.load import SETTLE_S, Meter, Prepared, open_client
from loadgen.bench.overhead.routers import GATEWAY, Running, running_contestant
from loadgen.bench.overhead.shapes import Shape
