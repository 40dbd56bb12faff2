"""One setting changed step by step, on the same requests."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from picker.analysis.sim.charts import Axis, Panel, Point, line_chart, percent
from picker.analysis.sim.results import NOTHING_FITS, P99_FACTOR, Target
from picker.analysis.sim.scenario import Description, build_scenario
from picker.analysis.sim.search import MAX_PODS
from picker.analysis.sim.setup import OnStep, Setup, ignored_setting_notes
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces import Segment, Workload
from picker.errors import InputError

_MAX_STEPS = 12
_LOG_AXIS_RATIO = 20


@dataclass(frozen=True, slots=True)
class Sweep:
    title: str
    axis: Axis
    policies: tuple[str, ...]
    default_values: Callable[[Workload], Sequence[float]]
    apply: Callable[[Workload, Setup, float], tuple[Workload, Setup]]
    figures: tuple[str, ...]  # the fields of a summary that its chart shows
    lowest: float = 1
    highest: float = 1 << 40
    whole_numbers: bool = True


def trimmed(workload: Workload, share: float) -> Workload:
    """Cuts this share out of all content that more than one prompt holds."""
    longest: dict[int, int] = {}
    shared: dict[int, int] = {}  # the second longest use
    for request in workload.requests:
        for content, tokens in request.segments:
            shorter, longest[content] = sorted((tokens, longest.get(content, 0)))
            shared[content] = max(shorter, shared.get(content, 0))

    def cut(segment: Segment) -> Segment:
        lost = round(share * min(segment.tokens, shared[segment.id]))
        return Segment(segment.id, max(1, segment.tokens - lost))

    requests = [
        each._replace(segments=tuple(map(cut, each.segments))) for each in workload.requests
    ]
    return replace(workload, requests=requests)


def _prefix_lengths(workload: Workload) -> list[int]:
    longest = max(request.prompt_tokens for request in workload.requests)
    first = max(256, workload.block_size).bit_length() - 1
    return [1 << power for power in range(first, max(first, (longest - 1).bit_length()) + 1)]


def _fleet_sizes(workload: Workload) -> range:
    most = min(MAX_PODS, 2 * len(workload.pods))
    step = -(-most // _MAX_STEPS)
    return range(step, most + 1, step)


SWEEPS = {
    "overload-threshold": Sweep(
        "What the overload threshold trades",
        Axis("overload threshold, requests", log=True),
        ("cost", "prefix-hash"),
        lambda _: (4, 8, 12, 16, 24, 32, 48, 64, 128, 256),
        lambda workload, setup, value: (workload, replace(setup, overload_threshold=int(value))),
        ("hit_rate", "ttft_p99_s", "tpot_p90_s"),
    ),
    "max-prefix-tokens": Sweep(
        "How many leading tokens are worth reading",
        Axis("tokens read", lambda n: f"{n / 1024:.3g}K" if n >= 1024 else f"{n:g}", log=True),
        ("cost",),
        _prefix_lengths,
        lambda workload, setup, value: (workload, replace(setup, max_prefix_tokens=int(value))),
        ("hit_rate", "ttft_p90_s", "e2e_p50_s"),
    ),
    "pods": Sweep(
        "The same traffic on fleets of each size",
        Axis("pods"),
        ("cost", "round-robin"),
        _fleet_sizes,
        lambda workload, setup, value: (workload.on_pods(int(value)), setup),
        ("hit_rate", "ttft_p90_s", "tpot_p90_s"),
        highest=MAX_PODS,
    ),
    "trim": Sweep(
        "Trimming the shared prefix, against routing to it",
        Axis("shared prefix cut by", percent),
        ("cost", "round-robin"),
        lambda _: (0, 0.25, 0.5, 0.75, 0.9),
        lambda workload, setup, value: (trimmed(workload, value), setup),
        ("ttft_p50_s", "ttft_p90_s", "e2e_p50_s"),
        lowest=0,
        highest=1,
        whole_numbers=False,
    ),
}

_AXES = {
    "delivered_rps": Axis("Turns a second"),
    "hit_rate": Axis("Hit rate", percent),
    "ttft_p50_s": Axis("Median time to first token, s", log=True),
    "ttft_p90_s": Axis("P90 time to first token, s", log=True),
    "ttft_p99_s": Axis("P99 time to first token, s", log=True),
    "tpot_p90_s": Axis("P90 time per output token, ms", lambda s: f"{s * 1000:g}", log=True),
    "e2e_p50_s": Axis("Median end-to-end time, s", log=True),
}


def sweep_setting(
    what: str, listed: str | None, wanted: Description, setups: Sequence[Setup], on_step: OnStep
) -> tuple[dict[str, Any], str]:
    """Runs one of `SWEEPS` at the listed values. Gives what `--json` prints, and an SVG chart."""
    sweep = SWEEPS[what]
    given = _parse_values(listed, sweep) if listed else None
    notes = ignored_setting_notes(what, [setup.policy for setup in setups])
    scenario = build_scenario(wanted)
    workload, target = scenario.workload, scenario.target
    notes += scenario.notes + workload.delivery_notes(scenario.rate_rps)
    values = given or sweep.default_values(workload)
    steps, any_served = [], False
    refusals: dict[float, list[str]] = {}
    for setup, value in product(setups, values):
        on_step(f"{setup.policy} at {value:g}", len(setups) * len(values))
        run = simulate(*sweep.apply(workload, setup.on(scenario.profile, target), value))
        steps.append({"policy": setup.policy, "value": value, **run.figures(workload, target)})
        any_served |= bool(run.served)
        refusals[value] = run.refusal_notes()
    if not any_served:
        raise InputError(NOTHING_FITS)
    if all(each == refusals[values[0]] for each in refusals.values()):
        notes += refusals[values[0]]
    else:  # trimming lets more requests fit
        notes += [f"at {value:g}, {note}" for value, each in refusals.items() for note in each]
    setting = scenario.caption(with_pods=what != "pods")
    result = {
        "setting": setting,
        "concurrency": wanted.concurrency,
        "delivered_rps": workload.delivered_rps,
        "target": asdict(target),
        "steps": steps,
        "notes": notes,
    }
    return result, _chart(sweep, steps, target, setting, closed=bool(wanted.concurrency))


def _parse_values(text: str, sweep: Sweep) -> list[float]:
    try:
        values = sorted({(int if sweep.whole_numbers else float)(each) for each in text.split(",")})
    except ValueError:
        values = []
    if not values or not all(sweep.lowest <= value <= sweep.highest for value in values):
        numbers = "whole numbers" if sweep.whole_numbers else "numbers"
        raise InputError(f"--values takes {numbers} from {sweep.lowest} to {sweep.highest}")
    return values


def _chart(
    sweep: Sweep, steps: list[dict[str, Any]], target: Target, setting: str, *, closed: bool
) -> str:
    limits = {
        "ttft_p90_s": target.ttft_s,
        "ttft_p99_s": P99_FACTOR * target.ttft_s,
        "tpot_p90_s": target.tpot_s,
    }
    panels = []
    for figure in ("delivered_rps", *sweep.figures[:2]) if closed else sweep.figures:
        series: dict[str, list[Point]] = {}
        for step in steps:
            value = step[figure]
            if value is not None and (value > 0 or not _AXES[figure].log):
                point = Point(step["value"], value, hollow=not step["holds_target"])
                series.setdefault(step["policy"], []).append(point)
        values = [point.y for points in series.values() for point in points]
        wide = bool(values) and max(values) > _LOG_AXIS_RATIO * min(values)
        axis = _AXES[figure]._replace(log=_AXES[figure].log and wide)
        panels.append(Panel(axis, series, limits.get(figure)))
    caption = (
        f"Simulated: {setting}. Dashes mark the target; a hollow point misses some part of it."
    )
    return line_chart(sweep.title, caption, sweep.axis, panels)
