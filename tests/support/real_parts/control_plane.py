"""A real kube-apiserver and etcd on loopback. With no kubelet, tests set each pod's status."""

import datetime
import ipaddress
import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.picker_process import free_ports
from tests.support.programs import tool
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "charts" / "picker"
POOL_GROUP = "inference.networking.k8s.io"


def run(*command, stdin=None, check=True, timeout_s=240):
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0 or not check, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


class Cluster:
    """kubectl and helm for one kubeconfig, and never for the user's default one."""

    def __init__(self, kubeconfig, cache):
        self.kubeconfig = kubeconfig
        self._kubectl = [tool("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={cache}"]

    def kubectl_command(self, *arguments):
        return [*self._kubectl, *map(str, arguments)]

    def kubectl(self, *arguments, **options):
        return run(*self.kubectl_command(*arguments), **options)

    def helm(self, *arguments, **options):
        return run(tool("helm"), f"--kubeconfig={self.kubeconfig}", *arguments, **options)

    def apply(self, namespace, manifests, *flags):
        text = manifests if isinstance(manifests, str) else yaml.safe_dump_all(manifests)
        return self.kubectl("apply", "-n", namespace, "--server-side", *flags, "-f-", stdin=text)

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "-n", namespace, *what, "-ojson").stdout)


class ControlPlane(Cluster):
    """A context manager. `address` is where pods and nodes would reach it."""

    def __init__(self, folder, address="127.0.0.1", flags=()):
        super().__init__(folder / "admin.kubeconfig", folder / "cache")
        self.folder = folder
        self.address = address
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://{address}:{self.port}"
        self.certificate, self.key = folder / "tls.crt", folder / "tls.key"
        self.token = secrets.token_hex(16)
        self._flags = flags
        self._processes = {}

    def __enter__(self):
        _write_certificate(self.certificate, self.key, self.address)
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, {"token": self.token})
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        try:
            self.spawn(
                "etcd",
                *(f"--data-dir={self.folder / 'etcd'}", "--unsafe-no-fsync"),
                *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
                *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
                f"--initial-cluster=default={peers}",
            )
            # So that the API server's history starts late, and a watch from version 1 gets 410.
            for _ in range(2):
                wait_until(lambda: _write_to_etcd(clients))
            self.start_api_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._processes)):
            self.kill(name)

    def spawn(self, name, *flags):
        with (self.folder / f"{name}.log").open("ab") as output:
            command = [tool(name), *map(str, flags)]
            self._processes[name] = subprocess.Popen(command, stdout=output, stderr=output)
        return self._processes[name]

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def start_api_server(self):
        process = self.spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            *(f"--bind-address={self.address}", f"--advertise-address={self.address}"),
            *(f"--secure-port={self.port}", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self.key}"),
            *(f"--token-auth-file={self.folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=10.96.0.0/24"),
            "--feature-gates=WatchList=false",  # It needs a newer etcd than conda-forge has.
            *self._flags,
        )
        wait_until(lambda: process.poll() is not None or self._ready(), timeout_s=180)
        assert process.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]

    def _ready(self):
        try:
            return self.call("GET", "/readyz") == "ok"
        except OSError:
            return False

    def write_kubeconfig(self, path, user, server=None, namespace=None):
        server = server or self.url
        entries = {
            "cluster": {"server": server, "certificate-authority": str(self.certificate)},
            "user": user,
            "context": {"cluster": "test", "user": "test", "namespace": namespace},
        }
        config = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        config |= {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
        path.write_text(yaml.safe_dump(config))
        return path

    def call(self, method, path, body=None, token=None):
        """One request, by default as the administrator. Much quicker than kubectl."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            self.url + path,
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind},
            method=method,
        )
        try:
            with urllib.request.urlopen(request, context=self._tls, timeout=60) as response:
                text = response.read().decode()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise
        return json.loads(text) if text.startswith("{") else text

    def install_crds(self, definitions):
        for definition in definitions:
            self.call("POST", _CRDS, definition)

        def established(name):
            conditions = self.call("GET", f"{_CRDS}/{name}")["status"].get("conditions") or ()
            return ("Established", "True") in {(c["type"], c["status"]) for c in conditions}

        wait_until(lambda: all(established(each["metadata"]["name"]) for each in definitions))

    def namespace(self, labels=None):
        return Namespace(self, f"test-{secrets.token_hex(4)}", labels or {})


class Namespace:
    def __init__(self, plane, name, labels):
        self.plane, self.name = plane, name
        self.path = f"/api/v1/namespaces/{name}"
        self.pools = f"/apis/{POOL_GROUP}/v1/namespaces/{name}/inferencepools"
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        plane.call("POST", f"{self.path}/serviceaccounts", {"metadata": {"name": "default"}})

    def add_pod(self, name, address, *, ready=True, labels=None, annotations=None, gpus=0):
        """Returns its uid. It is on a node, so that deleting it leaves it terminating."""
        metadata = {"name": name, "labels": labels or {"app": "vllm"}, "annotations": annotations}
        spec = {"nodeName": "node", "containers": [{"name": "vllm", "image": "vllm"}]}
        if gpus:
            spec["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
            spec["nodeSelector"] = {"nvidia.com/gpu.product": "NVIDIA-H200"}
        pod = self.plane.call("POST", f"{self.path}/pods", {"metadata": metadata, "spec": spec})
        self.set_status(name, phase="Running", podIP=address, conditions=_conditions(ready))
        return pod["metadata"]["uid"]

    def set_status(self, name, **status):
        self.plane.call("PATCH", f"{self.path}/pods/{name}/status", {"status": status})

    def set_ready(self, name, ready):
        self.set_status(name, conditions=_conditions(ready))

    def edit_pod(self, name, **metadata):
        self.plane.call("PATCH", f"{self.path}/pods/{name}", {"metadata": metadata})

    def delete_pod(self, name, grace_s=0):
        self.plane.call("DELETE", f"{self.path}/pods/{name}?gracePeriodSeconds={grace_s}")

    def token(self, account, bound_secret=None):
        spec = {}
        if bound_secret:
            self.plane.call("POST", f"{self.path}/secrets", {"metadata": {"name": bound_secret}})
            spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": bound_secret}}
        path = f"{self.path}/serviceaccounts/{account}/token"
        return self.plane.call("POST", path, {"spec": spec})["status"]["token"]


_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def bare_crd(group, version, kind, plural):
    """Names a kind and accepts any fields, where the real definition is not at hand."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**served, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def _write_to_etcd(url):
    try:
        with urllib.request.urlopen(f"{url}/v3/kv/put", b'{"key": "YQ=="}', timeout=60):
            return True
    except OSError:
        return False


def _conditions(ready):
    return [{"type": "Ready", "status": str(ready)}]


def _write_certificate(certificate_path, key_path, address):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test API server")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    addresses = [x509.IPAddress(ipaddress.ip_address(each)) for each in (address, "10.96.0.1")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    key_path.write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))


def render_chart(*values, namespace="default", release="picker"):
    flags = [flag for value in values for flag in ("--set", value)]
    text = helm_offline("template", release, CHART, "--namespace", namespace, *flags).stdout
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def helm_offline(*arguments, **options):
    return run(tool("helm"), f"--kubeconfig={os.devnull}", *arguments, **options)
