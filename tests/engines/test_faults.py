"""Large pools, floods, and links and routes that fail."""

import asyncio
import ssl
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web

from picker.core.facts import EventsLost, MetricsScraped, PodMetrics, TokensStored
from picker.discovery.pool import PoolMember
from picker.engines import intervals as _intervals
from picker.engines import pod_api as _pod_api
from picker.engines.events import silence as _silence
from picker.engines.events import sockets as _sockets
from picker.engines.events import stream as _stream
from picker.engines.events import subscription as _subscription
from picker.engines.fleet import Fleet
from picker.engines.pod_api import PodApi
from picker.server.pod_client import pod_session
from tests.e2e.envoy.test_tls import certificate
from tests.engines.scripted_pod import ScriptedPod, removed, stored
from tests.support.waiting import until


class Relay:
    """Stands between a publisher and us, and drops whole batches or swallows everything."""

    def __init__(self, port):
        self.port = port
        self.to_drop = 0
        self.links, self.swallowing = [], set()

    async def serve(self, reader, writer):
        self.links.append(writer)
        pod_reader, pod_writer = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(
            self._copy(lambda: reader.read(65536), pod_writer, writer),
            self._copy(self._messages(pod_reader).__anext__, writer, writer),
        )

    async def _copy(self, read, writer, link):
        try:
            while data := await read():
                if link not in self.swallowing:
                    writer.write(data)
        except (ConnectionError, EOFError):
            pass
        finally:
            writer.close()

    async def _messages(self, reader):
        for size in (10, 1, 53):  # ZMTP's greeting comes in steps.
            yield await reader.readexactly(size)
        message = b""
        while True:
            (flags,) = head = await reader.readexactly(1)
            size = await reader.readexactly(8 if flags & 2 else 1)
            message += head + size + await reader.readexactly(int.from_bytes(size))
            if flags & 1:  # More frames follow.
                continue
            if self.to_drop and not flags & 4:  # 4 marks a command, such as a heartbeat.
                self.to_drop -= 1
            else:
                yield message
            message = b""


@pytest.mark.parametrize("replay", [True, False])
async def test_link_that_drops_batches_and_then_swallows_all(rig, monkeypatch, replay):
    monkeypatch.setattr(_subscription, "MUTE_S", 0.1)
    pod = await rig.pod(replay=replay)
    show_prefills(pod, 0, 0)
    relay = Relay(pod.events.port)
    evicted, kept = [1, 2, 3, 4], [5, 6, 7, 8]
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as server:
        await rig.watch(pod, kv_events_port=server.sockets[0].getsockname()[1])
        await pod.events.subscribed()
        pod.events.publish(stored(1, tokens=evicted))
        await rig.applied(pod, 1)
        relay.to_drop = 50
        for handle in range(1, 51):
            pod.events.publish(removed(handle))
        pod.events.publish(stored(99, tokens=kept))
        await until(lambda: 99 in rig.handles())
        assert rig.status(pod).lost_batches == (0 if replay else 50)
        assert bool(rig.seen(EventsLost)) != replay
        if replay:
            assert (rig.cached_tokens(pod, evicted), rig.cached_tokens(pod, kept)) == (0, 4)

        relay.swallowing.update(relay.links)
        for tokens in range(1000, 1_000_000, 1000):
            show_prefills(pod, tokens, 1)
            await pod.scraped_again()
            if len(relay.links) > len(relay.swallowing):
                break
        await until(lambda: rig.status(pod).events_connected)
        await pod.events.subscribed()
        pod.events.publish(stored(100))
        await until(lambda: 100 in rig.handles())


@pytest.mark.parametrize(("other_work_ms", "steps_a_turn"), [(0, 3), (5, 7), (100, 11)])
async def test_events_keep_their_share_of_a_busy_loop(monkeypatch, other_work_ms, steps_a_turn):
    used = Counter()
    clock = SimpleNamespace(thread_time=lambda: (0.75 * used["steps"] + used["other"]) / 1000)
    clock.monotonic = clock.thread_time
    monkeypatch.setattr(_sockets, "time", clock)
    sockets = _sockets.Sockets()
    sockets.work_in_turns(lambda: used.update(steps=1) or True)
    for _ in range(10):
        used.update(other=other_work_ms)
        await asyncio.sleep(0)
    sockets.close()
    assert used["steps"] == 10 * steps_a_turn


