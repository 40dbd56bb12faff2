"""Discovery against a real API server, with the permissions that the chart grants."""

import asyncio
import contextlib
import ssl
import urllib.error
import urllib.parse

import aiohttp
import pytest
from aiohttp import web

from picker.discovery.kubernetes import informer as _informer
from picker.discovery.kubernetes.discovery import Discovery
from picker.discovery.kubernetes.informer import Timing
from picker.discovery.kubernetes.objects import check_selector
from picker.discovery.pool import PoolMember
from tests.support.real_parts.control_plane import POOL_GROUP, bare_crd, render_chart
from tests.support.waiting import until

QUICK = Timing(watch_s=1, overdue_s=2, list_timeout_s=3, relist_s=3600, max_backoff_s=0.2)
A, B, C = (f"127.0.0.{number}:8000" for number in (11, 12, 13))


def pool(labels=None, ports=(8000,)):
    spec = {"selector": {"matchLabels": labels or {"app": "vllm"}}}
    spec["targetPorts"] = [{"number": port} for port in ports]
    kind = {"apiVersion": f"{POOL_GROUP}/v1", "kind": "InferencePool"}
    return {**kind, "metadata": {"name": "picker"}, "spec": spec}


@pytest.fixture
def namespace(plane):
    namespace = plane.namespace()
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}"
    paths = {"Role": f"{rbac}/roles", "RoleBinding": f"{rbac}/rolebindings"}
    paths |= {"ServiceAccount": f"{namespace.path}/serviceaccounts"}
    for manifest in render_chart("mode=gateway", namespace=namespace.name):
        if manifest["kind"] in paths:
            plane.call("POST", paths[manifest["kind"]], manifest)
    plane.call("POST", namespace.pools, pool())
    return namespace


class View:
    def __init__(self, **flags):
        self.history = []
        self.discovery = Discovery(self.history.append, **flags)

    @property
    def members(self):
        return self.history[-1] if self.history else None

    async def becomes(self, *endpoints):
        await until(lambda: self.history and set(self.members) == set(endpoints))


@pytest.fixture
async def discover(plane, namespace, tmp_path, monkeypatch):
    monkeypatch.delenv("NAMESPACE", raising=False)

    async def start(user=None, server=None, **flags):
        user = user or {"token": namespace.token("picker")}
        path = plane.write_kubeconfig(tmp_path / "config", user, server, namespace.name)
        defaults = {"pool_name": "picker", "namespace": None, "pool_group": POOL_GROUP}
        defaults |= {"selector": None, "target_ports": (), "kubeconfig": path, "timing": QUICK}
        view = View(**defaults | flags)
        started.push_async_callback(view.discovery.close)
        await view.discovery.start()
        return view

    async with contextlib.AsyncExitStack() as started:
        yield start


class Relay:
    """Stands between discovery and the API server, and breaks the way that networks do."""

    def __init__(self, plane, session):
        self._plane, self._session = plane, session
        self.silent = False
        self.loses_events = False
        self.rewind_next_watch = False
        self.seen = b""
        self.lists = 0

    async def handle(self, request):
        query = dict(request.query)
        watching = "watch" in query
        self.lists += not watching
        if watching and self.rewind_next_watch:
            self.rewind_next_watch, query["resourceVersion"] = False, "1"
        headers = {"Authorization": request.headers["Authorization"]}
        url = self._plane.url + request.path
        async with self._session.get(url, params=query, headers=headers) as upstream:
            response = web.StreamResponse(status=upstream.status)
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await self._hang_if_silent()
                if not (watching and self.loses_events and b'"ERROR"' not in chunk):
                    self.seen += chunk
                    await response.write(chunk)
        await self._hang_if_silent()
        return response

    async def _hang_if_silent(self):
        if self.silent:
            await asyncio.Event().wait()


