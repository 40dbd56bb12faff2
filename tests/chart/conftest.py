"""An API server for the chart's tests."""

import pytest
import yaml

from tests.support.real_parts.control_plane import POOL_GROUP, ROOT, ControlPlane, bare_crd

VENDORS = [
    bare_crd("gateway.envoyproxy.io", "v1alpha1", "ClientTrafficPolicy", "clienttrafficpolicies"),
    bare_crd("networking.istio.io", "v1", "DestinationRule", "destinationrules"),
    bare_crd("networking.istio.io", "v1alpha3", "EnvoyFilter", "envoyfilters"),
    bare_crd("gateway.nginx.org", "v1alpha1", "ClientSettingsPolicy", "clientsettingspolicies"),
    bare_crd("gateway.nginx.org", "v1alpha1", "ProxySettingsPolicy", "proxysettingspolicies"),
    bare_crd("networking.gke.io", "v1", "HealthCheckPolicy", "healthcheckpolicies"),
    bare_crd("networking.gke.io", "v1", "GCPBackendPolicy", "gcpbackendpolicies"),
    bare_crd("monitoring.coreos.com", "v1", "ServiceMonitor", "servicemonitors"),
]
GATEWAY_API = [
    (POOL_GROUP, "v1", "InferencePool", "inferencepools"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute", "httproutes"),
    ("gateway.networking.k8s.io", "v1", "Gateway", "gateways"),
]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """With Gateway API's real definitions where the outside data is present."""
    real = ROOT.parent / "shared" / "data" / "crds"
    definitions = [
        yaml.load((real / f"{names[-1]}.yaml").read_text(), yaml.CSafeLoader)
        if real.is_dir()
        else bare_crd(*names)
        for names in GATEWAY_API
    ]
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.install_crds(definitions + VENDORS)
        yield plane
