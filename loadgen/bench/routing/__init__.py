"""Hit rate and latency under the picker and under other projects' routers."""

from loadgen.bench.routing.cli import routing
from loadgen.bench.routing.trial import Measurement, Plan, measure
