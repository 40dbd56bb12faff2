"""`picker affinity`."""

from pathlib import Path

import click

from picker.analysis.calculators import (
    COUNT,
    NOT_NEGATIVE,
    PUBLISHED_RUN,
    SHARE,
    Affinity,
    Assumptions,
    edited,
    estimate_affinity,
    percent,
    times,
)
from picker.cli.analysis.calculator import assumed, check_model, measure, show
from picker.cli.analysis.tables import table
from picker.cli.help import Command
from picker.cli.options import (
    ASSUMPTIONS_SECTION,
    PATH,
    Shortcut,
    assumption_options,
    number_option,
)
from picker.cli.output import json_option
from picker.errors import InputError

_USED = (
    *("cache_tokens", "prefixes", "popularity_skew"),
    *("output_tokens", "prefill_tokens_per_s", "decode_tokens_per_s"),
)


@click.command(
    cls=Command,
    example="picker affinity --pods 7 --shared-tokens 3000 --unique-tokens 50\n"
    "picker affinity --log log",
    sections={
        "Your traffic": "--pods --shared-tokens --unique-tokens --hit-before --hit-after",
        "Measuring it": "--log --model",
        "Common assumptions": "--cache-tokens --prefixes --output-tokens",
        **ASSUMPTIONS_SECTION,
    },
)
@number_option("--pods", COUNT, "Pods behind the balancer.")
@number_option("--shared-tokens", NOT_NEGATIVE, "Leading tokens that other prompts have too.")
@number_option("--unique-tokens", NOT_NEGATIVE, "The rest of a prompt.")
@number_option("--hit-before", SHARE, "Hit rate without cache-aware routing, from 0 to 1.")
@number_option("--hit-after", SHARE, "Hit rate with it.")
@click.option("--log", "log_dir", type=PATH, help="A decision log, for whatever is not given.")
@click.option("--model", help="Which of the log's models.  [default: the busiest]")
@json_option
@assumption_options(
    Shortcut("--cache-tokens", "cache_tokens", "Tokens that one pod can cache."),
    Shortcut("--prefixes", "prefixes", "Distinct shared prefixes in use."),
    Shortcut("--output-tokens", "output_tokens", "Tokens in an answer."),
)
def affinity(
    pods: float | None,
    shared_tokens: float | None,
    unique_tokens: float | None,
    hit_before: float | None,
    hit_after: float | None,
    log_dir: Path | None,
    model: str | None,
    as_json: bool,
    assumptions: Assumptions,
) -> None:
    """Estimate what sending each prefix back to its pod is worth."""
    source = "given" if hit_before is not None else "modelled"
    measured: dict[str, str] = {}
    check_model(model, log_dir)
    if log_dir:
        log = measure(log_dir, assumptions, replay=hit_before is None, model=model)
        pods = pods or log.pods
        shared_tokens = log.shared_tokens if shared_tokens is None else shared_tokens
        unique_tokens = log.unique_tokens if unique_tokens is None else unique_tokens
        if hit_before is hit_after is None and None not in (log.hit_before, log.hit_after):
            hit_before, hit_after = log.hit_before, log.hit_after
            source = "measured → forecast" if log.is_forecast else "simulated → measured"
        # The log replaces defaults, and never a value that the user set.
        for name in ("cache_tokens", "output_tokens"):
            if getattr(log, name) and name not in assumptions.stated:
                measured[name] = str(getattr(log, name))
        assumptions = edited(assumptions, measured)
    result = estimate_affinity(
        pods=_require(pods, "--pods", log_dir),
        shared_tokens=_require(shared_tokens, "--shared-tokens", log_dir),
        unique_tokens=_require(unique_tokens, "--unique-tokens", log_dir),
        hit_before=hit_before,
        hit_after=hit_after,
        assumptions=assumptions,
    )
    headline = (
        f"Shared share: {percent(result.shared_share)} of each prompt.\nRandom routing returns "
        f"to the pod that last served a prefix {percent(result.random_return_chance)} of the time."
    )
    answers = (
        ("End to end", f"{times(result.end_to_end_multiplier)} as fast, leaving queues aside."),
        (
            "Leading tokens to read",
            f"{result.leading_tokens_to_read:,} on average; picker reads them all.",
        ),
        ("Is trimming better?", result.trimming),
    )
    parts = (
        result.warning,
        table(("Hit rate", "Before", "With affinity", "Misses cut by"), _hit_rows(result, source)),
        table(("At the first row's rates", ""), answers, figures=False),
        "For comparison: " + " ".join(PUBLISHED_RUN[:4]),
    )
    show(result, as_json, headline, parts, assumed(assumptions, *_USED), measured)


def _require(value: float | None, flag: str, log_dir: Path | None) -> float:
    if value is None:
        cause = f"; the log in {log_dir} cannot tell" if log_dir else ", or a log with --log"
        raise InputError(f"give {flag}{cause}")
    return value


def _hit_rows(result: Affinity, source: str) -> list[tuple[str, ...]]:
    model = result.modelled
    rates = (model.random_hit_rate, model.affinity_hit_rate, model.miss_cut)
    rows = [("Modelled from cache size", *map(percent, rates))]
    if result.miss_cut is not None:
        rates = (result.hit_before, result.hit_after, result.miss_cut)
        rows.insert(0, (source.capitalize(), *map(percent, rates)))
    return rows
