"""The doctor's report for a terminal. Pods' text goes in as `Text`, so it is never markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from picker.doctor import DOCTOR_COLUMNS, Diagnosis, Finding, grouped, rows

_MAX_WIDTH = 200


def print_diagnosis(diagnosis: Diagnosis) -> None:
    console = Console(highlight=False)
    if diagnosis.pods:
        table = Table("Pod", *(column.title for column in DOCTOR_COLUMNS), box=None, pad_edge=False)
        for pod, cells in rows(diagnosis.pods, diagnosis.findings, DOCTOR_COLUMNS):
            marked = (Text(cell.text, "bold red" if cell.is_bad else "") for cell in cells)
            table.add_row(Text(pod.endpoint), *marked)
        # At its own width, since a narrow terminal would cut addresses short.
        Console(highlight=False, width=_MAX_WIDTH).print(table)
        console.print("Hit: cached tokens reported/predicted for a repeated prompt.\n", style="dim")
    _print_findings(console, Text("Problem", "bold red"), diagnosis.findings)
    _print_findings(console, Text("Advice", "bold yellow"), diagnosis.advice)
    console.print(Text(_verdict(diagnosis)), soft_wrap=True)


def _print_findings(console: Console, label: Text, findings: list[Finding]) -> None:
    for pods, finding in grouped(findings):
        # Unwrapped, so that a flag can be copied whole.
        lines = Text.assemble(label, f": {pods}\n  {finding.problem}\n  Fix: {finding.fix}\n")
        console.print(lines, soft_wrap=True)


def _verdict(diagnosis: Diagnosis) -> str:
    proof = "No hit was proven."
    if hit := diagnosis.hit:
        proof = (
            f"Hit proven: {hit.endpoint} announced a fresh prompt of {hit.prompt_tokens} tokens, "
            f"and the repeat was routed there. Predicted {hit.predicted_tokens} cached tokens, "
            f"reported {hit.cached_tokens}."
        )
    troubled = {finding.endpoint for finding in diagnosis.findings}
    healthy = sum(pod.endpoint not in troubled for pod in diagnosis.pods)
    return f"{proof}\nPods without a problem: {healthy} of {len(diagnosis.pods)}."
