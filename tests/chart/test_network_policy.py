"""Whom an install admits. No network plugin runs, so the tests apply Kubernetes' rules."""

import pytest
import yaml

from tests.support.real_parts.control_plane import CHART, render_chart

NAME, INSTANCE = "app.kubernetes.io/name", "app.kubernetes.io/instance"
GATEWAY_NAME = "gateway.networking.k8s.io/gateway-name"
# A pod is its namespace and its labels.
PICKER = ("default", {NAME: "picker", INSTANCE: "picker"})
HELM_TEST = ("default", {NAME: "picker-test", INSTANCE: "picker"})
VLLM = ("default", {"app": "vllm"})
CHAT = ("apps", {"app": "chat"})
GATEWAY = ("edge", {GATEWAY_NAME: "inference"})
STRANGERS = [("default", {}), ("other", {}), ("other", PICKER[1]), ("other", GATEWAY[1])]
APPS = r"[0].namespaceSelector.matchLabels.kubernetes\.io/metadata\.name=apps"
ROUTED = "mode=gateway,gateway.name=inference,gateway.namespace=edge"


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, pod):
    namespace, labels = pod
    if "ipBlock" in peer:
        return False
    if "namespaceSelector" in peer:
        is_there = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
    else:
        is_there = namespace == "default"
    return is_there and selects(peer.get("podSelector", {}), labels)


def open_ports(manifests, source, target):
    """The ports that the chart opens in a namespace that denies by default."""
    rules = [
        rule
        for each in manifests
        if each["kind"] == "NetworkPolicy" and selects(each["spec"]["podSelector"], target[1])
        for rule in each["spec"]["ingress"]
        if not rule.get("from") or any(is_peer(peer, source) for peer in rule["from"])
    ]
    return {port["port"] for rule in rules for port in rule.get("ports", [{"port": "all"}])}


@pytest.mark.parametrize(
    "values",
    [
        "mode=standalone",
        "mode=gateway",
        "settings.kv-events-bind=:5557",
        f"networkPolicy.clients{APPS}",
        f"{ROUTED},gateway.provider=istio",
        f"{ROUTED},gateway.provider=gke",
    ],
)
def test_install_admits_no_stranger(values):
    manifests = render_chart(values)
    for stranger in STRANGERS:
        assert not open_ports(manifests, stranger, PICKER)
        assert not open_ports(manifests, stranger, VLLM)
    assert open_ports(manifests, PICKER, VLLM) == {"all"}


def test_helm_test_gets_through():
    assert open_ports(render_chart(), HELM_TEST, PICKER) == {8080}


def test_from_admits_to_the_serving_ports_and_not_to_kv_events():
    manifests = render_chart(f"networkPolicy.from{APPS}", "pool.targetPorts={8000,8001}")
    assert open_ports(manifests, CHAT, PICKER) == {8080, 9090}
    assert open_ports(manifests, CHAT, VLLM) == {8000, 8001}


def test_gateway_that_the_route_names_is_admitted():
    manifests = render_chart(ROUTED, "gateway.provider=istio")
    assert 9002 in open_ports(manifests, GATEWAY, PICKER)
    assert open_ports(manifests, GATEWAY, VLLM) == {8000}


def test_values_in_the_notes_admit_clients_to_the_sidecar_alone(plane, tmp_path):
    namespace = plane.namespace()
    notes = plane.helm("install", "picker", CHART, "-n", namespace.name).stdout
    assert "admits no client yet" in notes
    values = "\n".join(line for line in notes.splitlines() if line.startswith("  "))
    (tmp_path / "values.yaml").write_text(values.replace("NAMESPACE", "apps"))

    plane.helm("upgrade", "picker", CHART, "-n", namespace.name, "-f", tmp_path / "values.yaml")

    policies = plane.get(namespace.name, "networkpolicies")["items"]
    assert open_ports(policies, CHAT, PICKER) == {8080}
    assert not open_ports(policies, CHAT, VLLM)


def test_closing_only_the_events_leaves_the_pods_their_clients():
    manifests = render_chart("networkPolicy.pool=events")
    policies = [each for each in manifests if each["kind"] == "NetworkPolicy"]

    assert open_ports(policies, CHAT, VLLM) == {8000}
    assert "all" in open_ports(policies, PICKER, VLLM)
    assert not open_ports(policies, CHAT, PICKER)


@pytest.fixture
def serving(plane):
    """A namespace whose vLLM pod already has clients, through a Service."""
    namespace = plane.namespace()
    namespace.add_pod("vllm", "10.0.0.4")
    spec = {"selector": VLLM[1], "ports": [{"port": 8000}], "clusterIP": "None"}
    plane.call("POST", f"{namespace.path}/services", {"metadata": {"name": "llm"}, "spec": spec})
    return namespace


def install(namespace, *flags):
    return namespace.plane.helm(
        "install", "picker", CHART, "-n", namespace.name, *flags, check=False
    )


def test_install_that_would_cut_off_the_pods_clients_is_refused(plane, serving):
    assert "through Service llm. List those clients" in install(serving).stderr
    assert plane.get(serving.name, "networkpolicies")["items"] == []


def test_shadow_install_cuts_off_nobody_whoever_is_listed(serving):
    values = f"settings.shadow=true,networkPolicy.from{APPS}"
    assert "set networkPolicy.pool=events" in install(serving, "--set", values).stderr


def test_install_that_would_cut_off_another_pools_gateway_is_refused(plane):
    namespace = plane.namespace()
    namespace.add_pod("vllm", "10.0.0.4")
    manifests = render_chart("mode=gateway", namespace=namespace.name, release="other")
    plane.apply(namespace.name, [each for each in manifests if each["kind"] == "InferencePool"])
    assert "InferencePool other-picker" in install(namespace, "--set=mode=gateway").stderr


@pytest.mark.parametrize(
    ("values", "policies"),
    [
        (f"networkPolicy.from{APPS}", ["picker", "picker-pool"]),
        ("networkPolicy.pool=false", ["picker"]),
        ("networkPolicy.pool=events,settings.shadow=true", ["picker", "picker-pool"]),
        ("pool.matchLabels.app=another", ["picker", "picker-pool"]),
    ],
)
def test_install_that_spares_the_pods_clients_goes_ahead(plane, serving, values, policies):
    assert install(serving, "--set", values).stderr == ""
    made = plane.get(serving.name, "networkpolicies")["items"]
    assert [each["metadata"]["name"] for each in made] == policies


def test_install_where_all_is_denied_cuts_off_nobody(plane, serving):
    deny = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny}}"
    plane.apply(serving.name, [yaml.safe_load(deny) | {"spec": {"podSelector": {}}}])
    assert install(serving).returncode == 0
