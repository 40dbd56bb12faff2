"""The simulated pod against vLLM's real scheduler, on traffic that overflows the cache."""

import pytest

from tests.support.full_cache import modelled_history, real_history
from tests.support.real_parts.real_scheduler import scheduler_host

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def host():
    with scheduler_host() as process:
        yield process


@pytest.mark.parametrize("seed", range(12))
def test_admissions_preemptions_and_hits_agree_step_for_step(host, seed):
    real = real_history(host, seed)

    assert sum(event[2] == "preempted" for event in real["history"]) >= 10
    assert modelled_history(seed, real["cache_tokens"]) == real["history"]
