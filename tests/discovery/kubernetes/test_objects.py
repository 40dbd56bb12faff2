import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.discovery.kubernetes.discovery import DEFAULT_POOL_GROUP, Discovery
from picker.discovery.kubernetes.objects import (
    InferencePool,
    Pod,
    Selection,
    check_selector,
    members_of,
    selection_of,
    serving_pod,
)
from picker.discovery.pool import PoolMember
from picker.errors import InputError
from picker.server.gpus import gpus_by_rank

READY = [{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": "True"}]


def pod(address="10.0.0.1", conditions=READY, phase="Running", **metadata):
    status = {"podIP": address, "conditions": conditions, "phase": phase}
    document = {"metadata": {"uid": "a", **metadata}, "status": status}
    return serving_pod(msgspec.json.decode(json.dumps(document), type=Pod))


def selection(**spec):
    return selection_of(msgspec.convert({"metadata": {}, "spec": spec}, InferencePool))


@pytest.mark.parametrize(
    "change",
    [
        {"address": ""},
        {"conditions": None},
        {"conditions": [{"type": "Ready", "status": "Unknown"}, READY[0]]},
        {"phase": "Failed"},
        {"deletionTimestamp": "2026-01-01T00:00:00Z"},
    ],
)
def test_pod_that_cannot_serve_is_left_out(change):
    assert pod() is not None
    assert pod(**change) is None


def test_each_target_port_is_an_endpoint_with_its_rank():
    assert members_of([pod("FD00:0::1")], (8001, 8000)) == {
        "[fd00::1]:8001": PoolMember("a", rank=0),
        "[fd00::1]:8000": PoolMember("a", rank=1),
    }


@pytest.mark.parametrize(
    ("annotations", "ranks"),
    [
        ({"llm-d.ai/active-ports": " 8002, 9,x,8000"}, [0, 2]),
        ({"inference.networking.k8s.io/active-ports": "8001"}, [1]),
        ({"llm-d.ai/active-ports": "", "inference.networking.k8s.io/active-ports": "8001"}, []),
    ],
)
def test_active_ports_narrow_the_endpoints_and_keep_their_ranks(annotations, ranks):
    members = members_of([pod(annotations=annotations)], (8000, 8001, 8002))
    assert [member.rank for member in members.values()] == ranks


@given(st.text())
def test_no_annotation_adds_a_port(text):
    annotations = {"llm-d.ai/active-ports": text, "picker/cordoned": text}
    assert set(members_of([pod(annotations=annotations)], (8000,))) <= {"10.0.0.1:8000"}


def test_newer_of_two_pods_on_one_address_has_it():
    old = pod(uid="z", creationTimestamp="2026-01-01T00:00:00Z")
    new = pod(uid="b", creationTimestamp="2026-01-01T00:00:01Z")
    for pods in ([old, new], [new, old]):
        assert members_of(pods, (80,)) == {"10.0.0.1:80": PoolMember("b")}


def test_both_pool_formats_are_read():
    labels = {"b": "2", "a": "1"}
    current = selection(selector={"matchLabels": labels}, targetPorts=[{"number": 80}])
    former = selection(selector=labels, targetPortNumber=80)
    assert current == former == Selection("a=1,b=2", (80,))


def test_pool_without_labels_does_not_take_every_pod():
    assert selection(selector={"matchLabels": {}}, targetPorts=[{"number": 80}]) is None


@pytest.mark.parametrize(
    "selector", ["", "a=b,", "=b", "a=b=c", "a: b", "a in b", "a in (b", "é=b", "a=" + "b" * 64]
)
def test_bad_selector_is_refused(selector):
    with pytest.raises(InputError, match="not a label selector"):
        check_selector(selector)


@given(st.text("ab/.=!,() in-\n"))
def test_any_selector_is_refused_or_stable(text):
    try:
        tidy = check_selector(text)
    except InputError:
        return
    assert check_selector(tidy) == tidy


async def refusal(**flags):
    defaults = {"pool_name": "pool", "namespace": "models", "pool_group": DEFAULT_POOL_GROUP}
    defaults |= {"selector": None, "target_ports": ()}
    with pytest.raises(InputError) as caught:
        await Discovery(print, **defaults | flags).start()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"selector": "a=b"}, "one of --pool-name and --endpoint-selector"),
        ({"pool_name": "a/b"}, "--pool-name"),
        ({"pool_group": "example.com"}, "--pool-group"),
        ({"pool_name": None, "selector": "a=b"}, "needs --endpoint-target-ports"),
        ({"pool_name": None, "selector": "a=b", "target_ports": (70000,)}, "65535"),
        ({}, "is not a file"),
    ],
)
async def test_bad_flag_is_named(tmp_path, flags, cause):
    assert cause in await refusal(kubeconfig=tmp_path / "missing", **flags)


