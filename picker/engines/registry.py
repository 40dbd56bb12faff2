"""The table of engines, and how a pod's own is told from what the pod says."""

import re

from picker.engines.engine import Engine
from picker.engines.sglang import SGLANG
from picker.engines.vllm import VLLM

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG)}
DEFAULT_ENGINE = VLLM  # For a pod that has not answered yet, or that names none of them.

_ALL = ENGINES.values()
OWN_PATHS = tuple(dict.fromkeys(path for engine in _ALL for path in engine.own_paths))
STEERING_FIELDS = tuple(dict.fromkeys(name for engine in _ALL for name in engine.steering_fields))
EXTRAS_FIELDS = tuple(dict.fromkeys(name for engine in _ALL for name in engine.extras_fields))
PRIORITY_HEADERS = tuple(engine.priority_header for engine in _ALL if engine.priority_header)
STEERING_HEADERS = tuple(name for engine in _ALL for name in engine.steering_headers)

_OWNER = re.compile(rb'"owned_by"\s*:\s*"(\w{1,64})"')


def engine_of(models_page: bytes) -> Engine:
    """The engine that a /v1/models page names as the owner of its first model."""
    owner = _OWNER.search(models_page)
    return ENGINES.get(owner[1].decode() if owner else "", DEFAULT_ENGINE)


def engine_of_metrics(page: bytes) -> Engine:
    """The engine whose series a /metrics page has. No API key closes that page."""
    found = (each for each in ENGINES.values() if b"\n" + each.metric_prefix.encode() in page)
    return next(found, DEFAULT_ENGINE)
