"""The pool and its traffic by model, for the status page."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from msgspec import Struct

from picker.core import Pod
from picker.doctor.survey import plain_name
from picker.doctor.traffic import DECAY_S
from picker.records import DecisionRecord

MAX_MODELS: Final = 64  # Rows on /status. Requests for any other name share one more.


class ModelFacts(Struct, frozen=True):
    """One model or adapter, as /status shows it."""

    model: str | None  # None for all other names together.
    pods: int | None
    requests: int  # Through this replica, since it first checked the model.
    failed: int
    hit_rate: float | None  # Of the responses that gave cached tokens, over about a minute.


@dataclass(slots=True)
class _Tally:
    pods: int | None = None
    requests: int = 0
    failed: int = 0
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0


class ModelTraffic:
    """A tally for each model that a pod lists or has listed. A client's name never adds one."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}
        self._others = _Tally()
        self._checked_s = 0.0

    def count(self, record: DecisionRecord) -> None:
        if record.route == "no_body":
            return
        tally = self._tallies.get(record.model or "", self._others)
        tally.requests += 1
        tally.failed += (record.status or 0) >= 400 or bool(record.error)
        if record.cached_tokens is not None and record.prompt_tokens:
            tally.prompt_tokens += record.prompt_tokens
            tally.cached_tokens += min(record.cached_tokens, record.prompt_tokens)

    def update(self, pods: Iterable[Pod], now_s: float) -> None:
        """Past the bound, base models come before adapters, and those before models that left."""
        bases: Counter[str] = Counter()
        adapters: Counter[str] = Counter()
        for pod in pods:
            bases.update(pod.models)
            adapters.update(pod.adapters)
        names = dict.fromkeys([*sorted(bases), *sorted(adapters), *self._tallies])
        kept = list(names)[:MAX_MODELS]
        self._tallies = {name: self._tallies.get(name) or _Tally() for name in kept}
        for name, tally in self._tallies.items():
            tally.pods = bases[name] + adapters[name]
        share, self._checked_s = math.exp((self._checked_s - now_s) / DECAY_S), now_s
        for tally in (*self._tallies.values(), self._others):
            tally.prompt_tokens *= share
            tally.cached_tokens *= share

    def facts(self) -> list[ModelFacts]:
        named = [_facts(plain_name(name), tally) for name, tally in self._tallies.items()]
        return [*named, _facts(None, self._others)] if self._others.requests else named


def _facts(model: str | None, tally: _Tally) -> ModelFacts:
    is_known = tally.prompt_tokens >= 1
    hit_rate = round(tally.cached_tokens / tally.prompt_tokens, 4) if is_known else None
    return ModelFacts(model, tally.pods, tally.requests, tally.failed, hit_rate)
