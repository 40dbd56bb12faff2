"""Runs the smaller fleet that a report forecasts, to see whether the forecast holds."""

from loadgen.bench.forecast.cli import forecast
