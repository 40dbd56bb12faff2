"""Requests wait in the queue, and leave it served, shed or abandoned."""

import asyncio

import pytest
from msgspec.structs import replace

from picker.extproc.events import Route
from picker.extproc.names import DROPPED_REASON
from picker.server.config import LiveConfig
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.settings import Settings


class Pool:
    """Has `room` for so many more requests; None is a pool with no pod."""

    def __init__(self, room, **settings):
        self.room, self.sent = room, []
        self.config = LiveConfig(Settings(queue_budget=0.1, **settings))
        self.queue = AdmissionQueue(self.config)

    def _has_room(self, budget_s):
        return None if self.room is None else self.room > 0 or budget_s > 1000

    async def ask(self, name, priority=0):
        def send():
            self.room -= 1
            self.sent.append(name)
            return Route(name)

        admitted = self.queue.admit(
            self._has_room, send, priority=priority, tenant=None, destination=None, tokens=1
        )
        task = asyncio.create_task(admitted)
        await asyncio.sleep(0)
        return task

    def shed(self):
        _, family = self.queue.collect()
        return {each.labels["reason"]: each.value for each in family.samples if each.value}


async def test_room_for_one_lets_one_through_and_it_is_the_most_urgent():
    pool = Pool(room=1)
    first, usual, urgent = (
        await pool.ask("first"),
        await pool.ask("usual"),
        await pool.ask("urgent", 1),
    )
    assert first.done()

    pool.room = 1

    assert await urgent == Route("urgent")
    assert (pool.sent, pool.queue.size) == (["first", "urgent"], 1)
    usual.cancel()


async def test_a_newcomer_does_not_take_the_room_that_opened_since_the_last_look():
    pool = Pool(room=0)
    await pool.ask("waiting")
    pool.room = 1

    (await pool.ask("newcomer")).cancel()

    assert pool.sent == ["waiting"]


async def test_a_request_abandoned_just_as_room_opens_is_not_sent():
    pool = Pool(room=0)
    gone, kept = await pool.ask("gone"), await pool.ask("kept")
    pool.room = 2
    asyncio.get_running_loop().call_soon(gone.cancel)

    await asyncio.gather(kept, await pool.ask("new"))

    assert (pool.sent, pool.queue.size, pool.shed()) == (["kept", "new"], 0, {})


@pytest.mark.parametrize(
    ("room", "settings", "status", "kind", "reason"),
    [
        (0, {"queue_size": 0}, 429, "queue_full", "rejected-saturated"),
        (0, {"queue_timeout": 0.01}, 429, "queue_timeout", "rejected-ttl-expired"),
        (None, {"queue_size": 0}, 503, "no_endpoints", "rejected-no-endpoints"),
        (None, {"queue_timeout": 0.01}, 503, "no_endpoints", "rejected-no-endpoints"),
    ],
)
async def test_a_refusal_says_why_and_when_to_come_back(room, settings, status, kind, reason):
    pool = Pool(room, **settings)

    refusal = await (await pool.ask("refused"))

    assert (refusal.status, refusal.headers[DROPPED_REASON]) == (status, reason)
    assert int(refusal.headers["retry-after"]) >= 1
    assert (pool.shed(), pool.sent, pool.queue.size) == ({kind: 1}, [], 0)


async def test_a_reload_that_shrinks_the_queue_sheds_and_one_that_turns_it_off_releases():
    pool = Pool(room=0)
    batch, usual = await pool.ask("batch", -1), await pool.ask("usual")

    pool.config.settings = replace(pool.config.settings, queue_size=1)
    assert (await batch).kind == "queue_full"
    pool.config.settings = replace(pool.config.settings, queue_budget=None)
    assert await usual == Route("usual")
