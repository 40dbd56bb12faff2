"""The picker's Prometheus metrics and its traces."""

from picker.server.metrics.counters import Metrics, StateCollector
from picker.server.metrics.live_savings import LiveSavings
from picker.server.metrics.llm_d import LlmdCollector
from picker.server.metrics.page import render_page
from picker.server.metrics.tracing import Tracer
