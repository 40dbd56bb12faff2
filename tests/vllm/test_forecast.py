"""From one real run under round robin, the report forecasts the hit rate of a run under `cost`."""

import pytest

from picker.report._build import build_report
from tests.support.real_vllm import real_vllm
from tests.vllm.test_prediction import CACHE_BLOCKS, real_run, traffic_for

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]


def test_report_forecasts_the_hit_rate_under_the_cost_rule(tmp_path):
    with real_vllm(2, blocks=CACHE_BLOCKS) as servers:
        requests = traffic_for(servers)
        runs = [real_run(servers, requests, p, tmp_path / p) for p in ("round-robin", "cost")]
    before, after = (build_report([log_dir]) for log_dir, _ in runs)

    print(f"\ncost: forecast {before.forecast.hit_rate:.1%}, real {after.hit_rate.measured:.1%}")
    print(f"round robin: replay {after.hit_rate.baseline:.1%}, real {before.hit_rate.measured:.1%}")
    assert after.hit_rate.measured > before.hit_rate.measured + 0.1  # Or repeating would do.
    assert before.forecast.hit_rate == pytest.approx(after.hit_rate.measured, abs=0.05)
    assert after.hit_rate.baseline == pytest.approx(before.hit_rate.measured, abs=0.05)
    assert (before.savings.factor, before.savings.gpus_freed) == (0, 0)
