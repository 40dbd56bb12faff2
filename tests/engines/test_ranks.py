"""Roles, data-parallel ranks and adapters, as the router is told of them."""

import pytest

from picker.core.facts import (
    AdaptersLoaded,
    CacheCleared,
    MetricsScraped,
    ModelsListed,
    PodPlaced,
    TokensStored,
)
from picker.discovery.pool import PoolMember
from picker.engines import intervals as _intervals
from picker.engines.fleet import Fleet
from picker.engines.vllm import event_sources as _sources
from tests.engines.events.test_events import free_ports
from tests.engines.scripted_pod import stored
from tests.support.waiting import until


def show_engines(pod, waiting_by_engine):
    pod.series = "".join(
        f'vllm:num_requests_waiting{{engine="{engine}",model_name="smol"}} {waiting}\n'
        for engine, waiting in waiting_by_engine.items()
    )


def waiting(rig):
    scrapes = {each.pod: each.metrics.waiting for each in rig.seen(MetricsScraped)}
    return {pod: scrapes[pod] for pod in rig.router.pods}


def holders(rig):
    return {each.hashes[0]: each.pod for each in rig.seen(TokensStored)}


async def test_role_is_told_when_it_changes_in_place(rig):
    pod = await rig.pod()
    await rig.watch(pod)
    for role in ("prefill", "prefill", "both"):
        rig.fleet.set_members({pod.name: PoolMember(role=role)})
    assert rig.seen(PodPlaced) == [PodPlaced(pod.name, "prefill"), PodPlaced(pod.name, "both")]
    assert len(rig.seen(ModelsListed)) == 1


@pytest.mark.parametrize("first_engine", [0, 8])
@pytest.mark.parametrize("pods_dial", [False, True])
async def test_each_rank_behind_a_port_is_a_pod(rig, first_engine, pods_dial):
    port = free_ports()[0] if pods_dial else None
    pod = await rig.pod(ranks=2, dial=port)
    for publisher in pod.publishers:
        publisher.rank += first_engine
        publisher.topic = f"kv@{pod.name}@smol".encode()
    show_engines(pod, {first_engine: 0, first_engine + 1: 50})
    pod.publishers[1].publish(stored(1))
    await rig.watch(pod, kv_events_bind=port and f"127.0.0.1:{port}")
    zero, one = pod.name, f"{pod.name}#1"
    assert rig.seen(PodPlaced) == [PodPlaced(zero, rank=0), PodPlaced(one, rank=1)]
    assert waiting(rig) == {zero: 0, one: 50}
    assert [each.models for each in rig.router.pods.values()] == [("smol",)] * 2
    await pod.events.subscribed()
    pod.events.publish(stored(2))
    await until(lambda: holders(rig) == {1: one, 2: zero})
    batches = {name: status.event_batches for name, status in rig.fleet.status().items()}
    assert batches == {zero: 1, one: 1}

    pod.start_time += 30
    await until(lambda: {each.pod for each in rig.seen(CacheCleared)} == {zero, one})
    await pod.close()
    await until(lambda: rig.fleet.refusing() == {zero, one})
    rig.set_members()
    assert not rig.router.pods
    assert not rig.fleet.refusing()


async def test_older_release_shows_its_ranks_in_metrics_alone(rig, monkeypatch):
    ports = free_ports()
    monkeypatch.setattr(_sources, "DEFAULT_PORT", ports[0])
    pod = await rig.pod(ranks=0)
    pod.answer("/kv_event_sources", status=404)
    show_engines(pod, {0: 1, 1: 2})
    second = await rig.pod(replay=False, ports=(ports[1], 0))
    await rig.watch(pod)
    await second.events.subscribed()
    second.events.publish(stored(1))
    await until(lambda: holders(rig) == {1: f"{pod.name}#1"})

    pod.series = ""
    await pod.scraped_again()
    assert waiting(rig) == {pod.name: None, f"{pod.name}#1": None}
    show_engines(pod, {0: 3})
    await until(lambda: waiting(rig) == {pod.name: 3})
    assert rig.seen(PodPlaced)[-1] == PodPlaced(pod.name, rank=None)


