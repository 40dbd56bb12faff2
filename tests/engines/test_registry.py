"""Each pod is read in the formats of the engine that it says it is."""

from dataclasses import replace

import pytest

from picker.core.facts import CacheCleared, MetricsScraped
from picker.doctor.checks import check_pod
from picker.doctor.facts import PodFacts
from picker.engines.registry import DEFAULT_ENGINE, ENGINES, engine_of
from picker.engines.vllm.engine import VLLM
from picker.engines.vllm.kv_events import EventReader
from tests.engines.scripted_pod import stored
from tests.support.waiting import until


class OtherReader(EventReader):
    """Reads the block hash 7 as 8, so that a test can tell which reader was used."""

    def read(self, payload):
        return super().read(payload.replace(b"block_hashes\x91\x07", b"block_hashes\x91\x08"))


@pytest.fixture
def other_engine(monkeypatch):
    engine = replace(
        VLLM,
        name="other",
        parse_metrics=lambda page: VLLM.parse_metrics(page.replace(b" 0.25\n", b" 0.5\n")),
        sources_path="/other_sources",
        event_reader=lambda pod, _: OtherReader(pod),
        fixes={**VLLM.fixes, "refused": "Start the other engine."},
    )
    monkeypatch.setitem(ENGINES, engine.name, engine)
    return engine


def become(pod, engine):
    pod.models[0]["owned_by"] = engine.name
    pod.answer(engine.sources_path, text=pod.sources())


async def test_one_pool_mixes_engines(rig, other_engine):
    first, second = await rig.pod(), await rig.pod()
    become(second, other_engine)
    second.answer("/kv_event_sources", status=404)
    await rig.watch(first, second)
    for pod in (first, second):
        pod.events.publish(stored(7))
        await rig.applied(pod, 1)
        await pod.scraped_again()

    assert [rig.status(pod).engine for pod in (first, second)] == ["vllm", "other"]
    assert (rig.handles(first), rig.handles(second)) == ([7], [8])
    usage = [rig.seen(MetricsScraped, pod)[-1].metrics.kv_usage for pod in (first, second)]
    assert usage == [0.25, 0.5]


async def test_events_read_in_the_wrong_format_are_cleared_and_read_again(rig, other_engine):
    pod = await rig.pod()
    pod.events.publish(stored(7))
    await rig.watch(pod)
    await rig.applied(pod, 1)

    become(pod, other_engine)

    await until(lambda: rig.handles() == [7, 8])
    assert len(rig.seen(CacheCleared)) == 1


def test_the_doctor_advises_in_the_pods_own_flags(other_engine):
    [finding] = check_pod(PodFacts(endpoint="p", engine="other", metrics_fault="refused"))
    assert finding.fix == "Start the other engine."


@pytest.mark.parametrize("page", [b"", b'{"data":[{"id":"m","owned_by":"someone"}]}'])
def test_an_unknown_owner_gets_the_default_engine(page):
    assert engine_of(page) is DEFAULT_ENGINE
