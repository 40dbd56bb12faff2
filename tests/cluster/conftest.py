"""Each file of tests gets a new namespace, in the cluster that E2E_KUBECONFIG names."""

import os

import pytest

from tests.cluster.site import POD_SECURITY, Site
from tests.support.real_parts import istio
from tests.support.real_parts.control_plane import ROOT, Cluster, bare_crd
from tests.support.waiting import wait_until

POOL_CRD = "inferencepools.inference.networking.k8s.io"


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    for name in ("E2E_KUBECONFIG", "E2E_IMAGE"):
        assert name in os.environ, f"set {name}, or use `make e2e-kind` or `make e2e-node`"
    cluster = Cluster(os.environ["E2E_KUBECONFIG"], tmp_path_factory.mktemp("kubectl"))
    site = Site(cluster, os.environ["E2E_IMAGE"], tmp_path_factory.mktemp("site"))
    cluster.kubectl("create", "namespace", site.namespace)
    wait_until(lambda: site.kubectl("get", "serviceaccount/default", "--ignore-not-found"))
    yield site
    cluster.kubectl("delete", "namespace", site.namespace, "--wait=false")


@pytest.fixture
def site(namespace):
    yield namespace
    print(namespace.describe())  # pytest shows it if the test failed.


@pytest.fixture
def gateway(site, tmp_path):
    """The `host:port` of deploy/gateways/istio.yaml.

    On the node of node.py, which has no images of Istio, istiod and Envoy run as its processes.
    """
    site.cluster.kubectl("label", "ns", site.namespace, f"{POD_SECURITY}-")  # Istio's pod is not.
    if (address := os.environ.get("E2E_NODE_ADDRESS")) and os.environ.get("GATEWAY_CRDS"):
        istio.install_crds(site.cluster)
        with istio.IstioGateway(site.cluster, tmp_path, address, site.namespace):
            yield f"{address}:80"
        site.kubectl("delete", "pod/gw", "--force")  # No kubelet would end it.
    elif site.kubectl("get", "gatewayclass/istio", check=False):
        site.apply((ROOT / "deploy" / "gateways" / "istio.yaml").read_text())
        site.kubectl("wait", "--for=create", f"deploy/{istio.GATEWAY}-istio")
        site.wait_for(f"deploy/{istio.GATEWAY}-istio")
        yield site.address(f"{istio.GATEWAY}-istio", 80)
    else:
        pytest.skip("needs Istio: see CONTRIBUTING.md")


@pytest.fixture
def pool_crd(site):
    """The cluster's own InferencePool definition, or else a stand-in for this test."""
    if site.kubectl("get", "crd", POOL_CRD, "--ignore-not-found"):
        yield
        return
    plural, _, group = POOL_CRD.partition(".")
    site.apply([bare_crd(group, "v1", "InferencePool", plural)])
    site.kubectl("wait", "--for=condition=Established", f"crd/{POOL_CRD}")
    yield
    site.kubectl("delete", "crd", POOL_CRD)
