"""Replicas find each other through a real API server, with the chart's own account."""

import asyncio
from contextlib import ExitStack

import pytest

from loadgen.pod import write_tokenizer
from picker.replicas import replicas as _replicas
from picker.replicas.kubernetes import PeerDiscovery
from tests.support.background import in_background
from tests.support.chats import pod
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.control_plane import CHART, ControlPlane
from tests.support.waiting import until, wait_until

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
    monkeypatch.delenv("POD_NAME", raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "own")
    peers, seen = PeerDiscovery(kubeconfig, namespace.name), [None]
    assert await peers.find_own_pod()
    following = asyncio.create_task(peers.follow(9004, seen.append))
    await until(lambda: seen[-1] == {"10.0.0.2:9004"})

    namespace.delete_pod("old", grace_s=600)
    add_replica(namespace, "new", "fd00::5", revision="bbb", labels=labels)
    await until(lambda: seen[-1] == {"10.0.0.2:9004", "[fd00::5]:9004"})

    namespace.delete_pod("old")
    await until(lambda: seen[-1] == {"[fd00::5]:9004"})
    following.cancel()
    await asyncio.gather(following, return_exceptions=True)


async def test_stateful_sets_pod_has_the_deployment_that_it_replaces_as_peers(site, monkeypatch):
    namespace, kubeconfig = site
    add_replica(namespace, "old", "10.0.0.2")
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "picker", "uid": "set"}
    for name, address in [("picker-0", "10.0.0.10"), ("picker-1", "10.0.0.11")]:
        namespace.add_pod(name, address, labels=OURS | {"controller-revision-hash": name})
        namespace.edit_pod(name, ownerReferences=[owner | {"controller": True}])
    monkeypatch.setenv("POD_NAME", "picker-0")
    peers, seen = PeerDiscovery(kubeconfig, namespace.name), [None]
    assert await peers.find_own_pod()
    following = asyncio.create_task(peers.follow(9004, seen.append))
    await until(lambda: seen[-1] == {"10.0.0.2:9004", "10.0.0.11:9004"})
    following.cancel()
    await asyncio.gather(following, return_exceptions=True)


def test_pickers_join_and_hand_over_by_themselves_even_if_ones_port_is_taken(
    site, tmp_path, monkeypatch
):
    namespace, kubeconfig = site
    vllm, (peer_port,) = pod(), free_ports(1)
    with in_background(vllm), ExitStack() as running:
        host, _, port = vllm.endpoint.partition(":")
        namespace.add_pod("vllm", host)
        flags = ["--endpoint-selector=app=vllm", f"--endpoint-target-ports={port}"]
        flags += [f"--kubeconfig={kubeconfig}", f"--pool-namespace={namespace.name}"]
        flags += [f"--bind={host}", f"--peer-port={peer_port}", f"--secret-file={tmp_path}/secret"]
        flags += [f"--tokenizer={write_tokenizer(tmp_path)}"]

        def start(name):
            add_replica(namespace, name, host)
            monkeypatch.setenv("POD_NAME", name)
            return running.enter_context(PickerProcess(tmp_path / name, *flags, listen=False))

        old, new = start("old"), start("new")

        wait_until(lambda: old.metric("picker_peers") == new.metric("picker_peers") == 1)
        assert new.metric("picker_peer_inherited_pods") == 1
        assert "--peer-port: cannot listen" in new.output()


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
