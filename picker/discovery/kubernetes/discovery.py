"""The pool's members, from an InferencePool or from a label selector."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from picker.discovery.kubernetes.api import default_namespace
from picker.discovery.kubernetes.informer import DEFAULT_TIMING, Informer, Query, Timing
from picker.discovery.kubernetes.objects import (
    InferencePool,
    Pod,
    Selection,
    ServingPod,
    check_selector,
    members_of,
    selection_of,
    serving_pod,
)
from picker.discovery.pool import PoolMember
from picker.errors import InputError
from picker.tasks import Work, supervise

DEFAULT_POOL_GROUP = "inference.networking.k8s.io"
POOL_VERSIONS = {DEFAULT_POOL_GROUP: "v1", "inference.networking.x-k8s.io": "v1alpha2"}

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_POOL_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")

_log = logging.getLogger(__name__)


class Discovery:
    """Watches the pool's selector and the pods that match it, and reports each new membership."""

    def __init__(
        self,
        on_change: Callable[[Mapping[str, PoolMember]], None],
        *,
        pool_name: str | None,
        namespace: str | None,
        pool_group: str,
        selector: str | None,
        target_ports: tuple[int, ...],
        kubeconfig: Path | None,
        timing: Timing = DEFAULT_TIMING,
    ) -> None:
        self._on_change = on_change
        self._pool_name = pool_name
        self._namespace = namespace or os.environ.get("NAMESPACE")
        self._pool_group = pool_group
        self._selector = selector
        self._target_ports = tuple(dict.fromkeys(target_ports))
        self._kubeconfig = kubeconfig
        self._timing = timing
        self._pool: Informer[InferencePool, Selection] | None = None
        self._pods: Informer[Pod, ServingPod] | None = None
        self._pods_task: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._members: dict[str, PoolMember] | None = None
        self._selection_changed_at = time.monotonic()

    async def start(self) -> None:
        """Checks the flags and credentials, and does not wait for the API server."""
        selection = self._check_flags()
        default = await default_namespace(self._kubeconfig)
        self._namespace = self._namespace or default or "default"
        if not _NAMESPACE.fullmatch(str(self._namespace)):
            raise InputError(f"--pool-namespace {self._namespace!r} is not a namespace's name")
        if selection is not None:
            self._select(selection)
        else:
            self._watch_pool()

    @property
    def namespace(self) -> str:
        """Known after `start`."""
        return self._namespace or "default"

    @property
    def synced(self) -> bool:
        return self._members is not None

    def age_s(self) -> float | None:
        """Since the API server last confirmed the older half of our view: the pool or its pods."""
        if not self.synced:
            return None
        times = [
            informer.confirmed_at or self._selection_changed_at
            for informer in (self._pool, self._pods)
            if informer is not None
        ]
        return time.monotonic() - min(times)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _check_flags(self) -> Selection | None:
        if (self._pool_name is None) == (self._selector is None):
            raise InputError("give one of --pool-name and --endpoint-selector")
        if self._selector is None:
            if not _POOL_NAME.fullmatch(self._pool_name or ""):
                raise InputError(f"--pool-name {self._pool_name!r} is not a Kubernetes name")
            if self._pool_group not in POOL_VERSIONS:
                raise InputError(f"--pool-group must be {' or '.join(POOL_VERSIONS)}")
            return None
        if not self._target_ports:
            raise InputError("--endpoint-selector needs --endpoint-target-ports, such as 8000")
        if not all(0 < port < 65536 for port in self._target_ports):
            raise InputError("--endpoint-target-ports must each be from 1 to 65535")
        return Selection(check_selector(self._selector), self._target_ports)

    def _watch_pool(self) -> None:
        api = f"{self._pool_group}/{POOL_VERSIONS[self._pool_group]}"
        query = Query(
            f"/apis/{api}/namespaces/{self._namespace}/inferencepools",
            # By name, so that a role can grant this one pool.
            {"fieldSelector": f"metadata.name={self._pool_name}"},
            f"InferencePool {self._namespace}/{self._pool_name}",
            {
                403: "grant list and watch on inferencepools",
                404: f"install the {api} CRD, or use --endpoint-selector",
            },
        )

        def follow(pools: Mapping[str, Selection]) -> None:
            if not pools:
                _log.warning("%s does not exist, so there are no pods to route to", query.subject)
            self._select(next(iter(pools.values()), None))

        self._pool = Informer(
            self._kubeconfig, query, InferencePool, selection_of, follow, self._timing
        )
        self._run(self._pool.run)

    def _select(self, selection: Selection | None) -> None:
        """The old selection's members stand until the new one's have been listed."""
        if self._pods_task is not None:
            self._pods_task.cancel()
        self._pods = self._pods_task = None
        self._selection_changed_at = time.monotonic()
        if selection is None:
            if self.synced:
                self._publish({})
            return
        query = Query(
            f"/api/v1/namespaces/{self._namespace}/pods",
            {"labelSelector": selection.selector},
            f"pods with {selection.selector} in namespace {self._namespace}",
            {403: "grant list and watch on pods"},
        )

        def follow(pods: Mapping[str, ServingPod]) -> None:
            if not pods:
                _log.warning("there are no Ready %s", query.subject)
            self._publish(members_of(pods.values(), selection.ports))

        self._pods = Informer(self._kubeconfig, query, Pod, serving_pod, follow, self._timing)
        self._pods_task = self._run(self._pods.run)

    def _publish(self, members: dict[str, PoolMember]) -> None:
        if members != self._members:
            self._on_change(members)
            self._members = members

    def _run(self, work: Work) -> asyncio.Task[None]:
        task = supervise(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
