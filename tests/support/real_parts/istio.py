"""A real istiod, and a plain Envoy that it configures as the Gateway of deploy/gateways/istio.yaml.

Both run as processes. Istio's listener binds port 80 on every address, so use a network namespace.
ISTIOD names Istio's `pilot-discovery` program, which is otherwise looked for on PATH. GATEWAY_CRDS
lists files or folders, as PATH does, with the CRDs of Gateway API, InferencePool and Istio.
"""

import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import yaml

from picker.envoy.process import find_envoy
from tests.support.picker_process import free_ports
from tests.support.real_parts.control_plane import ROOT
from tests.support.waiting import wait_until

GATEWAY = "inference"
_GATEWAY_LABELS = {"gateway.networking.k8s.io/gateway-name": GATEWAY}
_NEEDED_KINDS = {
    *("DestinationRule", "EnvoyFilter", "Gateway", "GatewayClass", "HTTPRoute", "InferencePool")
}
_HELP = "see CONTRIBUTING.md"

_ISTIOD_ENV = {
    "ENABLE_GATEWAY_API_INFERENCE_EXTENSION": "true",  # The one setting that users need too.
    "POD_NAMESPACE": "istio-system",
    "POD_NAME": "istiod",
    "CLOUD_PLATFORM": "none",  # Otherwise it asks each cloud's metadata service.
    # The tests start the gateway's Envoy, so istiod deploys, injects and signs nothing.
    "PILOT_ENABLE_GATEWAY_API_DEPLOYMENT_CONTROLLER": "false",
    "INJECT_ENABLED": "false",
    "VALIDATION_WEBHOOK_CONFIG_NAME": "",
    "ENABLE_CA_SERVER": "false",
    "PILOT_CERT_PROVIDER": "none",
    # These filters, like the metrics provider below, are only in Istio's own build of Envoy.
    "PILOT_ENABLE_METADATA_EXCHANGE": "false",
    "PILOT_ENABLE_ALPN_FILTER": "false",
}
_MESH = {
    "enableAutoMtls": False,
    "enablePrometheusMerge": False,
    "defaultProviders": {"metrics": []},
    "accessLogFile": "/dev/stdout",
}


