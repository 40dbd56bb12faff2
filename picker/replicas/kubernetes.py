"""Peer discovery on Kubernetes: the other pods of our own workload, by list and watch alone."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct

from picker.discovery import join_endpoint
from picker.discovery.kubernetes import Informer, Metadata, Pod, Query, default_namespace
from picker.tasks import supervise

# They narrow the watch. Other labels can differ from pod to pod, or between releases.
_LASTING_LABELS = (
    "app",
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "inferencepool",
    "llm-d-router-gateway",
    "llm-d-router-standalone",
)
_HINTS = {403: "grant list and watch on pods, or give --peers"}

_log = logging.getLogger(__name__)


class _Owner(Struct, frozen=True):
    name: str = ""
    controller: bool = False


class _Metadata(Metadata, frozen=True, rename="camel"):
    labels: dict[str, str] | None = None  # All of them.
    owner_references: tuple[_Owner, ...] | None = None


class _OwnedPod(Pod, frozen=True):
    metadata: _Metadata


class PeerDiscovery:
    """Finds our own pod, then follows the addresses of the pods with the same owner."""

    def __init__(self, kubeconfig: Path | None, pool_namespace: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._pool_namespace = pool_namespace
        self._name = os.environ.get("POD_NAME") or socket.gethostname()
        self._namespace = ""
        self._own: _OwnedPod | None = None

    async def find_own_pod(self) -> bool:
        """False outside the cluster, and in a pod that no workload made."""
        # In a pod the default namespace is our own, which need not be the pool's.
        choices = [self._pool_namespace, os.environ.get("NAMESPACE")]
        choices.insert(2 if self._kubeconfig else 0, await default_namespace(self._kubeconfig))
        self._namespace = next(filter(None, choices), "default")
        listed: asyncio.Queue[Mapping[str, _OwnedPod]] = asyncio.Queue()
        query = self._query({"fieldSelector": f"metadata.name={self._name}"})
        informer = Informer(self._kubeconfig, query, _OwnedPod, lambda pod: pod, listed.put_nowait)
        watching = supervise(informer.run)
        try:
            self._own = (await listed.get()).get(self._name)
        finally:
            watching.cancel()
            await asyncio.gather(watching, return_exceptions=True)
        if self._own is None:
            _log.info(
                "no pod %s/%s is ours, so other replicas are not looked for: "
                "set POD_NAME, or give --peers",
                self._namespace,
                self._name,
            )
        return self._own is not None and _workload_of(self._own) is not None

    async def follow(self, port: int, on_change: Callable[[set[str]], None]) -> None:
        assert self._own is not None
        workload, labels = _workload_of(self._own), self._own.metadata.labels or {}

        def address_of(pod: _OwnedPod) -> str | None:
            # Ready or not: one that is draining still has requests in flight.
            if pod.metadata.name == self._name or pod.status.phase != "Running":
                return None
            try:
                host = str(ipaddress.ip_address(pod.status.pod_ip))
            except ValueError:
                return None
            return join_endpoint(host, port) if _workload_of(pod) == workload else None

        def report(addresses: Mapping[str, str]) -> None:
            on_change(set(addresses.values()))

        selector = ",".join(f"{key}={labels[key]}" for key in _LASTING_LABELS if key in labels)
        query = self._query({"labelSelector": selector})
        await Informer(self._kubeconfig, query, _OwnedPod, address_of, report).run()

    def _query(self, selectors: dict[str, str]) -> Query:
        path = f"/api/v1/namespaces/{self._namespace}/pods"
        return Query(path, selectors, f"the picker's pods in namespace {self._namespace}", _HINTS)


def _workload_of(pod: _OwnedPod) -> str | None:
    """A Deployment names each ReplicaSet after itself and a hash, so old and new pods agree."""
    labels = pod.metadata.labels or {}
    revision = labels.get("pod-template-hash") or labels.get("rollouts-pod-template-hash")
    for owner in pod.metadata.owner_references or ():
        if owner.controller:
            return owner.name.removesuffix(f"-{revision}") if revision else owner.name
    return None
