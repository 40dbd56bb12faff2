"""Offline analysis. Each subpackage is its own front door, and uses only those listed above it.

    calculators  planning formulas, and what a pod's work costs
    traces       traffic, generated or read from a file
    sim          the router and modelled pods on a virtual clock
    report       what a decision log says, and replays of it
    explain      why one request hit or missed
    pages        the report and the calculators as HTML

Nothing is imported here, so that the server can use the calculators without loading the rest.
"""
