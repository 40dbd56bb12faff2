"""The live estimate of what routing saves, made as each request ends.

fleet.py estimates the work that a request was spared. That goes into the decision log and into the
metrics of gauges.py, so `picker report` and the dashboards add up the same numbers.
"""

from picker.server.savings.gauges import LiveSavings
