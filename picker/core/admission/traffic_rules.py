"""What operators have said of requests: their priorities, and which model serves them."""

from collections.abc import Iterable, Mapping
from random import Random
from typing import Self

from msgspec import Struct


class RewriteRule(Struct, frozen=True):
    matches: tuple[str, ...]  # Model names; none means any.
    targets: tuple[str, ...]
    weights: tuple[int, ...]

    def draw(self, rng: Random) -> str:
        return rng.choices(self.targets, self.weights)[0]


class Rewrites(Struct, frozen=True):
    exact: Mapping[str, RewriteRule] = {}
    otherwise: RewriteRule | None = None

    @classmethod
    def of(cls, rules: Iterable[RewriteRule]) -> Self:
        """An exact match wins over a catch-all, and then the rule given first."""
        exact: dict[str, RewriteRule] = {}
        otherwise = None
        for rule in rules:
            for model in rule.matches:
                exact.setdefault(model, rule)
            if not rule.matches:
                otherwise = otherwise or rule
        return cls(exact, otherwise)

    def __bool__(self) -> bool:
        return bool(self.exact) or self.otherwise is not None

    def target(self, model: str, rng: Random) -> str:
        rule = self.exact.get(model, self.otherwise)
        return rule.draw(rng) if rule else model


class TrafficRules(Struct, frozen=True):
    priorities: Mapping[str, int] = {}  # By the objective's name.
    rewrites: Rewrites = Rewrites()
