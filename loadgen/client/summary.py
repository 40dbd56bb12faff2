"""What a run's results come to, and the table that shows it."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from rich import box
from rich.table import Table

from loadgen.client.sender import Result
from picker.analysis.sim import Delivery, delivery
from picker.analysis.traces import Ceilings, Workload

_MAX_CEILING_KEYS = 2_000_000


class Summary(msgspec.Struct, frozen=True):
    """Errors count over the whole run; the rest over successes after the warm-up."""

    requests: int
    errors: int
    errors_by_cause: dict[str, int]
    scored: int
    simulated: bool
    hit_rate: float | None
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    tpot_p90_s: float | None
    e2e_p50_s: float | None
    e2e_p90_s: float | None
    e2e_p99_s: float | None
    client_late_p99_s: float | None
    # Of a closed loop, as in `Delivery`.
    delivered_rps: float | None = None
    ttft_max_s: float | None = None
    starved_clients: int | None = None


def summarise(results: Sequence[Result], scored_from_s: float = 0.0) -> Summary:
    errors = Counter(result.error for result in results if result.error)
    scored = [r for r in results if not r.error and r.arrival_s >= scored_from_s]
    prompt_tokens = sum(r.prompt_tokens or 0 for r in scored if r.cached_tokens is not None)
    cached_tokens = sum(r.cached_tokens or 0 for r in scored)
    ttft = [r.ttft_s for r in scored if r.ttft_s is not None]
    e2e = [r.duration_s for r in scored if r.duration_s is not None]
    tpot = [
        (r.duration_s - r.ttft_s) / (r.output_tokens - 1)
        for r in scored
        if r.duration_s and r.ttft_s and r.output_tokens and r.output_tokens > 1
    ]
    return Summary(
        requests=len(results),
        errors=errors.total(),
        errors_by_cause=dict(errors.most_common()),
        scored=len(scored),
        simulated=any(result.simulated_pod for result in results),
        hit_rate=cached_tokens / prompt_tokens if prompt_tokens else None,
        ttft_mean_s=sum(ttft) / len(ttft) if ttft else None,
        ttft_p50_s=_percentile(ttft, 50),
        ttft_p90_s=_percentile(ttft, 90),
        ttft_p99_s=_percentile(ttft, 99),
        tpot_p90_s=_percentile(tpot, 90),
        e2e_p50_s=_percentile(e2e, 50),
        e2e_p90_s=_percentile(e2e, 90),
        e2e_p99_s=_percentile(e2e, 99),
        client_late_p99_s=_percentile([result.late_s for result in results], 99),
    )


def delivered(results: Sequence[Result], workload: Workload) -> Delivery:
    """Of the requests that succeeded. One that was not streamed waited until its end."""
    times_s = [
        (result.arrival_s, result.ttft_s or result.duration_s, result.duration_s)
        for result in results
        if not result.error and result.duration_s is not None
    ]
    return delivery(workload, times_s)


def workload_ceilings(workload: Workload, *, cache_tokens: int, block_size: int) -> Ceilings:
    tokens = sum(request.prompt_tokens for request in workload.requests)
    while tokens // block_size > _MAX_CEILING_KEYS:  # coarser blocks bound the memory
        block_size *= 2
    return workload.ceilings(cache_tokens, block_size)


def summary_table(title: str, columns: Mapping[str, Summary], ceiling: Ceilings) -> Table:
    summaries = list(columns.values())
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=60)
    table.add_column()
    for name in columns:
        table.add_column(name, justify="right")
    table.add_row("Requests", *[f"{summary.requests:,}" for summary in summaries])
    table.add_row("Errors", *[f"{summary.errors:,}" for summary in summaries])
    for cause in sorted({cause for summary in summaries for cause in summary.errors_by_cause}):
        table.add_row(f"  {cause}", *[f"{s.errors_by_cause.get(cause, 0):,}" for s in summaries])
    rates = ["not reported" if s.hit_rate is None else f"{s.hit_rate:.1%}" for s in summaries]
    table.add_row("Cache hit rate", *rates, style="bold")
    if ceiling.pooled is not None:
        table.add_row("  one pooled cache", *[f"{ceiling.pooled:.1%}"] * len(summaries))
    table.add_row("  an unlimited cache", *[f"{ceiling.infinite:.1%}"] * len(summaries))
    if summaries[0].delivered_rps is not None:
        table.add_row(
            "Turns a second", *[f"{s.delivered_rps:.2f}" for s in summaries], style="bold"
        )
        table.add_row("  longest wait", *[f"{s.ttft_max_s or 0:.2f} s" for s in summaries])
        table.add_row("  starved clients", *[str(s.starved_clients) for s in summaries])
    for label, times_s in {
        "Time to first token, median": [summary.ttft_p50_s for summary in summaries],
        "  P90": [summary.ttft_p90_s for summary in summaries],
        "  P99": [summary.ttft_p99_s for summary in summaries],
        "End to end, median": [summary.e2e_p50_s for summary in summaries],
        "  P90 ": [summary.e2e_p90_s for summary in summaries],
        "  P99 ": [summary.e2e_p99_s for summary in summaries],
    }.items():
        cells = ["-" if time_s is None else f"{time_s:.2f} s" for time_s in times_s]
        table.add_row(label, *cells, style=None if label.startswith(" ") else "bold")
    return table


def _percentile(values: list[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None