def show_prefills(pod, tokens, requests):
    pod.series = (
        f"vllm:prefix_cache_queries_total {tokens}\nvllm:prefix_cache_hits_total 0\n"
        f"vllm:request_prefill_time_seconds_count {requests}\n"
        'vllm:cache_config_info{block_size="16"} 1\n'
    )


async def test_busy_pod_that_sends_no_events_raises_a_warning(rig, monkeypatch, caplog):
    monkeypatch.setattr(_silence, "GRACE_S", 0)
    pod = await rig.pod(replay=False)
    show_prefills(pod, 0, 0)
    await rig.watch(pod)
    show_prefills(pod, 15_000, 1000)  # Too short to fill a block.
    for _ in range(2):
        await pod.scraped_again()
    assert not rig.status(pod).events_silent
    show_prefills(pod, 25_000, 1001)
    await until(lambda: rig.status(pod).events_silent)
    await pod.scraped_again()
    assert caplog.text.count("is storing blocks but sends no KV events") == 1
    pod.events.publish(stored(1))
    await until(lambda: not rig.status(pod).events_silent)


def test_metrics_that_lag_behind_their_events_are_no_silence():
    silence = _silence.SilenceDetector()

    def scrape(now_s, tokens, batches):
        metrics = PodMetrics(
            cache_query_tokens_total=tokens, cache_hit_tokens_total=0, block_size=16
        )
        silence.begins(metrics, batches, now_s)
        return silence.lasting

    assert not any([scrape(0, 0, 0), scrape(1, 0, 1), scrape(4, 2000, 1), scrape(60, 2000, 1)])
    assert [scrape(61, 4000, 1), scrape(70, 4000, 1)] == [False, True]


@pytest.mark.parametrize(("now_s", "tokens"), [(11, 0), (400, 2000)], ids=["restart", "idle"])
def test_a_silence_ends_with_its_evidence(now_s, tokens):
    silence = _silence.SilenceDetector()

    def scrape(now_s, tokens):
        metrics = PodMetrics(
            cache_query_tokens_total=tokens, cache_hit_tokens_total=0, block_size=16
        )
        silence.begins(metrics, 0, now_s)
        return silence.lasting

    assert [scrape(0, 0), scrape(1, 2000), scrape(10, 2000)] == [False, False, True]
    assert not scrape(now_s, tokens)
    assert [scrape(500, 4000), scrape(510, 4000)] == [False, True]


async def test_pod_whose_events_we_hold_back_is_not_called_silent(rig, monkeypatch):
    monkeypatch.setattr(_silence, "GRACE_S", 0)
    pod = await rig.pod()
    show_prefills(pod, 0, 0)
    await rig.watch()
    rig.fleet.hold_events()
    rig.set_members(pod.name)
    await pod.scraped_again()
    show_prefills(pod, 25_000, 1)
    for _ in range(2):
        await pod.scraped_again()
    assert not rig.status(pod).events_silent


async def test_metrics_that_show_unannounced_blocks_prompt_a_replay(rig, monkeypatch):
    monkeypatch.setattr(_stream, "IDLE_POLL_S", 600)
    pod = await rig.pod()
    show_prefills(pod, 0, 0)
    await rig.watch(pod)
    pod.events.publish(stored(1), lost=True)
    show_prefills(pod, 2000, 1)
    await until(lambda: rig.handles() == [1])


async def test_flood_from_one_pod_leaves_turns_for_another(rig):
    flooding, calm = await rig.pod(replay=False), await rig.pod(replay=False)
    await rig.watch(flooding, calm)
    for number in range(10_000):
        flooding.events.publish(stored(number))
    calm.events.publish(stored(1))
    await rig.applied(flooding, 10_000)
    assert [each.pod for each in rig.seen(TokensStored)].index(calm.name) < 9000


async def test_batches_gathered_when_a_pod_hangs_up_are_not_lost(rig, monkeypatch):
    pod = await rig.pod(replay=False)
    await rig.watch(pod)
    await pod.events.subscribed()
    monkeypatch.setattr(_sockets, "GATHER_S", 1.0)
    pod.events.publish(stored(1))
    await rig.applied(pod, 1)  # This starts the wait.
    pod.events.publish(stored(2))
    for _ in range(3):
        await pod.scraped_again()
    pod.events.close()
    await until(lambda: rig.handles() == [1, 2])


