"""A new replica takes the index from a peer, and goes on from there with the pods' own events."""

import asyncio
import contextlib
import itertools
import time

import aiohttp
import pytest

from picker.replicas import replicas as _replicas
from picker.replicas import snapshots as _snapshots
from tests.replicas.nodes import PODS
from tests.support.chats import BASE, pod
from tests.support.routing import router_with, tokens
from tests.support.waiting import until

CACHE_TOKENS = 4096


def ids(seed):
    """A prompt of 32 blocks and one token. The cache holds eight."""
    return [seed % 1000, seed // 1000, *range(511)]


def content(seed):
    return b"".join(each.to_bytes(4, "little") for each in ids(seed))


@contextlib.asynccontextmanager
async def serving(**settings):
    async with pod(cache_tokens=CACHE_TOKENS, **settings) as vllm, aiohttp.ClientSession() as http:

        async def ask(seed):
            body = {**BASE, "prompt": ids(seed)}
            async with http.post(f"{vllm.url}/v1/completions", json=body) as response:
                return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

        yield vllm, ask


async def test_newcomer_knows_what_no_replay_could_tell_it(node):
    a, b = node(), node()
    async with serving(replay_batches=0) as (vllm, ask):
        await a.start(a, pods=[vllm])
        await ask(1)
        await until(lambda: a.expected_hit(content(1), vllm.endpoint) == 512)
        a.router.response_stored("resp_1", vllm.endpoint)

        await b.start(a, pods=[vllm])

        assert b.expected_hit(content(1), vllm.endpoint) == 512
        assert b.router.pod_with_response("resp_1") == vllm.endpoint
        assert b.metric("picker_peer_inherited_pods") == 1
        # The handles came too, or their removal would mean nothing.
        for seed in range(2, 12):
            await ask(seed)
        await until(lambda: b.expected_hit(content(1), vllm.endpoint) == 0)


@pytest.mark.parametrize("replay_batches", [0, 10_000])
async def test_no_event_is_missed_or_counted_twice_under_traffic(node, replay_batches):
    replicas = [node() for _ in range(4)]
    async with serving(replay_batches=replay_batches) as (vllm, ask):
        await replicas[0].start(replicas[0], pods=[vllm])
        sent = []

        async def keep_asking():
            for seed in itertools.count():
                await ask(seed)
                sent.append(seed)

        traffic = asyncio.create_task(keep_asking())
        for older, newer in itertools.pairwise(replicas):
            await newer.start(older, pods=[vllm])
            enough = len(sent) + 3
            await until(lambda enough=enough: len(sent) > enough)
        traffic.cancel()
        last = range(len(sent) + 1, len(sent) + 11)  # They push out all that came before.
        for seed in last:
            await ask(seed)

        for each in replicas:
            await until(lambda each=each: each.expected_hit(content(last[-1]), vllm.endpoint))
            status = each.fleet.status()[vllm.endpoint]
            assert (status.restarts, status.lost_batches) == (0, 0)
            assert not any(each.expected_hit(content(seed), vllm.endpoint) for seed in sent)
        assert len({each.router.pods[vllm.endpoint].indexed_blocks for each in replicas}) == 1
        assert [each.metric("picker_peer_inherited_pods") for each in replicas] == [0, 1, 1, 1]


async def test_history_of_a_pod_without_events_is_handed_over(node):
    a, b = node(), node()
    async with serving(events=False) as (vllm, _):
        await a.start(a, pods=[vllm])
        a.router.finish(a.pick(content(1), vllm.endpoint), served=True)

        await b.start(a, pods=[vllm])

        assert b.expected_hit(content(1), vllm.endpoint) == 512


async def test_newcomer_counts_requests_that_were_already_open(node):
    a, b = node(), node()
    await a.start(a)
    a.router.first_token(a.pick(tokens(50_000)), time.monotonic())
    speed = router_with("new").pods["new"].s_per_token  # The first guess.

    await b.start(a)

    await until(b.in_flight)
    assert b.router.pods[PODS[0]].s_per_token == pytest.approx(speed)


@pytest.mark.parametrize("fault", ["not ready", "damaged", "hangs", "dies", "endless"])
async def test_newcomer_goes_on_with_the_pods_replay_when_the_peer_fails(node, monkeypatch, fault):
    a, b = node(), node()
    export = _snapshots.export_cache

    def failing_export(cache):
        yield from export(cache)
        if fault == "damaged":
            yield b"\xc1"
        for link in a.replicas._peers:
            if fault == "dies":
                link.close()
            elif fault == "hangs":
                monkeypatch.setattr(link, "send", lambda _: None)
        while fault == "endless":
            yield from export(cache)

    monkeypatch.setattr(_snapshots, "export_cache", failing_export)
    monkeypatch.setattr(_snapshots, "ANSWER_S", 0.3)
    monkeypatch.setattr(_replicas, "SNAPSHOTS_S", 0.6)
    async with serving() as (vllm, ask):
        await a.start(a, pods=[vllm], ready=fault != "not ready")
        await ask(1)
        await until(lambda: fault == "not ready" or a.expected_hit(content(1), vllm.endpoint))

        await b.start(a, pods=[vllm])

        assert b.metric("picker_peer_inherited_pods") == 0
        await until(lambda: b.expected_hit(content(1), vllm.endpoint) == 512)
        for seed in range(2, 12):
            await ask(seed)
        await until(lambda: b.expected_hit(content(1), vllm.endpoint) == 0)