async def test_outside_a_pod_it_asks_for_a_kubeconfig(monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "pass --kubeconfig" in await refusal(kubeconfig=None)


CONTEXT = "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]\n"
USER = "users: [{name: u, user: {token: MARKER}}]\n"
CLUSTER = "clusters: [{name: c, cluster: {server: 'https://127.0.0.1:1', %s}}]\n"


@pytest.mark.parametrize(
    "content",
    [
        "",
        "MARKER",
        "token: [MARKER",
        USER,
        CONTEXT + USER,
        CONTEXT + USER + "clusters: [{name: c, cluster: {}}]",
        CONTEXT + "users: [{name: u, token: MARKER}]\n" + CLUSTER % "",
        CONTEXT + USER + CLUSTER % "certificate-authority: missing.crt",
        CONTEXT + USER + CLUSTER % "certificate-authority-data: TUFSS0VS",
    ],
)
async def test_bad_kubeconfig_is_named_and_never_quoted(tmp_path, content):
    path = tmp_path / "config"
    path.write_text(content)
    message = await refusal(kubeconfig=path)
    assert str(path) in message
    assert "MARKER" not in message


@pytest.mark.parametrize(
    ("label", "roles"),
    [
        ("prefill", ["prefill"]),
        ("decode", ["decode"]),
        ("prefill-decode", ["both"]),
        ("encode-prefill", ["prefill"]),
        ("worker", ["both"]),
        ("encode", []),
    ],
)
def test_role_comes_from_llm_d_s_label(label, roles):
    pods = filter(None, [pod(labels={"app": "vllm", "llm-d.ai/role": label})])
    assert [member.role for member in members_of(pods, (8000,)).values()] == roles


def gpu_pod(limits=(), address="10.0.0.1", spec=(), **metadata):
    containers = [{"name": "sidecar"}, *({"resources": {"limits": each}} for each in limits)]
    document = {
        "metadata": {"uid": address, **metadata},
        "spec": {"containers": containers, **dict(spec)},
        "status": {"podIP": address, "conditions": READY},
    }
    return serving_pod(msgspec.json.decode(json.dumps(document), type=Pod))


def affinity(*terms, operator="In"):
    key = "karpenter.k8s.aws/instance-gpu-name"
    listed = [
        {"matchExpressions": [{"key": key, "operator": operator, "values": t}]} for t in terms
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}
    return {"affinity": {"nodeAffinity": required}}


TWO = {"nvidia.com/gpu": "2", "memory": "64Gi"}
H100 = {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}}


@pytest.mark.parametrize(
    ("limits", "spec", "labels", "expected"),
    [
        ([{"cpu": "4"}], {}, {}, (None, None)),
        ([{"nvidia.com/gpu": "0"}], {}, {}, (None, None)),
        ([TWO], {}, {}, (None, 2)),
        ([TWO, {"nvidia.com/gpu": "1"}], H100, {}, ("NVIDIA-H100-80GB-HBM3", 3)),
        ([{"amd.com/gpu": "8"}], {}, {"picker/gpu": "MI300X"}, ("MI300X", 8)),
        ([TWO], H100, {"picker/gpu": "A100"}, ("NVIDIA-H100-80GB-HBM3", 2)),
        ([TWO], affinity(["a10g"], ["a10g"]), {}, ("a10g", 2)),
        ([TWO], affinity(["a10g", "l4"]), {}, (None, 2)),
        ([TWO], affinity(["a10g"], ["l4"]), {}, (None, 2)),
        ([TWO], affinity(["t4"], operator="NotIn"), {}, (None, 2)),
        ([{"nvidia.com/mig-1g.10gb": "1"}], H100, {}, (None, None)),
        ([TWO], {}, {"nvidia.com/gpu.product": "Tesla-T4-SHARED"}, (None, None)),
    ],
)
def test_gpus_are_known_only_where_the_pod_says_so(limits, spec, labels, expected):
    (member,) = members_of([gpu_pod(limits, spec=spec, labels=labels)], (8000,)).values()
    assert (member.gpu, member.gpus) == expected


def test_ports_and_ranks_share_their_pods_gpus():
    members = members_of([gpu_pod([{"nvidia.com/gpu": "8"}])], (8000, 8001))
    ranks = ["10.0.0.1:8000", "10.0.0.1:8000#1", "10.0.0.1:8001", "10.0.0.2:8000"]
    assert [count for _, count in gpus_by_rank(ranks, members).values()] == [2, 2, 4]


@pytest.mark.parametrize(("serving", "each"), [(1, 8), (4, 2)])
def test_a_leader_worker_set_counts_every_pod_of_its_group_once(serving, each):
    group = {
        "labels": {"leaderworkerset.sigs.k8s.io/group-key": "g"},
        "annotations": {"leaderworkerset.sigs.k8s.io/size": "4"},
    }
    pods = [gpu_pod([TWO], f"10.0.0.{number}", **group) for number in range(serving)]
    assert [member.gpus for member in members_of(pods, (8000,)).values()] == [each] * serving
