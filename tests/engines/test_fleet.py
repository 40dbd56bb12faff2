"""Membership, and what is read from each pod over HTTP."""

import asyncio

import pytest
from aiohttp import web

from picker.core.facts import (
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodRemoved,
    ServedModel,
    TokensStored,
)
from picker.engines import pod_api as _pod_api
from picker.engines import pod_watcher as _watcher
from picker.engines.fleet import Fleet
from tests.engines.scripted_pod import stored
from tests.support.waiting import until


async def test_probed_pod_has_been_added_listed_and_scraped(rig):
    pod = await rig.pod()
    await rig.watch(pod, api_key="sesame")
    assert rig.observations[0] == PodAdded(pod.name)
    assert rig.seen(ModelsListed) == [ModelsListed(pod.name, (ServedModel("smol", "org/smol"),))]
    assert rig.seen(MetricsScraped)[0].metrics.kv_usage == 0.25
    assert {request.headers["authorization"] for request in pod.requests} == {"Bearer sesame"}


async def test_removed_pod_is_heard_no_more(rig):
    leaving, staying = await rig.pod(), await rig.pod()
    await rig.watch(leaving, staying)
    leaving.events.publish(stored(1))
    rig.set_members(staying.name)
    await staying.scraped_again()
    assert rig.seen(object, leaving)[-1] == PodRemoved(leaving.name)
    assert list(rig.fleet.status()) == [staying.name]
    assert len(rig.seen(PodAdded, staying)) == 1


async def test_pod_that_rejoins_is_learned_afresh(rig):
    pod = await rig.pod()
    pod.events.publish(stored(1))
    await rig.watch(pod)
    rig.set_members()
    rig.set_members(pod.name)
    await until(lambda: rig.handles() == [1, 1] and len(rig.seen(ModelsListed)) == 2)


async def test_models_are_reported_again_only_when_they_change(rig):
    pod = await rig.pod()
    await rig.watch(pod)
    await until(lambda: pod.asked("/v1/models") >= 3)
    pod.models.append({"id": "poet", "parent": "smol"})
    await until(lambda: len(rig.seen(ModelsListed)) == 2)
    assert rig.seen(ModelsListed)[1].models[1] == ServedModel("poet", None, "smol")


async def test_refused_key_is_logged_once_with_the_fix(rig, caplog):
    pod = await rig.pod()
    pod.answer("/v1/models", status=401)
    await rig.watch(pod, api_key="sesame")
    await until(lambda: pod.asked("/v1/models") >= 3)
    assert caplog.text.count("--pod-api-key-file") == 1
    assert "sesame" not in caplog.text


async def test_metrics_rename(rig, caplog):
    old, new = "vllm:gpu_cache_usage_perc 0.4\n", "vllm:kv_cache_usage_perc 0.4\n"
    pods = [await rig.pod() for _ in range(4)]
    for pod, page in zip(pods, (old, new, old + new, ""), strict=True):
        pod.answer("/metrics", text=page + "vllm:num_requests_running 1.0\n")
    await rig.watch(*pods)
    usages = [rig.seen(MetricsScraped, pod)[0].metrics.kv_usage for pod in pods]
    assert usages == [0.4, 0.4, 0.4, None]
    assert caplog.messages == [f"pod {pods[3].name}: /metrics shows no KV-cache usage"]


async def test_hanging_scrape_delays_no_other_and_is_never_doubled(rig, monkeypatch):
    monkeypatch.setattr(_watcher, "PROBE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(_pod_api, "TIMEOUT_S", 60)
    hanging, healthy = await rig.pod(), await rig.pod()
    hanging.overrides["/metrics"] = lambda _: asyncio.Event().wait()
    await rig.watch(hanging, healthy)
    await until(lambda: len(rig.seen(MetricsScraped, healthy)) >= 10)
    assert hanging.asked("/metrics") == 1
    assert not rig.seen(MetricsScraped, hanging)


@pytest.mark.parametrize("fault", ["500", "redirect", "huge", "slow"])
async def test_failed_scrape_is_counted_and_recovered_from(rig, monkeypatch, fault):
    monkeypatch.setattr(_pod_api, "MAX_PAGE_BYTES", 10_000)
    monkeypatch.setattr(_pod_api, "TIMEOUT_S", 0.3)
    pod = await rig.pod()

    async def fail(_):
        if fault == "slow":
            await asyncio.Event().wait()
        status = {"500": 500, "redirect": 302, "huge": 200}[fault]
        body = b"#" * (20_000 if fault == "huge" else 1)
        return web.Response(status=status, headers={"location": "/elsewhere"}, body=body)

    pod.overrides["/metrics"] = fail
    await rig.watch(pod)
    await until(lambda: rig.status(pod).scrape_failures >= 2)
    assert not rig.seen(MetricsScraped)
    assert not pod.asked("/elsewhere")
    pod.overrides.clear()
    await until(lambda: rig.seen(MetricsScraped))


async def test_pod_that_is_down_counts_as_probed(rig, closed_port, monkeypatch):
    monkeypatch.setattr(_watcher, "PROBE_TIMEOUT_S", 600)
    rig.fleet = Fleet(rig.session, rig.observe)
    rig.set_members(f"127.0.0.1:{closed_port}")
    assert not rig.fleet.probed
    await until(lambda: rig.fleet.probed)


async def test_failing_observer_stops_nothing_and_leaks_nothing(rig, caplog):
    def observe(observation):
        rig.observations.append(observation)
        if isinstance(observation, TokensStored):
            raise KeyError(observation.salt)

    rig.observe = observe
    pod = await rig.pod()
    await rig.watch(pod)
    for handle in (1, 2):
        pod.events.publish(stored(handle, extra_keys=[["private-salt"]]))
    await until(lambda: rig.handles() == [1, 2])
    assert caplog.text.count("KeyError while taking in TokensStored") == 1
    assert "private-salt" not in caplog.text
