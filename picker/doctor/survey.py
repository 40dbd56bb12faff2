"""The survey of the pool: each pod's facts, from what the picker already knows."""

import time
from typing import Final

from picker.core import Pod, PodMetrics, Router, address_of
from picker.doctor.facts import EventsState, PodFacts, Tokens
from picker.doctor.tokens import TokenComparison
from picker.engines import ENGINES, Fleet, PodStatus
from picker.prompts import PromptReader

_MAX_MODELS: Final = 8  # The names shown for one pod.
_MAX_NAME_CHARS: Final = 128
_NOT_SCRAPED: Final = PodMetrics()


class Survey:
    """A collector of facts from the router, the fleet and the prompt reader. It asks no pod."""

    def __init__(self, router: Router, fleet: Fleet, reader: PromptReader) -> None:
        self._router = router
        self._fleet = fleet
        self._tokens = TokenComparison(reader)

    def take(self) -> list[tuple[Pod, PodStatus, PodFacts]]:
        statuses, tokens, now_s = self._fleet.status(), self._tokens.by_address(), time.monotonic()
        found = []
        for name, pod in self._router.pods.items():
            status = statuses[name]
            found.append((pod, status, _facts(pod, status, tokens.get(address_of(name)), now_s)))
        return found


def _facts(pod: Pod, status: PodStatus, tokens: Tokens | None, now_s: float) -> PodFacts:
    metrics, age_s = pod.metrics or _NOT_SCRAPED, pod.load.metrics_age_s(now_s)
    expected = ENGINES[status.engine].metric_names
    missing = (series for field, series in expected.items() if getattr(metrics, field) is None)
    return PodFacts(
        endpoint=pod.name,
        engine=status.engine,
        role=pod.role,
        models=tuple(map(plain_name, pod.models[:_MAX_MODELS])),
        unsupported_split=status.unsupported_split,
        metrics_fault=status.metrics_fault,
        models_fault=status.models_fault,
        metrics_age_s=None if age_s is None else round(age_s, 3),
        missing_metrics=() if age_s is None else tuple(missing),
        block_size=pod.cache.engine_block_size if pod.cache.hears_events else metrics.block_size,
        cache_tokens=metrics.cache_tokens,
        prefix_caching=metrics.prefix_caching,
        events=_events(status),
        events_fault=status.events_fault,
        refused_event_ports=status.refused_event_ports,
        replay=status.events_connected and status.can_replay,
        tokens=tokens,
        running=metrics.running,
        waiting=metrics.waiting,
        kv_usage=metrics.kv_usage,
    )


def _events(status: PodStatus) -> EventsState:
    if status.events_silent and not (status.events_fault or status.refused_event_ports):
        return "silent"
    if not status.events_connected:
        return "none"
    return "arriving" if status.event_batches else "connected"


def plain_name(name: str) -> str:
    """A pod chooses its models' names, and a terminal would obey an escape in one."""
    name = name[:_MAX_NAME_CHARS]
    return name if name.isprintable() else "".join(c if c.isprintable() else "?" for c in name)
