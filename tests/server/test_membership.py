"""Pods that leave the pool leave nothing behind."""

import asyncio
import gc
import weakref

import aiohttp
import pytest

from loadgen.pod import SimulatedPod
from picker.discovery.pool import PoolMember
from picker.engines.fleet import Fleet
from picker.server import membership as _membership
from picker.server.membership import Departures, Membership
from picker.server.settings import Settings
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def only_our_collections(monkeypatch):
    monkeypatch.setattr(_membership, "UNWIND_S", 0.2)
    gc.disable()
    yield
    gc.enable()


async def test_a_replaced_pods_watcher_is_freed():
    async with SimulatedPod() as old, SimulatedPod() as new, aiohttp.ClientSession() as session:
        fleet = Fleet(session, lambda _: None)
        membership = Membership(Settings(endpoints=old.endpoint))
        try:
            await membership.start(fleet.set_members)
            await until(lambda: fleet.probed)
            watcher = weakref.ref(fleet._watchers[old.endpoint])
            membership.follow([new.endpoint])
            await until(lambda: watcher() is None)
            assert list(fleet.status()) == [new.endpoint]
        finally:
            await membership.close()
            await fleet.close()


async def test_a_rollout_on_the_same_addresses_costs_a_collection_for_each_quarter(monkeypatch):
    collections = []
    monkeypatch.setattr(_membership, "UNWIND_S", 0)
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))
    departures = Departures()
    for replaced in range(101):
        departures.note({f"pod {n}": PoolMember(identity=str(n < replaced)) for n in range(100)})
        await asyncio.sleep(0.002)
    assert len(collections) == 3
