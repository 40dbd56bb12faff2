"""`helm install`, then the chart's config and account, real Envoy and simulated pods."""

import asyncio
import contextlib
import time

import aiohttp
import pytest

from loadgen.pod import DEFAULT_MODEL, PodSettings, SimulatedPod
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.control_plane import CHART

REACH_ROUTING_S = 2.0
PROMPT = "A long document that every request asks about. " * 200


class Site:
    def __init__(self, plane, folder, session, running):
        self._plane, self._folder, self._session, self._running = plane, folder, session, running
        self.namespace = plane.namespace()
        (self.port,) = free_ports(1)
        self.pods = {}

    async def install(self, *values):
        plane, name = self._plane, self.namespace.name
        values = ",".join([f"pool.targetPorts={{{self.port}}}", *values])
        await asyncio.to_thread(plane.helm, "install", "picker", CHART, "-n", name, "--set", values)
        config = self._folder / "picker.yaml"
        config_map = plane.call("GET", f"{self.namespace.path}/configmaps/picker")
        config.write_text(config_map["data"]["picker.yaml"])
        user = {"token": self.namespace.token("picker")}
        kubeconfig = plane.write_kubeconfig(self._folder / "kubeconfig", user)
        flags = ("--config", config, "--kubeconfig", kubeconfig, "--bind", "127.0.0.1")
        self.picker = PickerProcess(self._folder, *flags)
        await asyncio.to_thread(self.picker.__enter__)
        self._running.push_async_callback(asyncio.to_thread, self.picker.__exit__)

    async def add_pod(self, name, host, **settings):
        pod = SimulatedPod(PodSettings(host=host, port=self.port, **{"time_scale": 10} | settings))
        self.pods[name] = await self._running.enter_async_context(pod)
        await self.change(self.namespace.add_pod, name, host)

    async def change(self, action, *arguments, **options):
        await asyncio.to_thread(action, *arguments, **options)

    async def ask(self, prompt="hello", request_id="any", **body):
        body = {"model": DEFAULT_MODEL, "prompt": prompt, "max_tokens": 1, **body}
        url, headers = f"{self.picker.url}/v1/completions", {"x-request-id": request_id}
        async with self._session.post(url, json=body, headers=headers) as response:
            text = await response.text()
        assert response.status == 200, text
        assert not body.get("stream") or text.rstrip().endswith("[DONE]")

    async def decide(self, request_id, prompt):
        await self.ask(prompt, request_id)
        return await asyncio.to_thread(self.picker.decision, request_id)

    async def routes_to(self, *names):
        """Under round robin: a round that began in time goes to these pods and no others."""
        deadline = time.monotonic() + REACH_ROUTING_S
        while True:
            late = time.monotonic() > deadline
            before = {name: pod.runner.metrics.finished for name, pod in self.pods.items()}
            await asyncio.gather(*(self.ask() for _ in range(2 * len(self.pods))))
            used = {n for n, pod in self.pods.items() if pod.runner.metrics.finished > before[n]}
            if used == set(names) or late:
                assert used == set(names)
                return

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)


@pytest.fixture
async def site(plane, tmp_path):
    async with aiohttp.ClientSession() as session, contextlib.AsyncExitStack() as running:
        yield Site(plane, tmp_path, session, running)


async def test_pod_changes_reach_routing_within_two_seconds(site):
    namespace = site.namespace
    await site.add_pod("a", "127.0.0.11")
    await site.install("mode=gateway", "settings.policy=round-robin")
    await site.routes_to("a")

    await site.add_pod("b", "127.0.0.12")
    await site.routes_to("a", "b")
    await site.change(namespace.set_ready, "a", False)
    await site.routes_to("b")
    await site.change(namespace.set_ready, "a", True)
    await site.routes_to("a", "b")
    await site.change(namespace.edit_pod, "b", annotations={"picker/cordoned": "true"})
    await site.routes_to("a")
    await site.change(namespace.edit_pod, "b", annotations={"picker/cordoned": None})
    await site.routes_to("a", "b")
    await site.change(namespace.delete_pod, "a", grace_s=600)
    await site.routes_to("b")
    await site.add_pod("c", "127.0.0.13")
    await site.routes_to("b", "c")
    await site.change(namespace.delete_pod, "b")
    await site.routes_to("c")

    assert 0 < site.picker.metric("picker_discovery_age_seconds") < 60


async def test_rolling_every_pod_under_load_fails_no_request(site):
    for number in (1, 2, 3):
        await site.add_pod(f"old-{number}", f"127.0.0.1{number}")
    await site.install()
    warm_endpoint = (await site.decide("warm-up", PROMPT))["endpoint"]
    warmest = next(name for name, pod in site.pods.items() if pod.endpoint == warm_endpoint)
    others = [name for name in site.pods if name != warmest]

    # Cordon the others for a moment, so that all 20 streams are on the warmest pod.
    async def cordon_others(value):
        for name in others:
            await site.change(site.namespace.edit_pod, name, annotations={"picker/cordoned": value})

    await cordon_others("true")
    await asyncio.sleep(REACH_ROUTING_S)
    long_streams = asyncio.gather(
        *(site.ask(PROMPT, stream=True, max_tokens=3000) for _ in range(20))
    )
    await site.until(lambda: len(site.pods[warmest].runner.live) == 20)
    await cordon_others(None)

    rolling = True

    async def keep_asking(number):
        while rolling:
            await site.ask(f"{PROMPT} {number}", stream=True, max_tokens=20)

    async def retire(name):
        """As a kubelet would: the pod stays Ready for a while, and then its process ends."""
        pod = site.pods[name]
        await site.change(site.namespace.delete_pod, name, grace_s=600)
        deleted_at[pod.endpoint] = time.time()
        await asyncio.sleep(REACH_ROUTING_S)
        await site.until(lambda: not pod.runner.live)
        await asyncio.sleep(0.5)  # For the last chunks to leave.
        await pod.stop()
        await site.change(site.namespace.delete_pod, name)
        return pod.settings.host

    deleted_at = {}
    load = asyncio.gather(*map(keep_asking, range(4)))
    try:
        freed_host = await retire(warmest)
        await long_streams
        reused_at = time.time()
        for name, host in zip(others, ("127.0.0.21", freed_host), strict=True):
            await site.add_pod(f"new-for-{name}", host)
            await retire(name)
    finally:
        rolling = False
        await load

    decisions = [d for d in site.picker.decisions(at_least=40) if d["time"] < reused_at]
    on_warmest = [d for d in decisions if d["endpoint"] == warm_endpoint]
    assert max(d["time"] for d in on_warmest) < deleted_at[warm_endpoint] + REACH_ROUTING_S
    assert sum(d["time"] + d["duration_s"] > deleted_at[warm_endpoint] for d in on_warmest) >= 20
    assert any(site.pods[f"new-for-{name}"].runner.metrics.finished for name in others)


async def test_new_pod_on_an_old_address_inherits_nothing(site):
    # Without events, nothing but the pod's identity can tell the picker that the cache is gone.
    await site.add_pod("old", "127.0.0.11", events=False)
    await site.install()
    await site.ask(PROMPT)
    assert (await site.decide("before", PROMPT))["predicted_cached_tokens"] > 0

    await asyncio.sleep(1)  # Creation times are in whole seconds.
    await site.change(site.namespace.add_pod, "new", "127.0.0.11")
    await asyncio.sleep(REACH_ROUTING_S)
    assert not (await site.decide("after", PROMPT))["predicted_cached_tokens"]
