"""Replicas find each other through a real API server, with the chart's own account."""

import asyncio
import socket

import pytest

from picker._errors import InputError
from picker.replicas import _replicas
from picker.replicas._kubernetes import Siblings
from tests.replicas.nodes import until
from tests.support.control_plane import CHART, ControlPlane

OURS = {"app.kubernetes.io/name": "picker", "app.kubernetes.io/instance": "picker"}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture
def site(plane, tmp_path):
    namespace = plane.namespace()
    plane.helm("install", "picker", CHART, "-n", namespace.name)
    user = {"token": namespace.token("picker")}
    return namespace, plane.write_kubeconfig(tmp_path / "kubeconfig", user)


def add_replica(namespace, name, address, *, deployment="picker", revision="aaa", labels=OURS):
    labels = labels | {"pod-template-hash": revision, "app.kubernetes.io/version": revision}
    namespace.add_pod(name, address, ready=False, labels=labels)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{deployment}-{revision}"}
    namespace.edit_pod(name, ownerReferences=[owner | {"uid": revision, "controller": True}])


@pytest.mark.parametrize("labels", [OURS, {"some-other-charts": "epp"}], ids=["ours", "other"])
async def test_old_new_and_draining_pods_of_our_deployment_are_peers(site, monkeypatch, labels):
    namespace, kubeconfig = site
    add_replica(namespace, "own", "10.0.0.1", labels=labels)
    add_replica(namespace, "old", "10.0.0.2", labels=labels)
    add_replica(namespace, "another-pools", "10.0.0.3", deployment="picker-b", labels=labels)
    namespace.add_pod("vllm", "10.0.0.4")
    monkeypatch.setenv("POD_NAME", "own")
    siblings, seen = Siblings(kubeconfig, namespace.name), [None]
    assert await siblings.find_own_pod()
    following = asyncio.create_task(siblings.follow(9004, seen.append))
    await until(lambda: seen[-1] == {"10.0.0.2:9004"})

    namespace.delete_pod("old", grace_s=600)
    add_replica(namespace, "new", "fd00::5", revision="bbb", labels=labels)
    await until(lambda: seen[-1] == {"10.0.0.2:9004", "[fd00::5]:9004"})

    namespace.delete_pod("old")
    await until(lambda: seen[-1] == {"[fd00::5]:9004"})
    following.cancel()
    await asyncio.gather(following, return_exceptions=True)


async def test_replicas_join_by_themselves_even_if_ones_port_is_taken(
    site, node, monkeypatch, caplog, request
):
    namespace, kubeconfig = site
    cluster = {"on_kubernetes": True, "kubeconfig": kubeconfig, "namespace": namespace.name}
    a, b = node(), node("127.0.0.2")
    b.port = a.port
    squatter = socket.socket()
    request.addfinalizer(squatter.close)
    squatter.bind((b.host, b.port))
    add_replica(namespace, "a", a.host)
    add_replica(namespace, "b", b.host)
    monkeypatch.setattr(socket, "gethostname", lambda: "a")
    await a.start(**cluster)
    monkeypatch.setattr(socket, "gethostname", lambda: "b")

    def taken():
        raise InputError("--peer-port: cannot listen")

    b.bind = taken
    await b.start(**cluster)

    await asyncio.gather(a.has_peers(1), b.has_peers(1))
    assert "--peer-port: cannot listen" in caplog.text


@pytest.mark.parametrize(
    ("account", "said"), [("picker", "set POD_NAME"), ("default", "grant list and watch on pods")]
)
async def test_picker_that_cannot_find_itself_serves_alone(
    site, node, caplog, monkeypatch, account, said
):
    monkeypatch.setattr(_replicas, "FIND_PEERS_S", 0.1)
    namespace, kubeconfig = site
    namespace.plane.write_kubeconfig(kubeconfig, {"token": namespace.token(account)})
    caplog.set_level("INFO")

    alone = await node().start(on_kubernetes=True, kubeconfig=kubeconfig, namespace=namespace.name)

    await until(lambda: said in caplog.text)
    assert alone.pick(None) is not None
