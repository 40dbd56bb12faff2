"""The three sentences that open a report: what happened, what it was worth, what to do next."""

from collections.abc import Callable

from picker.analysis.calculators import (
    DAY_S,
    counted,
    covers_a_day,
    number,
    percent,
    price,
    seconds,
    usd,
)
from picker.analysis.report.schema import (
    MIN_REQUESTS,
    NOISE_FACTOR,
    Finding,
    Report,
    Savings,
    Summary,
)

_NAMED_PODS = 3
_PACEABLE_GROWTH = 1.5  # Where the fleet has to grow by more, that comes before pacing.


def summarise(report: Report) -> Summary:
    return Summary(happened=_happened(report), worth=_worth(report), next_step=_next_step(report))


def _happened(report: Report) -> str:
    rates, served, span_s = report.hit_rate, report.outcomes.served, report.end - report.start
    requests = counted(report.requests, "request")
    if served < report.requests:
        requests = f"{served:,} of {requests}"
    if report.models:
        requests += f" for {len(report.models)} models"
    text = f"In {seconds(span_s)}, the fleet" if span_s >= 1 else "The fleet"
    text += f" served {requests}"
    if rates.measured is None:
        return f"{text}, and reported no cache hits to measure."
    text += f", and {percent(rates.measured)} of prompt tokens came from the cache"
    if served < MIN_REQUESTS:
        return f"{text}."
    if report.forecast and report.forecast.hit_rate is not None:
        return f"{text}, against a forecast {percent(report.forecast.hit_rate)} with routing."
    if rates.baseline is not None:
        return f"{text}, against a simulated {percent(rates.baseline)} under {report.baseline}."
    return f"{text}."


def _worth(report: Report) -> str:
    savings, is_forecast = report.outlook, report.forecast is not None
    if report.outcomes.served < MIN_REQUESTS:
        return "That is too few requests to say what routing is worth."
    if savings.factor is not None:
        is_gain, amount = savings.factor >= 0, f"{percent(abs(savings.factor))} of the work"
    elif (tokens := savings.prefill_tokens_avoided) is not None:
        is_gain, amount = tokens >= 0, f"the work of reading {counted(abs(tokens), 'prompt token')}"
    else:
        cause = f", because {_cause(savings.caveat)}" if savings.caveat else ""
        return f"This log cannot say what routing is worth{cause}."
    if is_forecast:
        text = f"Nothing has been saved yet; routing would {'avoid' if is_gain else 'add'} {amount}"
    else:
        text = f"By simulation, routing {'avoided' if is_gain else 'added'} {amount}"
    if savings.replicas_freed is None:
        return f"{text}, though this log cannot tell whether that frees a replica."
    if not savings.replicas_freed and savings.caveat:
        return f"{text}, but no replica is put down to it, because {_cause(savings.caveat)}."
    if not savings.replicas_freed:
        return f"{text}, which frees no whole replica."
    verb = "would free" if is_forecast else "frees"
    saved = f"{text}, which {verb} {counted(savings.replicas_freed, 'replica')}"
    if savings.replicas_not_bought:
        saved += f" ({savings.replicas_not_bought:,} of them never bought)"
    return f"{saved}{_in_money_or_hours(report, savings)}."


def _in_money_or_hours(report: Report, savings: Savings) -> str:
    """The freed replicas in the most telling unit whose inputs are known."""
    hourly_usd = report.pricing.replica_hourly_usd
    inputs = f"at {price(hourly_usd)} a replica-hour" if hourly_usd else "at the prices below"
    inputs += ", after the router’s own cost"
    if savings.annual_savings_usd is not None:
        return f", worth {usd(savings.annual_savings_usd)} a year {inputs}"
    if savings.hourly_savings_usd is not None:
        return f" at this log’s peak, worth {price(savings.hourly_savings_usd)} an hour {inputs}"
    if savings.annual_gpu_hours:
        return f", or {number(savings.annual_gpu_hours)} GPU-hours a year"
    if savings.annual_replica_hours:
        return f", or {number(savings.annual_replica_hours)} replica-hours a year"
    if savings.gpus_freed:
        return f" at this log’s peak, or {counted(savings.gpus_freed, 'GPU-hour')} every hour"
    return " at this log’s peak"


def _cause(caveat: str) -> str:
    """A caveat without the remedy that follows its semicolon."""
    return caveat.partition("; ")[0]


