"""Runs the cluster suite on one real node: `python -m tests.cluster.node [PYTEST_ARGUMENTS]`.

The control plane, containerd and the kubelet all run in private mount, network and process
namespaces, which end with this program. It needs root, and the images of build-images.sh.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support.real_parts.control_plane import ROOT, ControlPlane, run
from tests.support.real_vllm import MODEL
from tests.support.waiting import wait_until

CACHE = ROOT / ".tools" / "node"
STATE = Path("/var/lib/node")  # On a tmpfs that only this node sees.
VLLM_ENVIRONMENT = (ROOT / ".venv-vllm").resolve()
MODELS = Path(HF_HUB_CACHE)
ADDRESS = "10.200.0.1"
POD_RANGE = "10.201.0.0/24"
SOCKET = STATE / "containerd.sock"

# The kubelet insists on these, and they are the whole machine's. So it is shown plain files.
SHOWN_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}

CONTAINERD = f"""
version = 2
root = "{STATE}/containerd"
grpc.address = "{SOCKET}"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "localhost/pause:e2e"
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{STATE}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{STATE}/runc"
"""

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "volumePluginDir": f"{STATE}/volume-plugins",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
}


def main(pytest_arguments):
    if os.getpid() != 1:
        enter_namespaces(pytest_arguments)
    isolate()
    flags = ["--endpoint-reconciler-type=lease", "--kubelet-preferred-address-types=Hostname"]
    flags.append("--disable-admission-plugins=TaintNodesByCondition")  # No controller lifts it.
    try:
        with ControlPlane(STATE, ADDRESS, flags) as plane:
            start_node(plane)
            add_volumes(plane)
            settings = {
                "E2E_KUBECONFIG": str(plane.kubeconfig),
                "E2E_IMAGE": "localhost/kv-picker:e2e",
                "E2E_VALUES": str(write("values.yaml", yaml.safe_dump(chart_values()))),
                "E2E_VLLM": str(write("vllm.yaml", yaml.safe_dump(vllm_deployment()))),
                "E2E_NODE_ADDRESS": ADDRESS,
            }
            command = [sys.executable, "-m", "pytest", "-m", "cluster", "tests/cluster"]
            return subprocess.call([*command, *pytest_arguments], env=os.environ | settings)
    finally:
        for log in STATE.glob("*.log"):
            shutil.copy(log, CACHE)


def enter_namespaces(pytest_arguments):
    if os.geteuid() != 0:
        sys.exit("A node needs root.")
    needed = ("containerd", "runc", "ip", "iptables", "unshare", "/usr/lib/cni/bridge")
    if missing := [program for program in needed if not shutil.which(program)]:
        sys.exit(f"{', '.join(missing)} not found: see CONTRIBUTING.md for the packages")
    if not (CACHE / "kv-picker.tar").exists():
        sys.exit("Run tests/cluster/build-images.sh first.")
    if not (VLLM_ENVIRONMENT / "installed").exists():
        sys.exit("Run tests/vllm/install.sh first.")
    os.environ["E2E_HOST_MOUNTS"] = os.readlink("/proc/self/ns/mnt")
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    os.execvp("unshare", [*unshare, sys.executable, "-m", __spec__.name, *pytest_arguments])


def isolate():
    own_mounts = os.readlink("/proc/self/ns/mnt")
    assert os.environ.get("E2E_HOST_MOUNTS", own_mounts) != own_mounts, "not in a private namespace"
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
    for folder in ("/run", "/var/log", "/var/lib"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    STATE.mkdir()

    for line in Path("/proc/self/mounts").read_text().splitlines():
        if (mount_point := line.split()[1]).startswith("/sys"):
            run("mount", "-o", "remount,bind,ro", mount_point)
    for folder in Path("/proc/sys").iterdir():
        if folder.name != "net":
            run("mount", "--bind", "-o", "ro", folder, folder)
    for name, value in SHOWN_SYSCTLS.items():
        shown = write(name.replace("/", "."), f"{value}\n")
        run("mount", "--bind", shown, f"/proc/sys/{name}")
    run("mount", "--make-rshared", "/")


def start_node(plane):
    bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "hairpinMode": True}
    bridge["ipam"] = {"type": "host-local", "subnet": POD_RANGE}
    (STATE / "cni").mkdir()
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    write("cni/pods.conflist", json.dumps(network))
    # In this mode runc carries on when it cannot write to the cgroups.
    write("runc", '#!/bin/sh\nexec runc --rootless=true "$@"\n').chmod(0o755)
    plane.spawn("containerd", "--config", write("containerd.toml", CONTAINERD))
    wait_until(SOCKET.exists)
    for archive in CACHE.glob("*.tar"):
        run("ctr", "--address", SOCKET, "--namespace", "k8s.io", "images", "import", archive)

    kubeconfig = f"--kubeconfig={plane.kubeconfig}"
    alone = (kubeconfig, "--secure-port=0", "--leader-elect=false")
    plane.spawn("kube-scheduler", *alone)
    plane.spawn(
        "kube-controller-manager",
        *alone,
        *(f"--service-account-private-key-file={plane.key}", f"--root-ca-file={plane.certificate}"),
        f"--flex-volume-plugin-dir={STATE}/volume-plugins",
        # It would evict the Pod that stands for Istio's Envoy, whose node has no kubelet.
        "--controllers=*,-node-lifecycle-controller",
    )
    plane.spawn(
        "kubelet",
        *(kubeconfig, "--hostname-override=localhost", f"--node-ip={ADDRESS}"),
        f"--config={write('kubelet.yaml', yaml.safe_dump(KUBELET))}",
    )
    plane.spawn(
        "kube-proxy",
        *(kubeconfig, "--hostname-override=localhost", "--masquerade-all", "--oom-score-adj=0"),
        "--conntrack-max-per-core=0",  # The table's size is the whole machine's.
    )
    run("ip", "route", "add", "10.96.0.0/24", "dev", "lo")

    def ready():
        nodes = plane.call("GET", "/api/v1/nodes")["items"]
        conditions = nodes[0]["status"].get("conditions", ()) if nodes else ()
        return ("Ready", "True") in {(each["type"], each["status"]) for each in conditions}

    wait_until(ready, timeout_s=120)


def add_volumes(plane):
    """Folders for the logs' claims: one for each replica that the suite installs."""
    for number in range(16):
        folder = STATE / f"volume-{number}"
        folder.mkdir()
        folder.chmod(0o777)  # The kubelet applies no fsGroup to a host's folder.
        spec = {"capacity": {"storage": "5Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["hostPath"] = {"path": str(folder)}
        volume = {"metadata": {"name": folder.name}, "spec": spec}
        plane.call("POST", "/api/v1/persistentvolumes", volume)


def chart_values():
    """Envoy's stand-in, and the model's tokenizer, which the node could not fetch."""
    tokenizer = shutil.copytree(
        Path(try_to_load_from_cache(MODEL, "tokenizer.json")).parent,
        STATE / "tokenizer",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    return {
        "envoy": {"image": "localhost/envoy:e2e"},
        "tokenizer": {"volume": {"hostPath": {"path": str(tokenizer)}}},
    }


def vllm_deployment():
    """cpu.yaml with a stand-in for vLLM's image: this host's installation, mounted read-only."""
    deployment = yaml.safe_load((ROOT / "deploy" / "vllm" / "cpu.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    python = (VLLM_ENVIRONMENT / "bin" / "python").resolve().parents[1]
    for number, folder in enumerate(sorted({Path("/usr"), python, VLLM_ENVIRONMENT, MODELS})):
        name, path = f"host-{number}", str(folder)
        pod["volumes"].append({"name": name, "hostPath": {"path": path}})
        container["volumeMounts"].append({"name": name, "mountPath": path, "readOnly": True})
    env = {each["name"]: each["value"] for each in container["env"]} | {
        "PATH": f"{VLLM_ENVIRONMENT}/bin:/usr/bin",
        "HF_HUB_CACHE": str(MODELS),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "OMP_NUM_THREADS": "1",  # This and the request let two pods share a small machine.
    }
    container["resources"]["requests"]["cpu"] = "100m"
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["image"] = "localhost/vllm:e2e"
    return deployment


def write(name, text):
    (STATE / name).write_text(text)
    return STATE / name


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
