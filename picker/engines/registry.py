"""The table of engines, and how a pod's own is told from what the pod says."""

import re

from picker.engines.engine import Engine
from picker.engines.vllm import VLLM

ENGINES = {engine.name: engine for engine in (VLLM,)}
DEFAULT_ENGINE = VLLM  # For a pod that has not answered yet, or that names none of them.

_ALL = ENGINES.values()
OWN_PATHS = tuple(dict.fromkeys(path for engine in _ALL for path in engine.own_paths))
STEERING_FIELDS = tuple(dict.fromkeys(name for engine in _ALL for name in engine.steering_fields))
EXTRAS_FIELDS = tuple(dict.fromkeys(name for engine in _ALL for name in engine.extras_fields))
PRIORITY_HEADERS = tuple(engine.priority_header for engine in _ALL if engine.priority_header)

_OWNER = re.compile(rb'"owned_by"\s*:\s*"(\w{1,64})"')


def engine_of(models_page: bytes) -> Engine:
    """The engine that a /v1/models page names as the owner of its first model."""
    owner = _OWNER.search(models_page)
    return ENGINES.get(owner[1].decode() if owner else "", DEFAULT_ENGINE)