async def test_flood_behind_a_gap_is_bounded_and_its_loss_counted(rig, monkeypatch):
    monkeypatch.setattr(_stream, "MAX_HELD_BATCHES", 10)
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.replay_is_mute = True
    for number in range(100):
        pod.events.publish(stored(number), lost=number == 1)
    await rig.applied(pod, 99)
    assert rig.handles() == [0, *range(2, 100)]
    assert rig.status(pod).lost_batches == len(rig.seen(EventsLost)) == 1


async def overtake_live_batches(rig):
    """A replay brings batches 20 to 29 while those from 1 on are still on their way."""
    pod = await rig.pod()
    await rig.watch(pod)
    await pod.events.subscribed()
    pod.events.publish(stored(0))
    await rig.applied(pod, 1)
    for number in range(1, 30):
        pod.events.publish(stored(number), lost=True)
    late = {number: pod.events.buffer.pop(number) for number in range(20)}
    await until(lambda: 29 in rig.handles())
    return pod, late


async def test_live_batches_that_a_replay_has_overtaken_are_no_restart(rig):
    pod, late = await overtake_live_batches(rig)
    for number in range(1, 20):
        pod.events.send_frames([b"", number.to_bytes(8), late[number]])
    pod.events.publish(stored(30))
    await until(lambda: 30 in rig.handles())
    assert rig.status(pod).restarts == 0
    assert rig.handles() == [0, *range(20, 31)]


async def test_restart_that_looks_like_overtaken_batches_is_found_by_replay(rig):
    pod, _ = await overtake_live_batches(rig)
    pod.events.forget_everything()
    for number in range(3):
        pod.events.publish(stored(100 + number), lost=number < 2)
    await until(lambda: rig.handles()[-3:] == [100, 101, 102])
    assert rig.status(pod).restarts == 1


async def test_time_behind_on_events_is_known_and_ends_when_all_are_read():
    sockets, left = _sockets.Sockets(), [True]
    sockets.work_in_turns(lambda: left[0])
    await until(lambda: sockets.behind_s() > 0.03)
    left[0] = False
    await until(lambda: sockets.behind_s() == 0)
    sockets.close()


async def test_batches_set_free_by_a_replay_let_other_work_run(rig, monkeypatch):
    monkeypatch.setattr(_sockets, "_TURN_S", 0.0002)
    pod = await rig.pod()
    await rig.watch(pod)
    for number in range(2000):
        pod.events.publish(stored(number), lost=number == 1)
    counts = {0}
    async with asyncio.timeout(60):
        while max(counts) < 2000:
            counts.add(rig.status(pod).event_batches)
            await asyncio.sleep(0)
    assert rig.handles() == list(range(2000))
    assert len(counts) > 10


async def test_three_replicas_each_keep_one_scrape_open_on_each_of_100_slow_pods(rig, monkeypatch):
    monkeypatch.setattr(_pod_api, "TIMEOUT_S", 600)
    page = b'vllm:unused_bucket{engine="0",le="1"} 1\n' * 5000 + b"vllm:kv_cache_usage_perc 0.5\n"
    open_now, most_open, scrapes = Counter(), Counter(), Counter()

    async def slow_page(request):
        pair = request.host, request.headers["authorization"]
        open_now[pair] += 1
        most_open[pair] = max(most_open[pair], open_now[pair])
        await asyncio.sleep(0.3)
        open_now[pair] -= 1
        scrapes[pair] += 1
        return web.Response(body=page)

    pods = [await rig.pod(ranks=0) for _ in range(100)]
    for pod in pods:
        pod.overrides["/metrics"] = slow_page
    monkeypatch.setattr(_intervals, "MODELS_S", 600)
    fleets = [Fleet(rig.session, rig.observe, api_key=f"replica-{n}") for n in range(3)]
    try:
        for fleet in fleets:
            fleet.set_members({pod.name: PoolMember() for pod in pods})
        async with asyncio.timeout(120):
            while len(scrapes) < 300 or min(scrapes.values()) < 2:
                for pod in pods:
                    fleets[0].scrape_now(pod.name)
                await asyncio.sleep(0.05)
    finally:
        for fleet in fleets:
            await fleet.close()
    assert set(most_open.values()) == {1}
    assert {each.metrics.kv_usage for each in rig.seen(MetricsScraped)} == {0.5}


