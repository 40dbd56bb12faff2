"""One install of the chart, in a new namespace of the cluster that E2E_KUBECONFIG names."""

import contextlib
import json
import os
import secrets

import pytest
import yaml

from loadgen.pod import write_tokenizer
from tests.support.real_parts.control_plane import CHART, ROOT, Cluster, bare_crd
from tests.support.waiting import wait_until

POOL_CRD = "inferencepools.inference.networking.k8s.io"


class Site:
    def __init__(self, cluster, image):
        self.cluster, self.image = cluster, image
        self.namespace = f"picker-e2e-{secrets.token_hex(3)}"
        nodes = cluster.get("default", "nodes")["items"]
        gpus = sum(int(node["status"]["allocatable"].get("nvidia.com/gpu", 0)) for node in nodes)
        self.simulated = gpus < 2
        self.patience_s = 180 if self.simulated else 1200

    def kubectl(self, *arguments, **options):
        options.setdefault("timeout_s", self.patience_s + 30)
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options).stdout

    def helm(self, *arguments):
        return self.cluster.helm("-n", self.namespace, *arguments).stdout

    def start_engines(self, folder):
        example = ROOT / "deploy" / "vllm" / ("simulated.yaml" if self.simulated else "gpu.yaml")
        deployment = yaml.safe_load(example.read_text())
        if self.simulated:
            self.cluster.kubectl(
                "label", "ns", self.namespace, "pod-security.kubernetes.io/enforce=restricted"
            )
            deployment["spec"]["template"]["spec"]["containers"][0]["image"] = self.image
            self.kubectl(
                "create", "configmap", "tokenizer", f"--from-file={write_tokenizer(folder)}"
            )
        self.cluster.apply(self.namespace, [deployment])

    def install(self, release, *values):
        repository, _, tag = self.image.rpartition(":")
        values = [
            *(f"image.repository={repository}", f"image.tag={tag}", "drainSeconds=20"),
            *("resources.requests.cpu=10m", "envoy.resources.requests.cpu=10m", *values),
            "networkPolicy.from[0].podSelector.matchLabels.app=clients",
        ]
        if self.simulated:
            values.append("tokenizer.volume.configMap.name=tokenizer")
        if envoy := os.environ.get("E2E_ENVOY_IMAGE"):
            values.append(f"envoy.image={envoy}")
        self.helm("upgrade", "--install", release, CHART, "--set", ",".join(values))
        self.wait_for(f"statefulset/{release}")

    def wait_for(self, workload):
        self.kubectl("rollout", "status", workload, f"--timeout={self.patience_s}s")

    def pods(self, selector):
        return self.cluster.get(self.namespace, "pods", "-l", selector)["items"]

    def wait_until_old_pods_are_gone(self):
        for pod in self.cluster.get(self.namespace, "pods")["items"]:
            if "deletionTimestamp" in pod["metadata"]:
                name, limit = pod["metadata"]["name"], f"--timeout={self.patience_s}s"
                self.kubectl("wait", "--for=delete", f"pod/{name}", limit)

    def inside(self, release, *command):
        return self.kubectl("exec", f"statefulset/{release}", "-c", "picker", "--", *command)

    def replicas(self, release):
        return self.pods(f"app.kubernetes.io/name=picker,app.kubernetes.io/instance={release}")

    def decisions(self, release):
        """Of all replicas."""
        command = ("-c", "picker", "--", "sh", "-c", "cat /var/log/picker/*.jsonl; true")
        names = [pod["metadata"]["name"] for pod in self.replicas(release)]
        lines = "".join(self.kubectl("exec", name, *command) for name in names).splitlines()
        return sorted(map(json.loads, lines), key=lambda decision: decision["time"])

    def metrics(self, release):
        code = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
        return self.inside(release, "python3", "-c", code, "http://127.0.0.1:9090/metrics")

    @contextlib.contextmanager
    def clients(self):
        """Steady traffic through the Service from a pod. Yields the outcomes, filled in at exit."""
        address = self.cluster.get(self.namespace, "service/picker")["spec"]["clusterIP"]
        name = f"clients-{secrets.token_hex(3)}"
        script = (ROOT / "tests" / "cluster" / "clients.py").read_text()
        container = {
            "name": "clients",
            "image": self.image,
            "command": ["python3", "-uc", script, address, "8080"],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {"restartPolicy": "Never", "containers": [container]}
        metadata = {"name": name, "labels": {"app": "clients"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        self.cluster.apply(self.namespace, [pod])
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")
        wait_until(lambda: "started" in self.kubectl("logs", name))
        outcomes = {}
        yield outcomes
        self.kubectl("exec", name, "--", "touch", "/tmp/stop")
        outcomes |= json.loads(self.kubectl("logs", "--follow", name).splitlines()[-1])

    def describe(self):
        shown = [
            ("get", "pods", "-owide"),
            ("get", "events", "--field-selector=type=Warning,reason!=MissingClusterDNS"),
            ("logs", "-lapp.kubernetes.io/name", "--all-containers", "--prefix", "--tail=30"),
        ]
        return "\n".join(self.kubectl(*command, check=False) for command in shown)


@pytest.fixture(scope="session")
def _installed(tmp_path_factory):
    for name in ("E2E_KUBECONFIG", "E2E_IMAGE"):
        assert name in os.environ, f"set {name}, or use `make e2e-kind` or `make e2e-node`"
    cluster = Cluster(os.environ["E2E_KUBECONFIG"], tmp_path_factory.mktemp("kubectl"))
    site = Site(cluster, os.environ["E2E_IMAGE"])
    cluster.kubectl("create", "namespace", site.namespace)
    try:
        site.start_engines(tmp_path_factory.mktemp("tokenizer"))
        site.install("picker")
        site.wait_for("deploy/vllm")
        yield site
    except BaseException:
        print(site.describe())
        raise
    finally:
        cluster.kubectl("delete", "namespace", site.namespace, "--wait=false")


@pytest.fixture
def site(_installed):
    yield _installed
    print(_installed.describe())  # pytest shows it if the test failed.


@pytest.fixture
def pool_crd(site):
    """The cluster's own InferencePool definition, or else a stand-in for this test."""
    if site.kubectl("get", "crd", POOL_CRD, "--ignore-not-found"):
        yield
        return
    plural, _, group = POOL_CRD.partition(".")
    site.cluster.apply(site.namespace, [bare_crd(group, "v1", "InferencePool", plural)])
    site.kubectl("wait", "--for=condition=Established", f"crd/{POOL_CRD}")
    yield
    site.kubectl("delete", "crd", POOL_CRD)
