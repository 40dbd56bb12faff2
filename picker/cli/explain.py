import datetime
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.table import Table

from picker.analysis.explain import find_decision, summarise
from picker.cli.help import Command
from picker.cli.output import json_option
from picker.errors import InputError
from picker.records import (
    CandidateRecord,
    DecisionRecord,
    LogReader,
    agrees,
    choice_agrees,
    recompute,
    was_diverted,
)

_Terms = dict[str, float]

_REASONS = {
    "cache": "the cheapest pod, and none held more of the prompt",
    "load": "the cheapest pod, though another held more or none held any",
    "spill": "the first choice was at the overload threshold",
    "baseline": "chosen by the baseline policy; costs are for comparison",
    "unreadable": "no prompt could be read, so the least busy pod",
    "stored_response": "the pod that holds the stored response",
    "session": "no prompt could be read, so its conversation's pod",
    "answered": "the picker answered it itself",
    "rejected": "the picker refused it",
    "cancelled": "the client left before a pod was picked",
}
_TOKEN_SOURCES: dict[str | None, str] = {
    "local": "counted by the picker",
    "pod": "counted by a pod",
    "client": "sent as token ids",
    "text": "matched as text",
    None: "not read",
}


@click.command(
    cls=Command,
    example="picker explain log\npicker explain log chatcmpl-7c9e6679-7425-40de-944b-e07fc1f90ae7",
)
@click.argument("log_dir", type=click.Path(path_type=Path))
@click.argument("decision_id", metavar="[ID]", required=False)
@json_option
def explain(log_dir: Path, decision_id: str | None, as_json: bool) -> int:
    """Say why a request hit or missed, then show its decision term by term.

    LOG_DIR is the folder of `picker serve --decision-log`. ID is the response's own id (such as
    chatcmpl-…), the client's x-request-id, or a record's `id`. Without one, the latest decision
    is shown. Exits 1 if the recomputed costs differ from the logged ones.
    """
    log = LogReader(log_dir)
    record = find_decision(log, decision_id)
    if record is None:
        with_id = f" with the id, request id or response id {decision_id!r}" if decision_id else ""
        raise InputError(f"{log_dir} holds no decision{with_id}")
    summary = summarise(log, record)
    recomputed = [recompute(record.rule, c) if record.rule else None for c in _priced(record)]
    matches = _matches(record, recomputed)
    if as_json:
        answer = {
            "summary": summary,
            "decision": record,
            "recomputed": recomputed,
            "matches": matches,
        }
        click.echo(msgspec.json.encode(answer))
    else:
        click.echo(f"{_printable(summary)}\n")
        _show(record, recomputed, matches)
    return int(matches is False)


def _priced(record: DecisionRecord) -> list[CandidateRecord]:
    return [*record.candidates, record.prefill] if record.prefill else record.candidates


def _matches(record: DecisionRecord, recomputed: list[_Terms | None]) -> bool | None:
    known = [terms for terms in recomputed if terms is not None]
    if not known or len(known) < len(recomputed):
        return None
    return all(map(agrees, _priced(record), known)) and choice_agrees(record)


def _show(record: DecisionRecord, recomputed: list[_Terms | None], matches: bool | None) -> None:
    # Clients chose some of these strings, so none is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    summary = Table.grid(padding=(0, 2))
    for label, value in _summary(record).items():
        summary.add_row(label, _printable(value))
    console.print(summary)
    if record.candidates:
        console.print(_candidates_table(record, recomputed))
        verdicts = {
            True: "Recomputed from the inputs above: the costs match the log.",
            False: "Recomputed from the inputs above: the result DIFFERS from the log.",
            None: "This release cannot recompute it: another version of the rule, or bad inputs.",
        }
        console.print(verdicts[matches])


def _summary(record: DecisionRecord) -> dict[str, str]:
    arrival = datetime.datetime.fromtimestamp(record.time, datetime.UTC)
    fallback = f" ({record.token_fallback})" if record.token_fallback else ""
    rows = {
        "Decision": f"{record.id} at {arrival:%Y-%m-%d %H:%M:%S} UTC, policy {record.policy}",
        "Request": f"{_shown(record.request_id)}, model {_shown(record.model)}",
        "Served by": f"{_shown(record.pod)}, status {_shown(record.status)}",
        "Reason": f"{record.reason}: "
        + _REASONS.get(record.reason, "see docs/reference/decision-log.md"),
        "Prompt": f"{_shown(record.prompt_tokens)} tokens, "
        f"{_TOKEN_SOURCES.get(record.token_source, record.token_source)}{fallback}",
        "Cached": f"{_shown(record.cached_tokens)} reported, "
        f"{_shown(record.predicted_cached_tokens)} predicted, "
        f"{_shown(record.best_cached_tokens)} on the best pod",
        "Seconds": f"first token {_shown(record.ttft_s)}, whole {_shown(record.duration_s)}",
    }
    if spill := record.spill:
        rows["Spill"] = f"from {spill.endpoint}, giving up {spill.lost_tokens} cached tokens"
    if was_diverted(record):
        rows["Diverted"] = "the first choice's wait was over the queue's budget"
    if record.tier:
        rows["Tier"] = f"part of the hit is fetched from {record.tier}"
    if record.requested_model:
        rows["Rewrite"] = f"the client asked for {record.requested_model}"
    if isinstance(record.queued_s, float):
        rows["Queue"] = f"held for {_shown(record.queued_s)} s at priority {record.priority or 0}"
        if record.cache_wait_s:
            rows["Queue"] += f"; {_shown(record.cache_wait_s)} s for room in the caches"
        if record.paced_s:
            rows["Queue"] += f"; {_shown(record.paced_s)} s to spare its pod's streams"
    if record.error:
        rows["Error in the stream"] = record.error
    if record.refusal:
        rows["Refusal"] = record.refusal
    if rule := record.rule:
        rows["Inputs"] = ", ".join(f"{name} {_shown(value)}" for name, value in rule.inputs.items())
    return rows


def _candidates_table(record: DecisionRecord, recomputed: list[_Terms | None]) -> Table:
    candidates = _priced(record)
    table = Table("")
    for place, candidate in enumerate(candidates):
        role = "rival" if place else "would pick" if record.would_pick else "chosen"
        role = "prefills" if candidate is record.prefill else role
        table.add_column(f"{_printable(candidate.endpoint)}\n{role}", justify="right")
    for name in dict.fromkeys(name for each in candidates for name in each.inputs):
        table.add_row(_printable(name), *(_shown(each.inputs.get(name, "")) for each in candidates))
    table.add_row("metrics_age_s", *(_shown(c.metrics_age_s) for c in candidates), end_section=True)
    for name in dict.fromkeys(name for each in candidates for name in each.terms):
        table.add_row(_printable(name), *(_seconds(each.terms.get(name, 0)) for each in candidates))
    table.add_section()
    table.add_row("cost_s", *(_seconds(each.cost_s) for each in candidates), style="bold")
    table.add_row("recomputed", *(_seconds(sum(t.values()) if t else None) for t in recomputed))
    return table


def _shown(value: object) -> str:
    if value is None:
        return "unknown"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _seconds(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4f}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