def test_large_pool_is_read_less_often_and_not_all_at_once():
    pace = _intervals.Intervals()
    waits = []
    for pace.pods in (4, 100, 1000):
        waits.append((pace.busy_s, pace.idle_s))
    assert waits == [(0.5, 0.5), (1, 3), (3, 3)]
    assert len({pace.due(3) for _ in range(100)}) > 1
    assert [pace.backed_off_s(last) for last in (None, 0.5, 3)] == [0.5, 1, 4]


@pytest.mark.parametrize("sign", ["failed request", "event", "hang-up"])
async def test_idle_pod_is_scraped_early_at_a_sign_of_change(rig, monkeypatch, sign):
    monkeypatch.setattr(_intervals.Intervals, "idle_s", 600)
    pod = await rig.pod()
    await rig.watch(pod)
    assert pod.asked("/metrics") == 1
    if sign == "failed request":
        rig.fleet.scrape_now(pod.name)
    elif sign == "event":
        pod.events.publish(stored(1))
    else:
        pod.events.close()
    await until(lambda: pod.asked("/metrics") > 1)


async def test_hanging_then_empty_metrics_are_unknown_and_refuse_no_pod(rig, monkeypatch):
    pods = [await rig.pod() for _ in range(4)]
    await rig.watch(*pods)
    monkeypatch.setattr(_pod_api, "TIMEOUT_S", 0.3)
    for pod in pods:
        pod.overrides["/metrics"] = lambda _: asyncio.Event().wait()
    await until(lambda: all(rig.status(pod).metrics_fault == "timeout" for pod in pods))
    assert not rig.fleet.refusing()
    pods[0].events.publish(stored(1))
    await until(lambda: rig.cached_tokens(pods[0], range(4)) == 4)
    pods[0].answer("/metrics", text="")
    pods[1].answer("/metrics", text="vllm:kv_cache_usage_perc NaN\n")
    for pod in pods[:2]:
        await until(lambda pod=pod: rig.seen(MetricsScraped, pod)[-1].metrics.kv_usage is None)


@pytest.mark.parametrize(
    "page", [b"#" * (8 << 20) + b"\n", b"vllm:num_requests_running 1\n" * 20_001], ids=len
)
async def test_page_past_a_limit_is_a_named_fault(rig, page):
    pod = await rig.pod()
    await rig.watch(pod)
    pod.answer("/metrics", body=page)
    await until(lambda: rig.status(pod).metrics_fault == "too_large")
    assert not rig.fleet.refusing()


async def test_event_port_that_is_shut_for_a_moment_raises_no_warning(rig, monkeypatch, caplog):
    monkeypatch.setattr(_intervals.Intervals, "port_check_s", 600)
    pod = await rig.pod()
    await rig.watch(pod)
    pod.events.close()
    await until(lambda: rig.status(pod).refused_event_ports)
    asked = pod.asked("/v1/models")
    await until(lambda: pod.asked("/v1/models") > asked + 2)
    assert "no KV events on port" not in caplog.text


async def test_events_that_are_off_are_named_though_a_neighbour_is_down(rig, closed_port):
    pod = await rig.pod(ranks=0)
    await rig.watch(pod, SimpleNamespace(name=f"127.0.0.1:{closed_port}"))
    await until(lambda: rig.status(pod).events_fault == "off")


async def test_page_is_read_whatever_shape_its_answer_changes_to(rig):
    pod = await rig.pod()

    async def chunked(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"vllm:kv_cache_usage_perc 0.75\n")
        return response

    await rig.watch(pod)
    await pod.scraped_again()
    pod.overrides["/metrics"] = chunked
    await until(lambda: rig.seen(MetricsScraped)[-1].metrics.kv_usage == 0.75)
    assert rig.status(pod).scrape_failures == 0


async def test_pod_behind_tls_is_never_sent_the_key_in_clear(tmp_path):
    identity = certificate(tmp_path, "pod", certificate(tmp_path, "ca"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    pod = ScriptedPod([])
    await pod.start(ssl_context=context)
    async with pod_session(SimpleNamespace(pods_use_tls=True, pod_ca_file=None)) as session:
        api = PodApi(session, pod.name, "sesame")
        for _ in range(2):
            assert (await api.metrics()).total.kv_usage == 0.25
    await pod.close()