def find_istiod():
    name = os.environ.get("ISTIOD") or "pilot-discovery"
    if not (found := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not a program: set ISTIOD, and {_HELP}")
    return found


def read_crds():
    """The definitions in GATEWAY_CRDS. Any other object in those files is left out."""
    definitions = {}
    for path in map(Path, filter(None, os.environ.get("GATEWAY_CRDS", "").split(os.pathsep))):
        for file in sorted(path.glob("*.y*ml")) if path.is_dir() else [path]:
            for each in yaml.load_all(file.read_bytes(), yaml.CSafeLoader):
                if isinstance(each, dict) and each.get("kind") == "CustomResourceDefinition":
                    definitions[each["metadata"]["name"]] = each
    kinds = {each["spec"]["names"]["kind"] for each in definitions.values()}
    if missing := ", ".join(sorted(_NEEDED_KINDS - kinds)):
        raise FileNotFoundError(f"GATEWAY_CRDS has no definition of {missing}: {_HELP}")
    return list(definitions.values())


def install_crds(cluster):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": read_crds()})
    cluster.apply("default", text, "--validate=false")
    cluster.kubectl("wait", "--for=condition=Established", "--timeout=180s", "crd", "--all")


class IstioGateway:
    """A context manager. Clients use port 80 of `address`, which must be this machine's.

    The cluster needs the CRDs, the EndpointSlice controller, and `namespace` with its default
    ServiceAccount.
    """

    def __init__(self, cluster, folder, address, namespace="default"):
        self._cluster, self._folder, self._namespace = cluster, folder, namespace
        self.address, self.url = address, f"http://{address}"
        self._xds_port, self._http_port, self._metrics_port, self._admin_port = free_ports(4)
        self._processes = {}

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._create_objects()
            self._start_istiod()
            self._start_envoy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def admin(self, path):
        """A page of Envoy's admin port, such as /config_dump."""
        return _get(self._admin_port, path)

    def endpoints(self, port):
        """The addresses with this port that istiod has given to Envoy."""
        clusters = json.loads(self.admin("/clusters?format=json"))["cluster_statuses"]
        hosts = [host for cluster in clusters for host in cluster.get("host_statuses", ())]
        sockets = [host["address"].get("socket_address", {}) for host in hosts]
        return {each["address"] for each in sockets if each.get("port_value") == port}

    def output(self, name):
        """What "istiod" or "envoy" has printed. Envoy's has the access log."""
        return (self._folder / f"{name}.log").read_text()

    def _create_objects(self):
        """The Gateway, and the Pod and the Service that Istio would deploy for it."""
        pod = {"nodeName": "gateway", "containers": [{"name": "istio-proxy", "image": "envoy"}]}
        service = {"selector": _GATEWAY_LABELS, "ports": [{"name": "http", "port": 80}]}
        objects = [
            _object("Namespace", "istio-system"),
            # No kubelet runs this node. A pod without one is left out of EndpointSlices.
            _object("Node", "gateway", spec={"unschedulable": True}),
            _object("Pod", "gw", _GATEWAY_LABELS, spec=pod),
            _object("Service", f"{GATEWAY}-istio", _GATEWAY_LABELS, spec=service),
            *yaml.safe_load_all((ROOT / "deploy" / "gateways" / "istio.yaml").read_text()),
        ]
        self._cluster.apply(self._namespace, objects)
        ready = [{"type": "Ready", "status": "True"}]
        status = {"status": {"phase": "Running", "podIP": self.address, "conditions": ready}}
        patch = ["patch", "-n", self._namespace, "pod/gw", "--subresource=status", "--type=merge"]
        self._cluster.kubectl(*patch, "-p", json.dumps(status))

    def _start_istiod(self):
        mesh = self._folder / "mesh.yaml"
        mesh.write_text(yaml.safe_dump(_MESH))
        command = [
            *(find_istiod(), "discovery", f"--kubeconfig={self._cluster.kubeconfig}"),
            *(f"--meshConfig={mesh}", f"--grpcAddr=127.0.0.1:{self._xds_port}"),
            f"--httpAddr=127.0.0.1:{self._http_port}",
            f"--monitoringAddr=127.0.0.1:{self._metrics_port}",
            *("--secureGRPCAddr=", "--httpsAddr=", "--ctrlz_port=0"),
        ]
        self._start("istiod", command, self._http_port, _ISTIOD_ENV)

    def _start_envoy(self):
        config = json.dumps(self._bootstrap())
        command = [find_envoy(), "--disable-hot-restart", "--concurrency", "2"]
        self._start("envoy", [*command, "--config-yaml", config], self._admin_port, {})

    def _start(self, name, command, ready_port, env):
        with (self._folder / f"{name}.log").open("ab") as output:
            process = self._processes[name] = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | env, cwd=self._folder
            )

        def is_ready():
            assert process.poll() is None, self.output(name)[-2000:]
            try:
                _get(ready_port, "/ready")
            except OSError:
                return False
            return True

        wait_until(is_ready, timeout_s=300)

    def _bootstrap(self):
        """All that Envoy is told here: who it is, and where istiod is."""
        namespace, from_istiod = self._namespace, {"ads": {}, "resource_api_version": "V3"}
        options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
        http2 = {
            "@type": f"type.googleapis.com/{options}",
            "explicit_http_config": {"http2_protocol_options": {}},
        }
        endpoint = {"endpoint": {"address": _loopback(self._xds_port)}}
        istiod = {
            "name": "istiod",
            "typed_extension_protocol_options": {options: http2},
            "load_assignment": {
                "cluster_name": "istiod",
                "endpoints": [{"lb_endpoints": [endpoint]}],
            },
        }
        return {
            "node": {
                "id": f"router~{self.address}~gw.{namespace}~{namespace}.svc.cluster.local",
                "cluster": f"{GATEWAY}-istio.{namespace}",
                "metadata": {
                    "NAMESPACE": namespace,
                    "CLUSTER_ID": "Kubernetes",
                    "ISTIO_VERSION": "1.31.0",
                    "LABELS": _GATEWAY_LABELS,
                },
            },
            "admin": {"address": _loopback(self._admin_port)},
            "static_resources": {"clusters": [istiod]},
            "dynamic_resources": {
                "ads_config": {
                    "api_type": "DELTA_GRPC",
                    "transport_api_version": "V3",
                    "grpc_services": [{"envoy_grpc": {"cluster_name": "istiod"}}],
                },
                "cds_config": from_istiod,
                "lds_config": from_istiod,
            },
        }


def _object(kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def _loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def _get(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()
