"""Azure's LLM inference traces: arrival times and lengths, and nothing on shared text."""

from pathlib import Path

import msgspec

from picker.analysis.traces.reading import OutputTokens, PromptTokens, Trace, records_of
from picker.analysis.traces.timestamps import seconds_from_first
from picker.analysis.traces.traffic import DEFAULT_FLEET, Request, Segment, Workload


class _Row(msgspec.Struct):
    prompt_tokens: PromptTokens = msgspec.field(name="ContextTokens")
    output_tokens: OutputTokens = msgspec.field(name="GeneratedTokens")
    timestamp: str | int | float = ""  # what a table's column is called here, in any case
    original_timestamp: str | int | float = msgspec.field(name="TIMESTAMP", default="")


def read_azure(path: Path) -> Trace:
    rows = list(records_of(path, _Row))
    stamps = [(number, f"{row.timestamp}{row.original_timestamp}".strip()) for number, row in rows]
    arrivals = sorted(
        (time_s, row.prompt_tokens, row.output_tokens)
        for time_s, (_, row) in zip(seconds_from_first(path, stamps), rows, strict=True)
    )
    requests = [
        Request(time_s, (Segment(content, prompt_tokens),), max(1, output_tokens))
        for content, (time_s, prompt_tokens, output_tokens) in enumerate(arrivals)
    ]
    note = "this format says nothing of shared text, so nothing hits: it tests load balancing only"
    return Trace(Workload("azure", requests, DEFAULT_FLEET), [note])
