"""Our reading of other routers' rules. For comparison only.

docs/reference/simulator.md lists each rule. Where a choice was open, it went in the other router's
favour. The rules of SGLang, SMG, vllm-router and llm-d were checked against those programs' source.

To add one, subclass `OtherRouter`, write its `_costs`, and give it a row in registry.py.
"""

from picker.analysis.sim.other_routers.registry import OTHER_ROUTERS
from picker.analysis.sim.other_routers.rules import PrefixHash
from picker.analysis.sim.other_routers.thunderagent import ThunderAgent
