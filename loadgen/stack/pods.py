"""Simulated pods in a child process."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from loadgen.stack.processes import running_module, wait_until

_CHUNK_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Pods:
    pid: int
    endpoints: list[str]
    tokenizer_dir: Path

    @property
    def picker_flags(self) -> list[str]:
        """The flags that give `picker serve` these pods as its pool."""
        return [f"--endpoints={','.join(self.endpoints)}", f"--tokenizer={self.tokenizer_dir}"]


def scaled_pod_flags(time_scale: float) -> list[str]:
    """For pods on a faster clock. Their chunks are large, as one machine carries every process."""
    return [f"--time-scale={time_scale}", f"--chunk-tokens={_CHUNK_TOKENS}"]


@contextmanager
def running_pods(folder: Path, count: int, flags: Sequence[str] = ()) -> Iterator[Pods]:
    """`flags` are those of `picker-loadgen pod`."""
    output, tokenizer_dir = folder / "pods.out", folder / "tokenizer"
    ours = [f"--pods={count}", "--port=0", f"--write-tokenizer={tokenizer_dir}", "--json"]

    def announcement() -> str | None:
        lines = output.read_text(errors="replace").splitlines(keepends=True)
        return next((line for line in lines if line.startswith("{") and line.endswith("\n")), None)

    with running_module(["loadgen", "pod", *ours, *flags], output) as process:
        wait_until(announcement, process, "the simulated pods", output)
        yield Pods(process.pid, json.loads(announcement() or "")["endpoints"], tokenizer_dir)
