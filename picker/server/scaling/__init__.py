"""`picker_desired_replicas`: the pods that each model needs to hold its latency targets.

Start at planner.py. It takes the load from the pods' own counters (activity.py), learns what a step
costs (step_cost.py) and what a smaller cache would miss (reuse.py), and asks sizing.py for the
fewest pods. None of those has a clock or I/O, so a benchmark drives them too. gauge.py connects
them to the live service.
"""

from picker.server.scaling.activity import TICK_S
from picker.server.scaling.gauge import DesiredReplicas
from picker.server.scaling.planner import Planner
from picker.server.scaling.reuse import KEY_TOKENS
from picker.server.scaling.sizing import Targets
