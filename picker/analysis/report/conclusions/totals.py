"""The figures of a log of several models, added up from each model's own."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from picker.analysis.report.schema import Forecast, Group, HitRate, Report, Savings

_Number = TypeVar("_Number", int, float)
_ADDED = (
    *("prefill_tokens_avoided", "replicas_not_bought"),
    *("replicas_freed", "replicas_freed_low", "replicas_freed_high"),
)


def known_sum(values: Iterable[_Number | None]) -> _Number | None:
    """The sum of those that are known; None if none is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def whole_sum(parts: Iterable[tuple[int | None, float | None]]) -> float | None:
    """The sum of each pair's second. None if a fleet saved something, the first, and lacks it."""
    pairs = list(parts)
    if any(saved and value is None for saved, value in pairs):
        return None
    return known_sum(value for _, value in pairs)


def with_totals(report: Report) -> Report:
    models, tokens = report.models, report.traffic.prompt_tokens
    rates = _with_baseline(
        report.hit_rate, tokens, [(m.hit_rate, m.traffic.prompt_tokens) for m in models]
    )
    fleet = replace(
        report.fleet,
        pods_at_start=known_sum(each.fleet.pods_at_start for each in models),
        pods_at_end=known_sum(each.fleet.pods_at_end for each in report.running_models),
    )
    # A pod that went from one model to another was not removed, nor was a model that was dropped.
    removed = known_sum(each.savings.replicas_removed for each in models)
    if removed is not None and fleet.removed is not None:
        removed = min(removed, fleet.removed)
    savings = _added(report.shares(of_forecast=False))
    return replace(
        report,
        hit_rate=rates,
        fleet=fleet,
        findings=[replace(one, model=each.model) for each in models for one in each.findings],
        savings=replace(savings.between(rates.baseline, rates.logged), replicas_removed=removed),
        forecast=_forecast(report),
        groups=_groups(report),
    )


def _added(shares: list[tuple[Report, Savings]]) -> Savings:
    parts = [savings for _, savings in shares]
    sums = {name: known_sum(getattr(each, name) for each in parts) for name in _ADDED}
    prefill_s = whole_sum((each.prefill_tokens_avoided, each.prefill_s_avoided) for each in parts)
    # The models' factors are weighed by their work, which takes knowing each one's speed.
    work_s = whole_sum((each.prefill_tokens_avoided, each.baseline_work_s) for each in parts)
    avoided_s = sum((each.factor or 0) * (each.baseline_work_s or 0) for each in parts)
    factor = avoided_s / work_s if work_s else None
    return Savings(**sums, prefill_s_avoided=prefill_s, baseline_work_s=work_s, factor=factor)


def _forecast(report: Report) -> Forecast | None:
    promising = [(each, each.forecast) for each in report.running_models if each.forecast]
    if not promising:
        return None
    gained = sum(
        (forecast.hit_rate - each.hit_rate.logged) * each.traffic.prompt_tokens
        for each, forecast in promising
        if forecast.hit_rate is not None and each.hit_rate.logged is not None
    )
    hit_rate = report.hit_rate.less(-gained / max(1, report.traffic.prompt_tokens))
    pods = [each.forecast.pods if each.forecast else None for each in report.running_models]
    return Forecast(
        hit_rate=hit_rate,
        pods=None if None in pods else known_sum(pods),
        hit_rate_on_fewest=None,
        savings=_added(report.shares(of_forecast=True)).between(report.hit_rate.logged, hit_rate),
    )


def _groups(report: Report) -> list[Group]:
    parts: defaultdict[str | None, list[Group]] = defaultdict(list)
    for model in report.models:
        for group in model.groups:
            parts[group.name].append(group)
    return [
        replace(
            group,
            hit_rate=_with_baseline(
                group.hit_rate,
                group.prompt_tokens,
                [(part.hit_rate, part.prompt_tokens) for part in parts[group.name]],
            ),
            factor=parts[group.name][0].factor if len(parts[group.name]) == 1 else None,
        )
        for group in report.groups
    ]


def _with_baseline(whole: HitRate, tokens: int, parts: list[tuple[HitRate, int]]) -> HitRate:
    """A part that was not replayed counts as having gained nothing."""
    if len(parts) == 1 and parts[0][1] == tokens:
        return replace(whole, baseline=parts[0][0].baseline)
    gained = known_sum(
        (rates.logged - rates.baseline) * part_tokens
        for rates, part_tokens in parts
        if rates.logged is not None and rates.baseline is not None
    )
    return replace(whole, baseline=None if gained is None else whole.less(gained / max(1, tokens)))
