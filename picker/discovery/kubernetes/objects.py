"""The few fields that we read of pods and pools, and which endpoints they make."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from picker.core import Role
from picker.discovery.endpoints import join_endpoint
from picker.discovery.kubernetes.gpus import PodSpec, gpus_of
from picker.discovery.pool import ROLES, PoolMember
from picker.errors import InputError

CORDON_ANNOTATION = "picker/cordoned"
# llm-d's name, which wins, and its former one.
_ACTIVE_PORTS_ANNOTATIONS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")
_ROLE_LABEL = "llm-d.ai/role"
# A LeaderWorkerSet spreads one replica over a group of pods, of which only some may serve.
_GROUP_LABEL = "leaderworkerset.sigs.k8s.io/group-key"
_GROUP_SIZE_ANNOTATION = "leaderworkerset.sigs.k8s.io/size"

_NAME = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}"
_VALUE = rf" ?(?:{_NAME} ?)?"
_REQUIREMENT = re.compile(
    rf"(?:! ?)?{_KEY}|{_KEY} ?(?:==?|!=){_VALUE}|{_KEY} (?:not)?in ?\({_VALUE}(?:,{_VALUE})*\)",
    re.ASCII,
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")


class Metadata(Struct, frozen=True, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    annotations: dict[str, str] | None = None
    labels: dict[str, str] | None = None


class Resource(Struct, frozen=True):
    metadata: Metadata


class _Condition(Struct, frozen=True):
    type: str = ""
    status: str = ""


class _PodStatus(Struct, frozen=True, rename={"pod_ip": "podIP"}):
    phase: str = ""
    pod_ip: str = ""
    conditions: tuple[_Condition, ...] | None = None


class Pod(Resource, frozen=True):
    spec: PodSpec = PodSpec()
    status: _PodStatus = _PodStatus()


class _Port(Struct, frozen=True):
    number: int


class _PoolSpec(Struct, frozen=True, rename="camel"):
    # v1 nests the labels under matchLabels and lists ports; v1alpha2 has bare labels and one port.
    selector: dict[str, str | dict[str, str]] = {}
    target_ports: tuple[_Port, ...] = ()
    target_port_number: int | None = None


class InferencePool(Resource, frozen=True):
    spec: _PoolSpec = _PoolSpec()


class Selection(Struct, frozen=True):
    selector: str
    ports: tuple[int, ...]


class ServingPod(Struct, frozen=True):
    uid: str
    created: str
    host: str
    cordoned: bool
    active_ports: frozenset[int] | None  # None: all of them.
    role: Role
    gpu: str | None
    gpus: int | None  # Of its whole group.
    group: str  # Its own uid, unless it is in a LeaderWorkerSet.


def check_selector(selector: str) -> str:
    tidy = " ".join(selector.split())
    for requirement in _COMMA_OUTSIDE_BRACKETS.split(tidy):
        if not _REQUIREMENT.fullmatch(requirement.strip()):
            raise InputError(
                f"--endpoint-selector {selector[:80]!r} is not a label selector, such as app=vllm"
            )
    return tidy


def selection_of(pool: InferencePool) -> Selection | None:
    """None for a pool with no labels, which as a selector would take every pod."""
    spec = pool.spec
    nested = spec.selector.get("matchLabels")
    labels = nested if isinstance(nested, dict) else spec.selector
    ports = [port.number for port in spec.target_ports]
    if spec.target_port_number is not None:
        ports.append(spec.target_port_number)
    selector = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    return Selection(selector, tuple(ports)) if selector and ports else None


def serving_pod(pod: Pod) -> ServingPod | None:
    metadata, status = pod.metadata, pod.status
    labels = metadata.labels or {}
    role = labels.get(_ROLE_LABEL, "").lower()
    if (
        metadata.deletion_timestamp is not None
        or role == "encode"  # It runs only a model's image or audio encoder.
        or status.phase in ("Succeeded", "Failed")
        or _Condition("Ready", "True") not in (status.conditions or ())
    ):
        return None
    try:
        address = ipaddress.ip_address(status.pod_ip)
    except ValueError:
        return None
    annotations = metadata.annotations or {}
    gpu, gpus = gpus_of(pod.spec, labels)
    size = annotations.get(_GROUP_SIZE_ANNOTATION, "")
    if gpus and _GROUP_LABEL in labels and size.isdecimal() and len(size) < 5:
        gpus *= max(1, int(size))
    return ServingPod(
        uid=metadata.uid,
        created=metadata.creation_timestamp or "",
        host=str(address),
        cordoned=annotations.get(CORDON_ANNOTATION, "").strip().lower() == "true",
        active_ports=_active_ports(annotations),
        role=ROLES.get(role, "both"),
        gpu=gpu,
        gpus=gpus,
        group=labels.get(_GROUP_LABEL, metadata.uid),
    )


def _active_ports(annotations: dict[str, str]) -> frozenset[int] | None:
    for name in _ACTIVE_PORTS_ANNOTATIONS:
        if name in annotations:
            items = (item.strip() for item in annotations[name].split(","))
            return frozenset(int(item) for item in items if item.isdecimal() and len(item) < 6)
    return None


def members_of(pods: Iterable[ServingPod], ports: tuple[int, ...]) -> dict[str, PoolMember]:
    # A dead node's pods stay Ready for a while, so of two on one address the newer is the real one.
    endpoints = {
        join_endpoint(pod.host, port): (pod, rank)
        for pod in sorted(pods, key=lambda pod: (pod.created, pod.uid))
        for rank, port in enumerate(ports)
        if pod.active_ports is None or port in pod.active_ports
    }
    sharing = Counter(pod.group for pod, _ in endpoints.values())
    return {
        endpoint: PoolMember(
            pod.uid,
            pod.cordoned,
            rank,
            pod.role,
            pod.gpu,
            pod.gpus and pod.gpus / sharing[pod.group],
        )
        for endpoint, (pod, rank) in endpoints.items()
    }
