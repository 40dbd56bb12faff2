"""The chart on a cluster with a node: real vLLM where it has two GPUs, else simulated pods."""

import re

import pytest

from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]


def engine_endpoints(site):
    return {f"{pod['status']['podIP']}:8000" for pod in site.pods("app=vllm")}


def known_endpoints(site, release):
    series = r'picker_requests_in_flight\{endpoint="(.*?)"'
    return set(re.findall(series, site.metrics(release)))


def test_repeated_prompt_through_the_sidecar_hits_the_cache(site):
    wait_until(lambda: known_endpoints(site, "picker") == engine_endpoints(site))

    output = site.helm("test", "picker", "--logs")

    print(output)
    assert "Every repeat hit the cache." in output
    wait_until(lambda: len(site.decisions("picker")) >= 7)  # The list of models, and six prompts.
    first, *repeats = site.decisions("picker")[-6:]
    assert {each["endpoint"] for each in repeats} == {first["endpoint"]}
    assert all(each["predicted_cached_tokens"] > 0 for each in repeats)
    assert repeats[-1]["cached_tokens"] > 0.8 * first["prompt_tokens"]
    assert repeats[-1]["token_source"] == "local"
    connected = re.findall(r"picker_kv_events_connected\{.*\} 1", site.metrics("picker"))
    assert len(connected) == len(engine_endpoints(site))


def test_picker_runs_without_root_or_restarts(site):
    assert site.inside("picker", "id", "-u").strip() == "65532"
    first, second = site.replicas("picker")
    for status in (first["status"], second["status"]):
        containers = status["initContainerStatuses"] + status["containerStatuses"]
        assert [each["restartCount"] for each in containers] == [0, 0, 0, 0]
    wait_until(lambda: "\npicker_peers 1.0" in site.metrics("picker"))


def test_rolling_every_engine_fails_no_request(site):
    before = engine_endpoints(site)
    with site.clients() as outcomes:
        site.kubectl("rollout", "restart", "deploy/vllm")
        site.wait_for("deploy/vllm")
        site.wait_until_old_pods_are_gone()

    print(outcomes)
    assert set(outcomes) == {"ok"}
    assert known_endpoints(site, "picker") == engine_endpoints(site) != before


def test_new_setting_rolls_the_picker_keeps_the_secret_and_log_and_fails_no_request(site):
    before = {pod["metadata"]["uid"] for pod in site.replicas("picker")}
    with site.clients() as outcomes:
        earlier = wait_until(lambda: site.decisions("picker"))[-1]
        site.install("picker", "settings.overload-threshold=100")
        site.wait_until_old_pods_are_gone()

    print(outcomes)
    assert set(outcomes) == {"ok"}
    assert before.isdisjoint(pod["metadata"]["uid"] for pod in site.replicas("picker"))
    inherited = f"\npicker_peer_inherited_pods {len(engine_endpoints(site))}.0"
    assert inherited in site.metrics("picker")
    assert site.decisions("picker")[-1]["key_id"] == earlier["key_id"]
    assert earlier in site.decisions("picker")


def test_gateway_mode_finds_its_pods_through_the_inference_pool(site, pool_crd):
    site.install("gateway-picker", "mode=gateway")
    try:
        assert known_endpoints(site, "gateway-picker") == engine_endpoints(site)
    finally:
        site.helm("uninstall", "gateway-picker")
