"""."""

from picker.analysis.sim.other_routers.rules import OTHER_ROUTERS, PrefixHash

__all__ = ["OTHER_ROUTERS", "PrefixHash"]
