"""A pod that answers with SGLang's recorded pages, alone and beside a vLLM one."""

import json
from pathlib import Path

import pytest

from picker.core.facts import MetricsScraped, TokensStored
from picker.doctor.checks import check_pod
from picker.doctor.facts import PodFacts
from picker.engines.engine import PageTooLargeError
from picker.engines.sglang.engine import SGLANG
from picker.engines.sglang.metrics import MAX_SAMPLES, MetricsPage, fingerprint
from picker.engines.vllm.engine import VLLM
from tests.engines.scripted_pod import stored
from tests.support.waiting import until

RECORDED = Path(__file__).parents[2] / "fixtures" / "sglang"
METRICS = (RECORDED / "metrics.txt").read_bytes()
INFO = json.loads((RECORDED / "server_info.json").read_text())


async def sglang_pod(rig, **settings):
    pod = await rig.pod()
    ports = {
        "endpoint_port_base": pod.events.port,
        "replay_endpoint_port_base": pod.events.replay_port,
    }
    info = INFO | {"kv_events": INFO["kv_events"] | ports} | settings
    pod.models = json.loads((RECORDED / "models.json").read_text())["data"]
    pod.answer("/server_info", text=json.dumps(info))
    pod.answer("/kv_event_sources", status=404)
    pod.answer("/metrics", body=METRICS)
    return pod


async def test_a_mixed_pool_is_read_with_no_flag_and_replayed(rig):
    vllm, sglang = await rig.pod(), await sglang_pod(rig)
    base = sglang.models[0]["id"]
    sglang.models.append({"id": "poet", "parent": base})
    vllm.events.publish(stored(1))
    sglang.events.publish(stored(-1), stored(-2, cache_salt="s"), stored(-3, lora_name="poet"))
    await rig.watch(vllm, sglang)

    assert [rig.status(pod).engine for pod in (vllm, sglang)] == ["vllm", "sglang"]
    assert [rig.cached_tokens(pod, range(4)) for pod in (vllm, sglang)] == [4, 4]
    filed = [(each.salt, each.adapter) for each in rig.seen(TokensStored, sglang)]
    assert filed == [(None, None), ("s", None), (None, f"{base}:poet")]
    assert rig.router.pods[sglang.name].adapters == {f"{base}:poet"}
    assert (sglang.asked("/server_info"), sglang.asked("/kv_event_sources")) == (1, 0)
    assert rig.fleet.serving("/generate") == (sglang.name,)
    assert rig.fleet.serving("/tokenize") is rig.fleet.serving("/v1/completions") is None
    assert [rig.fleet.engine_of(pod.name).checks_model_names for pod in (vllm, sglang)] == [
        True,
        False,
    ]


async def test_its_metrics_name_the_engine_while_its_key_hides_its_models(rig):
    pod = await sglang_pod(rig)
    pod.answer("/v1/models", status=401)
    await rig.watch(pod)

    assert rig.status(pod).engine == "sglang"
    assert {each.metrics.cache_tokens for each in rig.seen(MetricsScraped)} == {1024}


async def test_a_disabled_radix_cache_is_known(rig):
    await rig.watch(await sglang_pod(rig, disable_radix_cache=True))
    assert rig.seen(MetricsScraped)[-1].metrics.prefix_caching is False


@pytest.mark.parametrize("mode", ["prefill", "decode"])
async def test_half_of_a_split_is_left_out_with_the_reason(rig, mode, caplog):
    whole, half = await sglang_pod(rig), await sglang_pod(rig, disaggregation_mode=mode)
    await rig.watch(whole, half)
    await until(rig.fleet.refusing)

    assert rig.fleet.refusing() == {half.name}
    assert rig.status(half).unsupported_split
    assert caplog.text.count("without --disaggregation-mode") == 1
    [finding] = check_pod(PodFacts(endpoint="p", engine="sglang", unsupported_split=True))
    assert (finding.severity, finding.check) == ("problem", "unsupported_split")


def test_every_fix_is_given_in_its_own_terms():
    assert SGLANG.fixes.keys() >= VLLM.fixes.keys()
    assert not any("vLLM" in fix for fix in SGLANG.fixes.values())


def test_each_rank_has_its_ports_and_only_the_pods_own_host_is_dialled():
    def sources(**events):
        page = json.dumps({"kv_events": {"endpoint_port_base": 5557, **events} if events else None})
        found = SGLANG.parse_sources(page.encode(), "10.0.0.4")
        return [(each.port, each.replay_port) for each in found.values()]

    ranks = sources(endpoint_host="*", dp_size=2, replay_endpoint_port_base=5657)
    assert ranks == [(5557, 5657), (5558, 5658)]
    assert sources(endpoint_host="10.0.0.9") == [(None, None)]
    assert sources() == []
    assert SGLANG.parse_sources(b"{}", "10.0.0.4") is None


def test_the_recorded_metrics():
    metrics = MetricsPage(METRICS).total

    assert all(getattr(metrics, field) is not None for field in SGLANG.metric_names)
    assert (metrics.block_size, metrics.cache_tokens) == (16, 1024)
    assert 0 < metrics.cache_hit_tokens_total < metrics.prefill_tokens_total
    computed = metrics.prompt_tokens_total - metrics.cache_hit_tokens_total
    assert computed == metrics.prefill_tokens_total
    assert fingerprint(METRICS) == fingerprint(METRICS + b"sglang:http_requests_total 9\n")


def test_a_ranks_schedulers_and_priorities_are_counted_once():
    lines = [
        f'sglang:{name}{{dp_rank="{rank}",priority="{priority}",tp_rank="{shard}"}} {value}'
        for rank in (0, 1)
        for shard in (0, 1)
        for name, priority, value in [
            ("max_total_num_tokens", "", 1000),
            ("num_queue_reqs", "", 3 + rank),
            ("num_queue_reqs", "5", 2),
            ("token_usage", "", "NaN"),
        ]
    ]
    page = MetricsPage("\n".join(lines).encode())

    assert page.dp_ranks == {0, 1}
    assert (page.of(1).cache_tokens, page.of(1).waiting, page.of(1).kv_usage) == (1000, 4, None)
    assert (page.total.cache_tokens, page.total.waiting) == (2000, 7)


def test_a_page_with_too_many_samples_is_refused():
    with pytest.raises(PageTooLargeError):
        MetricsPage(b"sglang:token_usage 0\n" * (MAX_SAMPLES + 1))


async def test_what_hangs_on_the_pools_engines_follows_each_change(rig):
    vllm, sglang = await rig.pod(), await sglang_pod(rig)
    await rig.watch(vllm)

    def answers():
        return rig.fleet.any_puts_high_priority_first(), rig.fleet.serving("/generate")

    rig.set_members(vllm.name, sglang.name)
    assert answers() == (False, None)  # The new pod has yet to say what it runs.
    await until(lambda: answers() == (True, (sglang.name,)))
    rig.set_members(vllm.name)
    assert answers() == (False, None)
