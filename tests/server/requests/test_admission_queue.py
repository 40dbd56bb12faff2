"""Requests wait in the queue, and leave it served, shed or abandoned."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from picker.core.admission.ticket import Ticket
from picker.core.scoring.selector import Request
from picker.extproc.names import DROPPED_REASON
from picker.server.config import LiveConfig
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.settings import Settings
from tests.support.routing import router_with


class Pool:
    """One pod that takes a request at a time, or no pod."""

    def __init__(self, *pods, **settings):
        self.router, self.tickets = router_with(*pods, overload_threshold=1), {}
        self.config = LiveConfig(Settings(queue_budget=100, **settings))
        self.queue = AdmissionQueue(self.config, self.router)
        self.running = self.router.route(Request(), time.monotonic())

    def make_room(self):
        self.router.finish(self.running, served=True)

    async def ask(self, name, priority=0):
        self.tickets[name] = Ticket(Request, lambda: None, time.monotonic(), 1, priority)
        task = asyncio.create_task(self.queue.admit(self.tickets[name]))
        await asyncio.sleep(0)
        return task

    @property
    def sent(self):
        return [name for name, ticket in self.tickets.items() if ticket.reservation]

    def shed(self):
        _, family, *_ = self.queue.collect()
        return {each.labels["reason"]: each.value for each in family.samples if each.value}


async def test_room_for_one_lets_one_through_and_it_is_the_most_urgent():
    pool = Pool("a")
    usual, urgent = await pool.ask("usual"), await pool.ask("urgent", 1)

    pool.make_room()

    assert await urgent is None
    assert (pool.sent, pool.queue.size) == (["urgent"], 1)
    usual.cancel()


async def test_a_newcomer_does_not_take_the_room_that_opened_since_the_last_look():
    pool = Pool("a")
    await pool.ask("waiting")
    pool.make_room()

    (await pool.ask("newcomer")).cancel()

    assert pool.sent == ["waiting"]


async def test_an_abandoned_request_is_not_sent():
    pool = Pool("a")
    gone, kept = await pool.ask("gone"), await pool.ask("kept")
    gone.cancel()
    await asyncio.wait([gone])
    pool.make_room()

    await kept

    assert (pool.sent, pool.queue.size, pool.shed()) == (["kept"], 0, {})


@pytest.mark.parametrize(
    ("pods", "settings", "status", "kind", "reason"),
    [
        ("a", {"queue_size": 0}, 429, "queue_full", "rejected-saturated"),
        ("a", {"queue_timeout": 0.01}, 429, "queue_timeout", "rejected-ttl-expired"),
        ("", {"queue_size": 0}, 503, "no_endpoints", "rejected-no-endpoints"),
        ("", {"queue_timeout": 0.01}, 503, "no_endpoints", "rejected-no-endpoints"),
    ],
)
async def test_a_refusal_says_why_and_when_to_come_back(pods, settings, status, kind, reason):
    pool = Pool(*pods, **settings)

    refusal = await (await pool.ask("refused"))

    assert (refusal.status, refusal.headers[DROPPED_REASON]) == (status, reason)
    assert int(refusal.headers["retry-after"]) >= 1
    assert (pool.shed(), pool.sent, pool.queue.size) == ({kind: 1}, [], 0)


async def test_a_reload_that_shrinks_the_queue_sheds_and_one_that_turns_it_off_releases():
    pool = Pool("a")
    batch, usual = await pool.ask("batch", -1), await pool.ask("usual")

    pool.config.settings = replace(pool.config.settings, queue_size=1)
    assert (await batch).kind == "queue_full"
    pool.config.settings = replace(pool.config.settings, queue_budget=None)
    assert (await usual, pool.sent) == (None, ["usual"])


async def test_a_fault_in_the_queue_lets_every_request_go_on(monkeypatch):
    pool = Pool("a")
    waiting = [await pool.ask(name) for name in "xy"]

    monkeypatch.setattr(pool.router, "has_room", None)

    assert (await asyncio.gather(*waiting), pool.queue.size) == ([None, None], 0)


@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        ({}, False),
        ({"ttft_slo": 2}, False),
        ({"ttft_slo": 2, "tpot_slo": 0.06}, True),
        ({"admission_wait": 300}, True),
        ({"admission_wait": 300, "policy": "round-robin"}, False),
        ({"admission_wait": 300, "shadow": True}, False),
    ],
)
def test_only_the_cost_policy_holds_requests_and_only_when_asked(settings, holds):
    queue = AdmissionQueue(LiveConfig(Settings(**settings)), router_with())

    assert queue.limits.can_hold == holds
