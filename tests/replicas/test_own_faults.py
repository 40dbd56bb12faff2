"""A fault of a replica's own does not end its dealings with the others."""

import pytest

from picker.core.router import Router
from picker.replicas.mesh import Mesh
from tests.engines.test_own_faults import fault_once
from tests.support.routing import tokens
from tests.support.waiting import until


@pytest.mark.parametrize("step", ["dial", "_connect"])
async def test_a_replica_dials_again_after_a_fault(node, monkeypatch, step):
    b = node()
    await b.start(b)
    has_faulted = fault_once(monkeypatch, Mesh, step)
    a = await node().start(b, ready=False)

    await a.has_peers(1)
    assert has_faulted()


async def test_a_replica_accepts_again_after_a_fault(node, monkeypatch):
    a, b = node(), node()
    has_faulted = fault_once(monkeypatch, Mesh, "_accept")
    await b.start(b, ready=False)
    await until(has_faulted)
    await a.start(b, ready=False)

    await a.has_peers(1)


async def test_a_lost_peers_requests_are_released_though_one_faults(node, monkeypatch):
    a, b = node(), node()
    await b.start(b)
    await a.start(b)
    for _ in range(3):
        a.pick(tokens(100))
    await until(lambda: b.in_flight() == 3)

    fault_once(monkeypatch, Router, "finish")
    await a.replicas.close()

    await until(lambda: b.in_flight() == 1)
