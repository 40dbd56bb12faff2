"""Fitted to one real run's decision log, the simulator and the report foresee another policy's.

It compares times between two runs, so it needs an otherwise quiet machine.
"""

import asyncio
import json
import subprocess
import sys
from itertools import accumulate
from random import Random
from statistics import median

import pytest

from loadgen.client import ClientSettings, play
from picker.analysis.report.build import build_report
from picker.analysis.traces.traffic import Request, Segment
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import BLOCK_SIZE, MODEL, real_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

REQUESTS = 90
PREFIXES = 12
PREFIX_BLOCKS = 8
# Room for seven prefixes with a tail each: one server cannot hold them all, and two can.
CACHE_BLOCKS = 7 * (PREFIX_BLOCKS + 1) + 1


def send(url, requests):
    results = asyncio.run(play(url, requests, ClientSettings(model=MODEL, tokenizer=MODEL)))
    assert [result.error for result in results if result.error] == []
    return results


def request(rng, arrival_s, prefix):
    tail = Segment(rng.getrandbits(60), rng.randint(16, 48))
    return Request(
        arrival_s, (Segment(prefix, PREFIX_BLOCKS * BLOCK_SIZE), tail), rng.randint(2, 8)
    )


def traffic_for(servers):
    """Poisson arrivals, paced by this machine's speed so that queues form and drain again."""
    rng = Random(1)
    for server in servers:  # The first answer is slow.
        send(server.url, [request(rng, 0, PREFIXES)])
    cold = [send(servers[0].url, [request(rng, 0, PREFIXES + n)])[0] for n in (1, 2, 3)]
    gap_s = median(result.duration_s for result in cold)
    times_s = accumulate(rng.expovariate(1 / gap_s) for _ in range(REQUESTS))
    return [request(rng, time_s, rng.randrange(PREFIXES)) for time_s in times_s]


def real_run(servers, requests, policy, folder):
    for server in servers:
        server.reset_cache()
        send(server.url, [Request(0, (Segment(-1, 4),), 1)])  # Makes it announce the reset.
    endpoints = ",".join(server.endpoint for server in servers)
    with PickerProcess(folder, "--endpoints", endpoints, "--policy", policy) as picker:
        results = send(picker.url, requests)
        picker.decisions(at_least=len(requests))
    cached_tokens = sum(result.cached_tokens for result in results)
    return picker.log_dir, {
        "hit_rate": cached_tokens / sum(result.prompt_tokens for result in results),
        "ttft_p50_s": median(result.ttft_s for result in results),
        # Most misses meet no queue, so this shows the machine's speed under either policy.
        "miss_s": median(result.ttft_s for result in results if not result.cached_tokens),
    }


def simulated_run(log_dir, policy):
    flags = ["--trace", log_dir, "--policy", policy, "--json"]
    output = subprocess.check_output([sys.executable, "-m", "picker", "simulate", *flags])
    return json.loads(output)["policies"][policy]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same traffic under round robin, and then under `cost`."""
    with real_vllm(2, blocks=CACHE_BLOCKS) as servers:
        requests = traffic_for(servers)
        return [
            real_run(servers, requests, policy, tmp_path_factory.mktemp(policy))
            for policy in ("round-robin", "cost")
        ]


def test_log_of_round_robin_predicts_a_run_under_the_cost_rule(runs):
    (log_dir, before), (_, after) = runs
    predicted = simulated_run(log_dir, "cost")

    for label, run in {"round robin": before, "cost": after, "cost, predicted": predicted}.items():
        print(f"\n{label}: hit rate {run['hit_rate']:.1%}, first token {run['ttft_p50_s']:.3f} s")
    print(f"\na miss took {before['miss_s']:.3f} s, then {after['miss_s']:.3f} s")
    assert after["hit_rate"] > before["hit_rate"] + 0.1  # Or repeating the log would do.
    assert predicted["hit_rate"] == pytest.approx(after["hit_rate"], abs=0.05)
    assert predicted["ttft_p50_s"] == pytest.approx(after["ttft_p50_s"], rel=0.25), (
        "if a miss took much longer in one run, the machine was busy with something else"
    )


def test_report_forecasts_the_hit_rate_under_the_cost_rule(runs):
    before, after = (build_report([log_dir]) for log_dir, _ in runs)

    print(f"\ncost: forecast {before.forecast.hit_rate:.1%}, real {after.hit_rate.measured:.1%}")
    print(f"round robin: replay {after.hit_rate.baseline:.1%}, real {before.hit_rate.measured:.1%}")
    assert after.hit_rate.measured > before.hit_rate.measured + 0.1  # Or repeating would do.
    assert before.forecast.hit_rate == pytest.approx(after.hit_rate.measured, abs=0.05)
    assert after.hit_rate.baseline == pytest.approx(before.hit_rate.measured, abs=0.05)
    assert (before.savings.factor, before.savings.gpus_freed) == (0, 0)