async def test_batches_heard_before_the_ranks_are_known_end_up_with_their_own(rig):
    port = free_ports()[0]
    pod = await rig.pod(ranks=2, dial=port)
    pod.answer("/kv_event_sources", status=503)
    await rig.watch(pod, kv_events_bind=f"127.0.0.1:{port}")
    second = pod.publishers[1]
    second.topic = f"kv@{pod.name}@smol".encode()
    await second.subscribed()
    second.publish(stored(1))
    await until(lambda: rig.cached_tokens(pod, range(4)) == 4)
    pod.overrides.clear()
    await until(lambda: holders(rig) == {1: f"{pod.name}#1"})
    assert rig.cached_tokens(pod, range(4)) == 0


@pytest.mark.parametrize("pods_dial", [False, True])
@pytest.mark.parametrize("named_by", ["target ports", "a file"])
async def test_port_for_each_rank_needs_no_header_though_each_shows_all(rig, named_by, pods_dial):
    port = free_ports()[0] if pods_dial else None
    server, front = await rig.pod(ranks=2, dial=port), await rig.pod(ranks=0)
    if pods_dial:
        for publisher in server.publishers:
            publisher.port = port + publisher.rank
    front.answer("/kv_event_sources", text=server.sources())
    names = sorted((server.name, front.name), key=lambda name: int(name.rpartition(":")[2]))
    for pod in (server, front):
        show_engines(pod, {0: 0, 1: 50})
    rig.fleet = Fleet(rig.session, rig.observe, kv_events_bind=port and f"127.0.0.1:{port}")
    await rig.fleet.start()
    rig.fleet.set_members(
        {
            name: PoolMember("uid", rank=rank) if named_by == "target ports" else PoolMember()
            for rank, name in enumerate(names)
        }
    )
    await until(lambda: rig.fleet.probed)
    await until(lambda: waiting(rig) == {names[0]: 0, names[1]: 50})
    assert all(each.rank is None for each in {e.pod: e for e in rig.seen(PodPlaced)}.values())
    for publisher in server.publishers:
        publisher.topic = f"kv@{names[0]}@smol".encode()
        await publisher.subscribed()
        publisher.publish(stored(publisher.rank))
    await until(lambda: holders(rig) == dict(enumerate(names)))


async def test_event_port_that_overflows_with_the_rank_is_named(rig, caplog):
    pod = await rig.pod(ranks=0)
    pod.answer("/kv_event_sources", status=404)
    show_engines(pod, {1: 0, 2: 0})
    await rig.watch(pod, kv_events_port=65535)
    await until(lambda: rig.status(pod).events_fault == "overflow")
    assert "past 65535 once its rank is added" in caplog.text


def lora_series(running, waiting, time):
    return (
        f'vllm:lora_requests_info{{max_lora="2",running_lora_adapters="{running}",'
        f'waiting_lora_adapters="{waiting}"}} {time}\n'
    )


async def test_adapters_in_use_are_told_on_change_from_the_newest_series(rig):
    pod = await rig.pod()
    pod.series = lora_series("poet,bard", "", 20) + lora_series("old", "", 10)
    await rig.watch(pod)
    await pod.scraped_again()
    pod.series += lora_series("", "late", 30)
    await until(lambda: len(rig.seen(AdaptersLoaded)) > 1)
    assert rig.seen(AdaptersLoaded) == [
        AdaptersLoaded(pod.name, frozenset({"poet", "bard"}), 2),
        AdaptersLoaded(pod.name, frozenset({"late"}), 2),
    ]


async def test_pod_that_takes_adapters_is_asked_for_them_often(rig, monkeypatch):
    monkeypatch.setattr(_intervals, "MODELS_S", 600)
    monkeypatch.setattr(_intervals, "MAX_BACKOFF_S", 600)
    plain, lora = await rig.pod(), await rig.pod()
    lora.series = "# TYPE vllm:lora_requests_info gauge\n"
    await rig.watch(plain, lora)
    lora.models.append({"id": "poet", "parent": "smol"})
    await until(lambda: rig.router.pods[lora.name].adapters == {"poet"})
    lora.models.pop()
    await until(lambda: not rig.router.pods[lora.name].adapters)
    assert plain.asked("/v1/models") == 1
