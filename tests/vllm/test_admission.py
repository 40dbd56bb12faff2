"""With a cache too small for the conversations, admission serves more turns a second.

It compares rates between two runs. Other load moves those, so it also compares vLLM's CPU time.
"""

import asyncio
import json
from itertools import count
from random import Random
from typing import NamedTuple

import pytest

from loadgen.client import ClientSettings, delivered, play_workload
from picker.analysis.traces import ClosedLoop, PodPlan, Request, Segment, Workload
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import BLOCK_SIZE, MODEL, real_vllm
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

CLIENTS = 8
CONTEXT_TOKENS = 2700  # The mean. Conversations are found in chunks of 1,024 tokens.
CACHE_BLOCKS = CLIENTS * CONTEXT_TOKENS // 2 // BLOCK_SIZE
DURATION_S = 90
WAIT_PREFILLS = 10
# With all its 30 layers, one core would prefill only a few such prompts in a run.
SMALL_MODEL = ("--hf-overrides", json.dumps({"num_hidden_layers": 2}), "--load-format", "dummy")


class Outcome(NamedTuple):
    turns_per_s: float
    hit_rate: float
    longest_wait_s: float  # For a first token.
    cpu_s_per_turn: float
    held_turns: int


def conversations():
    rng, ids, requests = Random(1), count(), []
    for conversation in range(20):
        history = (Segment(next(ids), CONTEXT_TOKENS + rng.randint(-400, 0)),)
        for _ in range(rng.randint(10, 20)):
            history += (Segment(next(ids), rng.randint(16, 40)),)
            requests.append(Request(0, history, 4, conversation=conversation, think_s=0.2))
    loop = ClosedLoop(CLIENTS, DURATION_S)
    return Workload("conversations", requests, (PodPlan(),), closed_loop=loop)


def send(url, workload):
    settings = ClientSettings(model=MODEL, tokenizer=MODEL)
    results = asyncio.run(play_workload(url, workload, settings))
    assert [result.error for result in results if result.error] == []
    return results


def one_prompt(server, content, tokens):
    request = Request(0, (Segment(content, tokens),), 1)
    return send(server.url, Workload("one", [request], (PodPlan(),)))[0]


def run(server, folder, *flags):
    server.reset_cache()
    one_prompt(server, -1, 4)  # Makes it announce the reset.
    workload = conversations()
    with PickerProcess(folder, "--endpoints", server.endpoint, *flags) as picker:
        wait_until(lambda: picker.metric("picker_pod_cache_tokens"), timeout_s=60)
        before_s = server.cpu_s()
        results = send(picker.url, workload)
        cpu_s = server.cpu_s() - before_s
        records = picker.decisions(at_least=len(results))
    delivery = delivered(results, workload)
    return Outcome(
        delivery.delivered_rps,
        sum(each.cached_tokens for each in results) / sum(each.prompt_tokens for each in results),
        delivery.ttft_max_s,
        cpu_s / len(results),
        sum("cache_wait_s" in record for record in records),
    )


def test_admission_serves_more_turns_when_conversations_outgrow_the_cache(tmp_path):
    with real_vllm(blocks=CACHE_BLOCKS + 1, max_tokens=4096, flags=SMALL_MODEL) as (server,):
        # The first answer is slow.
        _, *cold = (one_prompt(server, -2 - n, CONTEXT_TOKENS).duration_s for n in range(3))
        wait_s = round(WAIT_PREFILLS * max(cold), 1)
        without = run(server, tmp_path / "without")
        admitted = run(server, tmp_path / "admitted", "--admission-wait", wait_s)

    print(f"\na cold prefill took {max(cold):.1f} s, so --admission-wait is {wait_s} s")
    for label, each in {"without admission": without, "with admission": admitted}.items():
        print(
            f"{label}: {each.turns_per_s:.2f} turns a second, hit rate {each.hit_rate:.1%}, "
            f"longest wait {each.longest_wait_s:.1f} s, {each.held_turns} turns held, "
            f"{each.cpu_s_per_turn:.2f} s of vLLM's CPU a turn"
        )
    assert without.held_turns == 0 < admitted.held_turns
    assert admitted.hit_rate > without.hit_rate
    assert admitted.cpu_s_per_turn < without.cpu_s_per_turn
    assert admitted.turns_per_s > without.turns_per_s
