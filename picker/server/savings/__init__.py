"""Gauges of what routing saves right now. `picker report` does this more exactly, from the log.

fleet.py estimates the work that one model's fleet was spared. gauges.py prices that work with the
report's own `replica_cost`, and exports it.
"""

from picker.server.savings.gauges import LiveSavings
