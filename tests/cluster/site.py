"""One new namespace of the cluster under test, and what the tests do in it."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import yaml

from loadgen.pod import write_tokenizer
from tests.support.real_parts.control_plane import CHART, ROOT, run
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "deploy" / "vllm"
POD_SECURITY = "pod-security.kubernetes.io/enforce"
PATIENCE_S = 1200  # Real vLLM may have its image and its model to download.
BEHIND_ISTIO = ("mode=gateway", "gateway.provider=istio", "gateway.name=inference")

_STATUS = """
import sys, urllib.request as http
try:
    print(http.urlopen(sys.argv[1], timeout=20).status)
except OSError as error:
    print(getattr(error, "code", 0))
"""


class Site:
    def __init__(self, cluster, image, folder):
        self.cluster, self.image, self._folder = cluster, image, folder
        self.namespace = f"picker-e2e-{secrets.token_hex(3)}"
        self.repository, _, tag = image.rpartition(":")
        small = {"requests": {"cpu": "10m"}}
        given = os.environ.get("E2E_VALUES")
        self._values = yaml.safe_load(Path(given).read_text()) if given else {}
        self._values |= {"image": {"tag": tag}, "resources": small, "drainSeconds": 20}
        self._values["envoy"] = self._values.get("envoy", {}) | {"resources": small}

    def kubectl(self, *arguments, **options):
        options.setdefault("timeout_s", PATIENCE_S + 30)
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options).stdout

    def helm(self, *arguments):
        return self.cluster.helm("-n", self.namespace, *arguments).stdout

    def get(self, *what):
        return self.cluster.get(self.namespace, *what)

    def apply(self, manifests):
        self.cluster.apply(self.namespace, manifests)

    def values_file(self):
        """What this cluster needs of any install: its images, and small requests."""
        path = self._folder / "values.yaml"
        path.write_text(yaml.safe_dump(self._values))
        return path

    def start_simulated_engines(self, folder):
        self.cluster.kubectl("label", "ns", self.namespace, f"{POD_SECURITY}=restricted")
        deployment = yaml.safe_load((EXAMPLES / "simulated.yaml").read_text())
        deployment["spec"]["template"]["spec"]["containers"][0]["image"] = self.image
        self.kubectl("create", "configmap", "tokenizer", f"--from-file={write_tokenizer(folder)}")
        self._values["tokenizer"] = {"volume": {"configMap": {"name": "tokenizer"}}}
        self.apply([deployment])

    def real_engines(self):
        """The Deployment that E2E_VLLM names, or else the example that suits the nodes."""
        nodes = self.get("nodes")["items"]
        gpus = sum(int(n["status"].get("allocatable", {}).get("nvidia.com/gpu", 0)) for n in nodes)
        path = os.environ.get("E2E_VLLM") or EXAMPLES / ("gpu.yaml" if gpus >= 2 else "cpu.yaml")
        return yaml.safe_load(Path(path).read_text())

    def engine_endpoints(self):
        return {f"{pod['status']['podIP']}:8000" for pod in self.pods("app=vllm")}

    def expose_engines(self):
        """Gives them the Service that a team would have before the picker. Returns its address."""
        self.kubectl("expose", "deploy/vllm", "--port=8000", "--name=llm")
        return self.address("llm", 8000)

    def address(self, service, port):
        return f"{self.get(f'service/{service}')['spec']['clusterIP']}:{port}"

    def install(self, release, *values):
        values = [f"image.repository={self.repository}", *values]
        values.append("networkPolicy.from[0].podSelector.matchLabels.app=clients")
        flags = ("--values", self.values_file(), "--set", ",".join(values))
        self.helm("upgrade", "--install", release, CHART, *flags)
        self.wait_for(f"statefulset/{release}")

    def wait_for(self, workload):
        self.kubectl("rollout", "status", workload, f"--timeout={PATIENCE_S}s")

    def pods(self, selector):
        return self.get("pods", "-l", selector)["items"]

    def wait_until_old_pods_are_gone(self):
        for pod in self.get("pods")["items"]:
            if "deletionTimestamp" in pod["metadata"]:
                name, limit = pod["metadata"]["name"], f"--timeout={PATIENCE_S}s"
                self.kubectl("wait", "--for=delete", f"pod/{name}", limit)

    def inside(self, release, *command):
        return self.kubectl("exec", f"statefulset/{release}", "-c", "picker", "--", *command)

    def replicas(self, release):
        return self.pods(f"app.kubernetes.io/name=picker,app.kubernetes.io/instance={release}")

    def decisions(self, release, *names):
        """Of these replicas, or else of all."""
        command = ("-c", "picker", "--", "sh", "-c", "cat /var/log/picker/*.jsonl; true")
        names = names or [pod["metadata"]["name"] for pod in self.replicas(release)]
        lines = "".join(self.kubectl("exec", name, *command) for name in names).splitlines()
        return sorted(map(json.loads, lines), key=lambda decision: decision["time"])

    def metrics(self, release):
        code = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
        return self.inside(release, "python3", "-c", code, "http://127.0.0.1:9090/metrics")

    def status(self, release, url):
        """What a pod gets from this URL, or 0 if it gets no answer."""
        return int(self.inside(release, "python3", "-c", _STATUS, url))

    def shell(self, script):
        """Runs commands as a user would, in the repository's root and against this cluster."""
        folders = (ROOT / ".tools" / "bin", Path(sys.executable).parent, os.environ["PATH"])
        env = (f"KUBECONFIG={self.cluster.kubeconfig}", f"PATH={':'.join(map(str, folders))}")
        env += (f"KUBECACHEDIR={self._folder}",)
        script = f"cd '{ROOT}'\n{script}"
        return run("env", *env, "bash", "-ec", script, timeout_s=2 * PATIENCE_S).stdout

    def report(self, *flags):
        return json.loads(self.shell(f"picker report -n {self.namespace} --json {' '.join(flags)}"))

    @contextlib.contextmanager
    def forwarded(self, pod, port):
        """Yields a loopback port that leads to this one of the pod."""
        command = ("port-forward", "-n", self.namespace, "--address=127.0.0.1", pod, f":{port}")
        log = self._folder / f"{pod}-{port}.log"
        with (
            log.open("w") as output,
            subprocess.Popen(self.cluster.kubectl_command(*command), stdout=output) as process,
        ):
            try:
                yield int(wait_until(lambda: re.search(r":(\d+) ->", log.read_text()))[1])
            finally:
                process.kill()

    @contextlib.contextmanager
    def clients(self, address, count=4, chats=None):
        """Chats from a pod: so many for each client, or else until exit. Yields the outcomes.

        They are filled in at exit.
        """
        name = f"clients-{secrets.token_hex(3)}"
        script = (ROOT / "tests" / "cluster" / "clients.py").read_text()
        container = {
            "name": "clients",
            "image": self.image,
            "command": ["python3", "-uc", script, address, str(count), str(chats or 10_000)],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {"restartPolicy": "Never", "containers": [container]}
        metadata = {"name": name, "labels": {"app": "clients"}}
        self.apply([{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}])
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")
        wait_until(lambda: "started" in self.kubectl("logs", name))
        outcomes = {}
        try:
            yield outcomes
        finally:
            if chats is None:
                self.kubectl("exec", name, "--", "sh", "-c", ": > /tmp/stop")
        outcomes |= json.loads(self.kubectl("logs", "--follow", name).splitlines()[-1])

    def describe(self):
        shown = [
            ("get", "pods", "-owide"),
            ("get", "events", "--field-selector=type=Warning,reason!=MissingClusterDNS"),
            ("logs", "-lapp.kubernetes.io/name", "--all-containers", "--prefix", "--tail=30"),
            ("logs", "-lapp=vllm", "--prefix", "--tail=10"),
        ]
        return "\n".join(self.kubectl(*command, check=False) for command in shown)