@pytest.fixture
async def relay(plane):
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.certificate))
    async with aiohttp.ClientSession(connector=connector) as session:
        relay = Relay(plane, session)
        app = web.Application()
        app.router.add_get("/{path:.*}", relay.handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        relay.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield relay
        await runner.cleanup()


async def test_members_are_the_ready_pods_that_match_and_are_not_terminating(namespace, discover):
    uid = namespace.add_pod("a", "127.0.0.11")
    namespace.add_pod("b", "127.0.0.12", ready=False)
    namespace.add_pod("c", "127.0.0.13", labels={"app": "other"})
    view = await discover()
    await view.becomes(A)
    assert view.history == [{A: PoolMember(uid)}]
    assert view.discovery.synced

    namespace.set_ready("b", True)
    await view.becomes(A, B)
    namespace.edit_pod("c", labels={"app": "vllm"})
    await view.becomes(A, B, C)
    namespace.edit_pod("a", annotations={"unrelated": "edit"})
    namespace.delete_pod("a", grace_s=600)
    await view.becomes(B, C)
    namespace.edit_pod("b", labels={"app": "other"})
    namespace.edit_pod("c", annotations={"picker/cordoned": "true"})
    await until(lambda: view.members[C].cordoned)
    assert [len(members) for members in view.history] == [1, 2, 3, 2, 1, 1]


async def test_selector_reads_every_page(namespace, discover, monkeypatch):
    monkeypatch.setattr(_informer, "_PAGE_OBJECTS", 2)
    for number in range(5):
        namespace.add_pod(f"pod-{number}", f"127.0.0.{20 + number}")
    view = await discover(pool_name=None, selector="app in (vllm, x),!y", target_ports=(80, 81))
    await until(lambda: view.history)
    assert len(view.history[0]) == 10


@pytest.mark.parametrize(
    "selector", ["a", "! a", "a=", " a == b , c != d", "x.io/a_b notin (b, c),d in ()"]
)
def test_api_server_takes_the_selectors_that_we_take(plane, selector):
    query = urllib.parse.urlencode({"labelSelector": check_selector(selector)})
    assert plane.call("GET", f"/api/v1/namespaces/default/pods?{query}")["items"] == []


async def test_pool_is_followed_as_it_is_made_edited_and_deleted(
    plane, namespace, discover, caplog
):
    namespace.add_pod("a", "127.0.0.11")
    namespace.add_pod("b", "127.0.0.12", labels={"app": "next"})
    plane.call("DELETE", f"{namespace.pools}/picker")
    view = await discover()
    await until(lambda: "does not exist" in caplog.text)
    assert not view.discovery.synced
    assert view.discovery.age_s() is None

    plane.call("POST", namespace.pools, pool())
    await view.becomes(A)
    plane.call("PATCH", f"{namespace.pools}/picker", pool({"app": "next"}, (8000, 8001)))
    await view.becomes(B, "127.0.0.12:8001")
    assert len(view.history) == 2  # Never empty in between.
    plane.call("DELETE", f"{namespace.pools}/picker")
    await view.becomes()


async def test_former_pool_group_is_read_once_its_crd_is_there(plane, namespace, discover, caplog):
    group = "inference.networking.x-k8s.io"
    namespace.add_pod("a", "127.0.0.11")
    view = await discover({"token": plane.token}, pool_group=group)
    await until(lambda: "CRD, or use --endpoint-selector" in caplog.text)

    plane.install_crds([bare_crd(group, "v1alpha2", "InferencePool", "inferencepools")])
    former = pool() | {"apiVersion": f"{group}/v1alpha2"}
    former["spec"] = {"selector": {"app": "vllm"}, "targetPortNumber": 8000}
    plane.call("POST", f"/apis/{group}/v1alpha2/namespaces/{namespace.name}/inferencepools", former)
    await view.becomes(A)


async def test_missing_permission_is_explained_once(namespace, discover, relay, caplog):
    view = await discover({"token": namespace.token("default")}, relay.url)
    await until(lambda: relay.lists >= 3)
    assert caplog.text.count("grant list and watch on inferencepools") == 1
    assert not view.discovery.synced


def test_charts_account_can_read_nothing_else(plane, namespace):
    token = namespace.token("picker")
    for method, path in [
        ("GET", f"{namespace.path}/secrets"),
        ("GET", "/api/v1/namespaces/default/pods"),
        ("GET", namespace.pools),
        ("DELETE", f"{namespace.path}/pods/a"),
    ]:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            plane.call(method, path, token=token)


async def test_ghost_pods_leave_after_a_410_a_blank_address_and_silence(namespace, discover, relay):
    for name, endpoint in zip("abc", (A, B, C), strict=True):
        namespace.add_pod(name, endpoint.partition(":")[0])
    by_label = {"pool_name": None, "selector": "app=vllm", "target_ports": (8000,)}
    view = await discover(server=relay.url, **by_label)
    await view.becomes(A, B, C)

    relay.loses_events = True
    namespace.delete_pod("a")
    relay.rewind_next_watch = True
    await view.becomes(B, C)
    assert b'"code":410' in relay.seen

    relay.loses_events = False
    namespace.set_status("b", podIP=None, podIPs=None)
    await view.becomes(C)

    relay.silent = True
    namespace.delete_pod("c")
    await until(lambda: view.discovery.age_s() > QUICK.watch_s + QUICK.overdue_s)
    assert set(view.members) == {C}
    relay.silent = False
    await view.becomes()
    assert view.discovery.age_s() < QUICK.watch_s + QUICK.overdue_s


async def test_timer_finds_what_a_healthy_looking_watch_missed(namespace, discover, relay):
    namespace.add_pod("a", "127.0.0.11")
    relay.loses_events = True
    view = await discover(server=relay.url, timing=Timing(watch_s=1, relist_s=1))
    await view.becomes(A)
    namespace.delete_pod("a")
    await view.becomes()


async def test_rotated_token_is_taken_up(plane, namespace, discover, tmp_path, caplog):
    token_file = tmp_path / "token"
    token_file.write_text(namespace.token("picker", bound_secret="first") + "\n")
    view = await discover({"tokenFile": str(token_file)})
    await view.becomes()

    revoked = token_file.read_text().strip()
    plane.call("DELETE", f"{namespace.path}/secrets/first")
    await until(lambda: caplog.text.count("answered 401") == 2)
    namespace.add_pod("a", "127.0.0.11")
    token_file.write_text(namespace.token("picker"))
    await view.becomes(A)
    assert revoked not in caplog.text


async def test_pool_stands_while_the_api_server_restarts(plane, namespace, discover):
    namespace.add_pod("a", "127.0.0.11")
    view = await discover()
    await view.becomes(A)

    plane.kill("kube-apiserver")
    await until(lambda: view.discovery.age_s() > 2)
    await asyncio.to_thread(plane.start_api_server)
    assert len(view.history) == 1
    namespace.add_pod("b", "127.0.0.12")
    await view.becomes(A, B)
    assert len(view.history) == 2