def _next_step(report: Report) -> str:
    """The most pressing advice for any of the fleets."""
    fleets = report.running_models or [report]
    fleets = [each for each in fleets if each.outcomes.served >= MIN_REQUESTS] or fleets
    for advise in _ADVICE:
        for fleet in fleets:
            if advice := advise(fleet):
                return f"For `{fleet.model}`, {_lower(advice)}" if report.models else advice
    return "Keep today’s fleet, as no smaller one is shown to hold the latency target."


def _switch_caching_on(report: Report) -> str | None:
    return next((_as_advice(f) for f in report.findings if f.cause == "prefix_caching_off"), None)


def _log_more_requests(report: Report) -> str | None:
    if report.outcomes.served >= MIN_REQUESTS:
        return None
    return (
        f"Log at least {MIN_REQUESTS} served requests for a first estimate, and a whole day for a "
        "yearly figure."
    )


def _size_the_shared_pods(report: Report) -> str | None:
    if not report.shares_pods_with:
        return None
    return (
        f"Leave out --model before you resize anything, because these pods also serve "
        f"`{report.shares_pods_with[0]}`."
    )


def _switch_routing_on(report: Report) -> str | None:
    if not report.forecast or (report.forecast.savings.factor or 0) < NOISE_FACTOR:
        return None
    return (
        "Switch routing on with `picker serve --policy cost`, and report on a day of that before "
        "you remove a replica."
    )


def _hold_requests(report: Report) -> str | None:
    """Admission and pacing cost no pods, so they come before a larger fleet."""
    causes, sizing = ["conversations_outgrow_caches"], report.sizing
    if sizing and (sizing.advised_pods or 0) <= _PACEABLE_GROWTH * sizing.pods:
        causes.append("prefills_stall_streams")
    return next((_as_advice(f) for f in report.findings if f.cause in causes), None)


def _resize(report: Report) -> str | None:
    sizing = report.sizing
    if sizing is None or sizing.advised_pods is None:
        return None
    now, advised = report.fleet.pods_at_end or sizing.pods, sizing.advised_pods
    if advised > now:
        return (
            f"Grow from {counted(now, 'replica')} to {advised:,}, to hold the latency target with "
            "headroom at the peak."
        )
    if advised == now or report.forecast:
        return None
    if not covers_a_day(report.covered_s):
        return (
            f"Log {_rest_of_the_day(report)}, to take in the daily peak, before you remove a "
            "replica."
        )
    pods = [each.endpoint for each in sizing.cheapest_to_lose]
    named = (
        ", ".join(pods)
        if 0 < len(pods) <= _NAMED_PODS
        else f"the {now - advised:,} that are cheapest to lose"
    )
    spare = now - advised - (report.savings.replicas_freed or 0)
    aside = f" ({spare:,} {'is' if spare == 1 else 'are'} spare even without routing)"
    return (
        f"Go from {now:,} replicas to {advised:,}{aside if spare > 0 else ''}: cordon {named}, one "
        "at a time, and remove each if latency holds."
    )


def _fix_a_finding(report: Report) -> str | None:
    # Where the replay has sized the fleet, it has had the last word on load.
    open_findings = (f for f in report.findings if not (f.cause == "overload" and report.sizing))
    return next(map(_as_advice, open_findings), None)


def _get_a_fleet_size(report: Report) -> str | None:
    caveat = report.outlook.caveat
    if caveat is None:
        return None
    cause, _, remedy = caveat.partition("; ")
    return f"Keep today’s fleet for now{f'; {remedy}' if remedy else f', as {cause}'}."


def _log_a_day(report: Report) -> str | None:
    if covers_a_day(report.covered_s):
        return None
    return f"Log {_rest_of_the_day(report)}, so that the report takes in the daily peak."


# The most pressing first. A new finding reaches the summary through `_fix_a_finding`; advice that
# should come sooner gets a function of its own here.
_ADVICE: tuple[Callable[[Report], str | None], ...] = (
    _switch_caching_on,
    _log_more_requests,
    _size_the_shared_pods,
    _switch_routing_on,
    _hold_requests,
    _resize,
    _fix_a_finding,
    _get_a_fleet_size,
    _log_a_day,
)


def _rest_of_the_day(report: Report) -> str:
    return f"{seconds(DAY_S - report.covered_s)} more"


def _as_advice(finding: Finding) -> str:
    problem, fix = (t.partition(". ")[0].rstrip(".") for t in (finding.problem, finding.fix))
    return f"{problem}; {_lower(fix)}."


def _lower(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]
