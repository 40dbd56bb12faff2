"""The GPUs that a pod has, as far as its own object says. Nodes are not read."""

import re
from collections.abc import Mapping

from msgspec import Struct

_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "habana.ai/gaudi")
# The most exact first. Each is looked for in the node selector, the affinity and the pod's labels.
_TYPE_KEYS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "beta.amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "picker/gpu",
)
# Signs that the pod has only a part of each GPU that it counts.
_SLICE_KEYS = (
    "cloud.google.com/gke-gpu-partition-size",
    "cloud.google.com/gke-gpu-sharing-strategy",
)
_SLICE_NAME = re.compile(r"-MIG-|-SHARED$|^nvidia\.com/(mig-|gpu\.shared)", re.IGNORECASE)
_COUNT = re.compile(r"[0-9]{1,4}")


class _Resources(Struct, frozen=True):
    limits: dict[str, str | float] | None = None  # Kubernetes wants a limit for any device.


class _Container(Struct, frozen=True):
    resources: _Resources | None = None


class _Expression(Struct, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] | None = None


class _Term(Struct, frozen=True, rename="camel"):
    match_expressions: tuple[_Expression, ...] | None = None


class _NodeSelector(Struct, frozen=True, rename="camel"):
    node_selector_terms: tuple[_Term, ...] | None = None


class _NodeAffinity(
    Struct, frozen=True, rename={"required": "requiredDuringSchedulingIgnoredDuringExecution"}
):
    required: _NodeSelector = _NodeSelector()


class _Affinity(Struct, frozen=True, rename="camel"):
    node_affinity: _NodeAffinity = _NodeAffinity()


class PodSpec(Struct, frozen=True, rename="camel"):
    containers: tuple[_Container, ...] | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity = _Affinity()


def gpus_of(spec: PodSpec, labels: Mapping[str, str]) -> tuple[str | None, int | None]:
    """The type, as it is labelled, and the count. A part of a GPU is not priced as a whole one."""
    said = {**labels, **_required_labels(spec.affinity), **(spec.node_selector or {})}
    gpu = next(filter(None, map(said.get, _TYPE_KEYS)), None)
    limits = [
        (name, str(amount))
        for container in spec.containers or ()
        if container.resources
        for name, amount in (container.resources.limits or {}).items()
    ]
    names = [gpu or "", *(name for name, amount in limits if amount != "0")]
    if any(map(said.get, _SLICE_KEYS)) or any(map(_SLICE_NAME.search, names)):
        return None, None
    count = sum(int(n) for name, n in limits if name in _RESOURCES and _COUNT.fullmatch(n))
    return gpu, count or None


def _required_labels(affinity: _Affinity) -> dict[str, str]:
    """The labels that the pod's node must have. Any one term will do, so all have to agree."""
    terms = [
        {
            (each.key, each.values[0])
            for each in term.match_expressions or ()
            if each.operator == "In" and each.values and len(set(each.values)) == 1
        }
        for term in affinity.node_affinity.required.node_selector_terms or ()
    ]
    return dict(sorted(set.intersection(*terms))) if terms else {}
