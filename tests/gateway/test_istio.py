"""Two pickers and four simulated engines behind real istiod and Envoy: `make e2e-gateway`.

Envoy is configured by istiod alone, from the chart's objects and deploy/gateways/istio.yaml.
"""

import asyncio
import contextlib
import json
import socket
import sys
import time
import uuid
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from tests.gateway.clients import SteadyLoad, hit_rate, open_streams, session
from tests.gateway.nginx import Nginx
from tests.gateway.release import ENGINE_PORT, NETWORK, PICKER_PORT, Release
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, words
from tests.support.picker_process import PickerProcess
from tests.support.real_parts.control_plane import CHART, ControlPlane, run
from tests.support.real_parts.istio import IstioGateway, find_istiod, install_crds, read_crds
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.istio, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    try:
        find_istiod()
        read_crds()
    except FileNotFoundError as error:
        pytest.exit(str(error), returncode=2)
    if run("ip", "link", "show", "up").stdout.strip():
        pytest.exit("this needs a new network namespace: run `make e2e-gateway`", returncode=2)
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{NETWORK}.1/24", "dev", "lo")
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        install_crds(plane)
        start_endpoint_slices(plane)
        yield plane


def start_endpoint_slices(plane):
    flags = ["--secure-port=0", "--leader-elect=false", "--controllers=endpointslice"]
    plane.spawn("kube-controller-manager", f"--kubeconfig={plane.kubeconfig}", *flags)


