"""Recordings of vLLM's scheduler, one for each cache layout. tests/fixtures/vllm has the format."""

import gzip
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

FOLDER = Path(__file__).parents[1] / "fixtures" / "vllm" / "layouts"


class Step(NamedTuple):
    name: str
    prompt: list[int]
    output: list[int]
    cached_tokens: int
    batches: list[list[dict]]

    @property
    def payloads(self):
        return [msgspec.msgpack.encode([0.0, events, 0]) for events in self.batches]


def prompt_of(recipe, earlier):
    """`earlier` has each earlier request's prompt and output, joined."""
    start = [] if recipe["base"] is None else earlier[recipe["base"]][: recipe["keep"]]
    return start + list(range(recipe["first"], recipe["first"] + recipe["count"]))


@cache
def recording(layout):
    """Its metrics page, and its steps."""
    about, *lines = gzip.decompress((FOLDER / f"{layout}.jsonl.gz").read_bytes()).splitlines()
    return json.loads(about)["metrics"].encode(), steps_of(lines)


def steps_of(lines):
    steps, earlier = [], []
    for line in map(json.loads, lines):
        prompt = prompt_of(line["prompt"], earlier)
        earlier.append(prompt + line["output"])
        for event in (event for batch in line["batches"] for event in batch):
            if span := event.pop("token_span", None):
                event["token_ids"] = earlier[-1][slice(*span)]
        steps.append(
            Step(line["step"], prompt, line["output"], line["cached_tokens"], line["batches"])
        )
    return steps
