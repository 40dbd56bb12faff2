"""The picker's own trouble is not blamed on a pod, and does not end the watch on one."""

import resource
import time

import pytest
from aiohttp import web

from picker.core.facts import MetricsScraped
from picker.engines import pod_api as _pod_api
from picker.engines.events import stream as _stream
from picker.engines.events.sockets import Sockets
from picker.engines.pod_api import PodApi
from tests.engines.scripted_pod import stored
from tests.support.waiting import until


def fault_once(monkeypatch, owner, name):
    """Returns a function that says whether the fault has come."""
    usual, calls = getattr(owner, name), []

    def faulting(*arguments, **keywords):
        calls.append(1)
        if len(calls) == 1:
            raise KeyError
        return usual(*arguments, **keywords)

    monkeypatch.setattr(owner, name, faulting)
    return lambda: bool(calls)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(PodApi, "metrics"), (PodApi, "models"), (Sockets, "read_gathered"), (_stream, "replay")],
    ids=["scrape", "models", "subscription", "replay"],
)
async def test_each_of_a_pods_loops_outlives_a_fault(rig, monkeypatch, owner, name):
    pod = await rig.pod()
    pod.events.publish(stored(1))
    has_faulted = fault_once(monkeypatch, owner, name)
    await rig.watch(pod)

    await until(lambda: rig.handles() == [1] and rig.status(pod).events_connected)
    await until(lambda: rig.seen(MetricsScraped) and pod.asked("/v1/models"))
    assert has_faulted()


async def test_running_out_of_descriptors_leaves_no_pod_out(rig):
    pod = await rig.pod(ranks=0)
    await rig.watch()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        rig.set_members(pod.name)
        await until(lambda: rig.status(pod).scrape_failures > 1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    assert not rig.fleet.refusing()
    assert (rig.status(pod).metrics_fault, rig.status(pod).models_fault) == (None, None)
    await until(lambda: rig.seen(MetricsScraped))


async def test_a_timeout_during_our_own_stall_is_not_the_pods_fault(rig, monkeypatch):
    pod = await rig.pod(ranks=0)
    await rig.watch(pod)

    async def stall_the_shared_loop(_):
        time.sleep(1)
        return web.Response(text="")

    monkeypatch.setattr(_pod_api, "TIMEOUT_S", 0.5)
    pod.overrides["/metrics"] = stall_the_shared_loop
    await until(lambda: rig.status(pod).scrape_failures > 1)

    assert rig.status(pod).metrics_fault is None
