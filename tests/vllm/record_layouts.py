"""Records tests/fixtures/vllm/layouts from vLLM's real scheduler, with a fake model."""

import gzip
import json
from random import Random

import msgspec

from tests.support.layout_recordings import FOLDER, prompt_of
from tests.support.real_parts.real_scheduler import LAYOUTS, RealPod, scheduler_host

MAX_MODEL_LEN = 3072
CACHE_TOKENS = 7000  # DeepSeek V4 keeps far more than it states, so it gets half.
REQUESTS = 48
KINDS = ("cold", "repeat", "next_turn", "next_turn", "branch", "branch", "exact_multiple", "short")


def next_request(rng, prompts, earlier):
    """A kind of request, and its prompt's recipe."""
    kind = rng.choice(KINDS) if earlier else "cold"
    base = rng.choice(range(len(earlier))[-4:]) if earlier else None
    if kind in ("cold", "short") or len(earlier[base]) > 2300:
        kind, base, keep = "short" if kind == "short" else "cold", None, 0
        count = rng.randint(5, 120) if kind == "short" else rng.randint(600, 2300)
    elif kind == "repeat":
        keep, count = len(prompts[base]), 0
    elif kind == "branch":  # At one of a few places, so that some are branched at twice.
        keep, count = min(rng.choice([300, 700]), len(earlier[base])), rng.randint(20, 600)
    else:
        keep = len(earlier[base])
        count = rng.randint(20, 600) if kind == "next_turn" else -keep % rng.choice([256, 528])
    return kind, {"base": base, "keep": keep, "first": 3000 * (len(earlier) + 1), "count": count}


def shortened(payload, tokens, numbers):
    """A batch's events, with hashes numbered by first sight and tokens given by their place."""
    events = []
    for event in msgspec.msgpack.decode(payload)[1]:
        hashes = [numbers.setdefault(each, len(numbers)) for each in event["block_hashes"]]
        event["block_hashes"] = hashes
        if ids := event.pop("token_ids", None):
            start = tokens.index(ids[0])
            assert tokens[start : start + len(ids)] == ids
            assert not any(event.pop("extra_keys", None) or ())
            event["token_span"] = start, start + len(ids)
            if (parent := event["parent_block_hash"]) is not None:
                event["parent_block_hash"] = numbers.setdefault(parent, len(numbers))
        elif events and events[-1] | {"block_hashes": hashes} == event:
            events[-1]["block_hashes"] += hashes
            continue
        events.append(event)
    return events


def record(host, layout):
    pod = RealPod(
        host, "pod", layout, CACHE_TOKENS // (2 if layout == "deepseek-v4" else 1), MAX_MODEL_LEN
    )
    yield pod.about
    rng, prompts, earlier, numbers = Random(0), [], [], {}
    for number in range(REQUESTS):
        kind, recipe = next_request(rng, prompts, earlier)
        prompt, first = prompt_of(recipe, earlier), 200_000 + 100 * number
        output = list(range(first, first + rng.choice([1, 8, 40])))
        cached, payloads = pod.serve(prompt, output)
        prompts.append(prompt)
        earlier.append(prompt + output)
        batches = [shortened(payload, earlier[-1], numbers) for payload in payloads]
        asked = {"step": kind, "prompt": recipe, "output": output}
        yield asked | {"cached_tokens": cached, "batches": batches}


if __name__ == "__main__":
    with scheduler_host() as host:
        for layout in LAYOUTS:
            lines = "".join(f"{json.dumps(line)}\n" for line in record(host, layout))
            (FOLDER / f"{layout}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
