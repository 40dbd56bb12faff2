"""Our reading of other routers' rules. For comparison only.

docs/simulator.md lists each rule, and where a choice was open it went in the other router's
favour. To add one, subclass `OtherRouter`, write its `_costs`, and give it a row in registry.py.
"""

from picker.analysis.sim.other_routers.registry import OTHER_ROUTERS
from picker.analysis.sim.other_routers.rules import PrefixHash
from picker.analysis.sim.other_routers.thunderagent import ThunderAgent
