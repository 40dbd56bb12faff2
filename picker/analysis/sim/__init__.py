"""The simulator: a balancer in front of modelled vLLM pods, on a virtual clock.

Start at simulation.py, which makes one run, and engine.py, which is one pod. scenario.py turns
the user's flags into traffic and pods; search.py, comparison.py and sweeps.py make many runs.
"""

from picker.analysis.sim.balancer import Arrival, Balancer
from picker.analysis.sim.block_pool import Block
from picker.analysis.sim.comparison import (
    COMPARED_POLICIES,
    SEEDS,
    compare_goodputs,
    compare_policies,
)
from picker.analysis.sim.engine import Cleared, Engine, Job, Removed, Stored, TooLargeError
from picker.analysis.sim.fit import fit_profile
from picker.analysis.sim.metered_pod import MeteredPod
from picker.analysis.sim.results import (
    DEFAULT_TPOT_SLO_S,
    P99_FACTOR,
    Delivery,
    Served,
    Summary,
    Target,
    delivery,
    queue_grows,
    summarise,
)
from picker.analysis.sim.scenario import RATE_OR_CONCURRENCY, Description, Scenario, build_scenario
from picker.analysis.sim.search import MAX_PODS
from picker.analysis.sim.setup import POLICY_NAMES, Setup, ignored_setting_notes
from picker.analysis.sim.simulation import simulate
from picker.analysis.sim.sweeps import SWEEPS, sweep_setting
