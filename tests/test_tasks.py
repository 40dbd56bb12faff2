"""Faults in background work are counted, logged without their message, and outlived."""

import asyncio

import pytest
import uvloop

from picker import faults as _faults
from picker import tasks as _tasks
from picker.faults import counting_faults
from picker.tasks import spawn, supervise
from tests.support.waiting import until

PROMPT = "words of a prompt"


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(_faults, "_logged", set())


@pytest.fixture
async def faults():
    counted = []
    with counting_faults(lambda: counted.append(1)):
        yield counted


async def test_a_loop_is_restarted_with_back_off_until_it_returns(faults, caplog, monkeypatch):
    waits = []

    async def sleep(wait_s):
        waits.append(wait_s)

    async def flaky():
        if len(waits) < 8:
            raise KeyError(PROMPT)

    monkeypatch.setattr(_tasks.asyncio, "sleep", sleep)
    await supervise(flaky)

    assert waits == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert len(faults) == 8
    assert caplog.text.count("KeyError while running") == 1
    assert PROMPT not in caplog.text


async def test_a_loop_outlives_the_cancelling_of_what_it_awaits(faults):
    awaited = []

    async def waiting():
        awaited.append(asyncio.get_running_loop().create_future())
        await awaited[-1]

    task = supervise(waiting)
    await until(lambda: awaited)
    awaited[0].cancel()
    await until(lambda: len(awaited) == 2)
    task.cancel()
    await asyncio.wait([task])

    assert (task.cancelled(), len(faults)) == (True, 1)


async def test_a_cancelled_loop_stays_stopped_though_it_faults_as_it_unwinds(faults):
    starts = []

    async def untidy():
        starts.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            raise KeyError

    task = supervise(untidy)
    await until(lambda: starts)
    task.cancel()
    await until(task.done)

    assert (len(starts), len(faults)) == (1, 1)


async def test_a_job_that_faults_is_noted_while_its_task_is_still_held(faults, caplog):
    async def job():
        raise KeyError(PROMPT)

    task = spawn(job())
    await until(lambda: faults)

    assert task.done()
    assert "job" in caplog.text
    assert PROMPT not in caplog.text


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_timer_that_faults_is_noted_without_its_message_or_arguments(run, caplog):
    counted = []

    def tick(text):
        raise KeyError(text)

    async def main():
        with counting_faults(lambda: counted.append(1)):
            asyncio.get_running_loop().call_later(0.001, tick, PROMPT)
            await until(lambda: counted)

    run(main())

    assert caplog.records[0].getMessage().splitlines()[0].endswith(".tick")
    assert PROMPT not in caplog.text