@pytest.fixture(scope="module")
def installed(plane, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with (
        in_background() as beside,
        contextlib.closing(Release(plane, folder, tokenizer, beside)) as release,
    ):
        yield release


@pytest.fixture(scope="module")
def gateway(plane, installed, tmp_path_factory):
    plane.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
    folder = tmp_path_factory.mktemp("istio")
    with IstioGateway(plane, folder, f"{NETWORK}.2", installed.namespace.name) as gateway:
        yield gateway


@pytest.fixture
def release(installed, gateway):
    """Whole again, whatever the last test did to it."""
    while len(installed.engines) < 4:
        installed.start_engine()
    while len(installed.pickers) < 2:
        installed.start_picker()
    settle(installed, gateway)
    return installed


def settle(release, gateway):
    wait_until(lambda: gateway.endpoints(ENGINE_PORT) == set(release.engines))
    wait_until(lambda: gateway.endpoints(PICKER_PORT) == set(release.pickers))
    pickers = len(release.pickers)
    wait_until(lambda: release.metric("picker_peers") == pickers * (pickers - 1))


def show(what, figure):
    print(f"\n{what}: {figure}", end=" ")


async def post(gateway, body, headers=None, **options):
    """The status, the answer and the request's id."""
    headers = {"x-request-id": str(uuid.uuid4()), **(headers or {})}
    async with (
        session() as client,
        client.post(gateway.url + CHAT, json=body, headers=headers, **options) as response,
    ):
        return response.status, await response.text(), headers["x-request-id"]


def test_the_route_and_the_pool_are_accepted_and_the_docs_prove_a_hit(plane, release, gateway):
    for kind in ("httproute", "inferencepool"):
        (parent,) = plane.get(release.namespace.name, f"{kind}/picker")["status"]["parents"]
        assert {each["status"] for each in parent["conditions"]} == {"True"}
    run(sys.executable, CHART / "files" / "prove_cache_hit.py", gateway.url)


async def test_a_request_is_found_by_the_id_that_its_client_gave(release, gateway):
    _, answer, request_id = await post(gateway, chat("Hello."))
    record = release.decision(request_id)

    assert '"pack_trace_reason": false' in gateway.admin("/config_dump?resource=dynamic_listeners")
    assert (record["status"], record["completed"]) == (200, True)
    assert record["prompt_tokens"] == json.loads(answer)["usage"]["prompt_tokens"]


async def test_nginxs_messages_hit_as_often_as_istios(release, gateway, tokenizer, tmp_path):
    behind_istio = await hit_rate(gateway.url, "istio")
    pods = ",".join(engine.endpoint for engine in release.engines.values())
    flags = ["--endpoints", pods, "--tokenizer", tokenizer, "--secure-serving=false"]
    with PickerProcess(tmp_path, *flags, listen=False) as picker:
        nginx = Nginx(f"127.0.0.1:{picker.grpc_port}")
        with in_background(nginx):
            behind_nginx = await hit_rate(nginx.url, "nginx")
    show("hit rate behind Istio; with NGINX's messages", f"{behind_istio:.3f}; {behind_nginx:.3f}")

    assert behind_istio > 0.77
    assert behind_nginx > behind_istio - 0.02


async def test_new_streams_spread_and_leave_no_count_behind(release, gateway):
    async with open_streams(gateway.url, "spread", 12):
        wait_until(lambda: sum(map(release.running_on, release.engines)) == 12)
        assert min(map(release.running_on, release.engines)) >= 1
        assert release.metric("picker_requests_in_flight") == 12
    await asyncio.to_thread(wait_until, lambda: not release.metric("picker_requests_in_flight"))


async def test_a_client_that_waits_for_100_continue_is_served_and_still_checked(release, gateway):
    status, _, request_id = await post(gateway, chat(words("continue")), expect100=True)
    steered = chat("Hello.", kv_transfer_params={"remote_host": f"{NETWORK}.3"})
    refused, answer, _ = await post(gateway, steered, expect100=True)

    assert status == 200
    assert release.decision(request_id)["token_source"] == "local"
    assert (refused, json.loads(answer)["error"]["type"]) == (400, "transfer_params")


async def test_a_pod_that_istio_has_not_heard_of_costs_no_request_and_no_blame(
    plane, release, gateway
):
    plane.kill("kube-controller-manager")
    try:
        new = release.start_engine()
        wait_until(lambda: all(new in release.admin(each, "/metrics") for each in release.pickers))
        answers = [await post(gateway, chat(words(f"new {n}", 200))) for n in range(12)]
        blamed = release.metric("picker_pod_sick") + release.metric("picker_pod_full")
        trust = release.metric("picker_pod_trust_ratio") / (5 * 2)
    finally:
        start_endpoint_slices(plane)
    records = [release.decision(request_id) for *_, request_id in answers]
    release.crash_engine(new)
    release.remove_pod(new)

    ranked = [sorted(each["candidates"], key=lambda pod: pod["cost_s"]) for each in records]
    fallen_back = [
        (record["endpoint"], pods)
        for record, pods in zip(records, ranked, strict=True)
        if record["candidates"][0]["endpoint"].startswith(f"{new}:")
    ]
    assert {status for status, *_ in answers} == {200}
    assert fallen_back
    assert (blamed, trust) == (0, 1)
    for served_by, pods in fallen_back:  # By the next best pod, and not by round robin.
        costs = {each["endpoint"]: each["cost_s"] for each in pods}
        assert costs[served_by] == pods[1]["cost_s"]


async def test_a_crashed_engine_fails_no_request_that_starts_afterwards(release, gateway):
    async with SteadyLoad(gateway.url) as load:
        await load.until_sent(60)
        release.crash_engine(dead := next(iter(release.engines)))
        crashed_s = time.monotonic()
        await load.until_sent(100)
    release.remove_pod(dead)
    show("after an engine crashed", dict(outcomes := load.outcomes(crashed_s)))

    assert set(outcomes) == {"ok"}


async def test_rolling_the_pickers_and_the_engines_fails_no_request(release, gateway):
    def roll():
        for old in list(release.pickers):  # A StatefulSet stops each pod before it starts the next.
            assert release.stop_picker(old) == 0
            release.start_picker()
        for old in list(release.engines):
            release.start_engine()
            release.stop_engine(old)

    async with SteadyLoad(gateway.url) as load:
        await load.until_sent(20)
        await asyncio.to_thread(roll)
    show("while rolling", dict(load.outcomes()))

    assert set(load.outcomes()) == {"ok"}


@pytest.mark.parametrize("mode", ["FailClose", "FailOpen"])
async def test_killing_a_picker_fails_under_1_percent_of_later_requests(release, gateway, mode):
    release.install(f"gateway.failureMode={mode}")
    is_open = '"failure_mode_allow": true'
    routes = "/config_dump?resource=dynamic_route_configs"
    wait_until(lambda: (is_open in gateway.admin(routes)) == (mode == "FailOpen"))
    async with SteadyLoad(gateway.url) as load:
        await load.until_sent(20)
        release.crash_picker(dead := next(iter(release.pickers)))
        killed_s = time.monotonic()
        await load.until_sent(400)
    release.remove_pod(dead)
    show(f"after a picker was killed, with {mode}", dict(outcomes := load.outcomes(killed_s)))

    assert outcomes["ok"] > 0.99 * outcomes.total()


async def test_with_every_picker_dead_requests_fail_open(release, gateway):
    dead = list(release.pickers)
    for address in dead:
        release.crash_picker(address)
    failed = 0
    # Envoy applies its second ejection up to a second after its first.
    while failed < 100 and (await post(gateway, chat("Hello.")))[0] != 200:
        failed += 1
        await asyncio.sleep(0.1)
    statuses = [(await post(gateway, chat("Hello.")))[0] for _ in range(30)]
    for address in dead:
        release.remove_pod(address)
    show(
        "with both pickers dead",
        f"{failed} failed at ten a second, and then {dict(Counter(statuses))}",
    )

    assert set(statuses) == {200}


class EndlessPod:
    """Streams as fast as it is let, up to a bound."""

    def __init__(self, address):
        self.address, self.sent_bytes = address, 0

    async def start(self):
        app = web.Application()
        app.router.add_post(CHAT, self._stream)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.address, ENGINE_PORT).start()

    async def stop(self):
        await self._runner.cleanup()

    async def _stream(self, request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        events = b'data: {"choices":[{"text":"%s"}]}\n\n' % (b"a" * 1000) * 16
        is_endless = b"endless" in await request.read()  # A picker's probe is not.
        while is_endless and self.sent_bytes < 512 << 20:
            await response.write(events)
            self.sent_bytes += len(events)
        return response


def resident_bytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096


def test_a_client_that_never_reads_slows_its_pod_and_fills_no_picker(release, gateway):
    for address in list(release.engines):
        release.crash_engine(address)
        release.remove_pod(address)
    pod, body = EndlessPod(f"{NETWORK}.4"), json.dumps(chat("endless", stream=True))
    with in_background(pod):
        release.namespace.add_pod("endless", pod.address)
        wait_until(lambda: gateway.endpoints(ENGINE_PORT) == {pod.address})
        wait_until(
            lambda: all(pod.address in release.admin(p, "/metrics") for p in release.pickers)
        )
        before = sum(map(resident_bytes, release.pickers.values()))
        with socket.create_connection((gateway.address, 80)) as client:
            head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            sent_bytes = 0
            wait_until(lambda: pod.sent_bytes)
            while sent_bytes != pod.sent_bytes:
                sent_bytes = pod.sent_bytes
                time.sleep(2)
            grown = sum(map(resident_bytes, release.pickers.values())) - before
        release.namespace.delete_pod("endless")
    show("MiB that an unread pod sent; that the pickers grew", f"{sent_bytes >> 20}; {grown >> 20}")

    assert grown < 16 << 20
    assert sent_bytes < 128 << 20
