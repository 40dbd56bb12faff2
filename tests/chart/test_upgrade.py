"""What lasts through rollouts and upgrades: the secret, the logs and the service."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.real_parts.control_plane import CHART, run
from tests.support.waiting import wait_until

RELEASED = Path(__file__).parent / "released"
CLIENTS = "--set=networkPolicy.clients[0].podSelector.matchLabels.app=chat"


@pytest.fixture
def namespace(plane):
    return plane.namespace()


def helm(namespace, *arguments, **options):
    return namespace.plane.helm("-n", namespace.name, *arguments, **options)


def names(namespace, kind):
    return {each["metadata"]["name"] for each in namespace.plane.get(namespace.name, kind)["items"]}


def secret_of_a_new_pod(namespace, root):
    """Runs the init container's command with the chart's account, and its mounts under `root`."""
    plane = namespace.plane
    spec = plane.get(namespace.name, "statefulset/picker")["spec"]["template"]["spec"]
    (container,) = [each for each in spec["initContainers"] if each["name"] == "secret"]
    folders = {each["name"]: root / each["mountPath"][1:] for each in container["volumeMounts"]}
    for folder in folders.values():
        folder.mkdir(parents=True)
    (folders["token"] / "token").write_text(namespace.token(spec["serviceAccountName"]))
    (folders["token"] / "ca.crt").write_bytes(plane.certificate.read_bytes())
    (earlier,) = [each["secret"] for each in spec["volumes"] if each["name"] == "earlier-secret"]
    value = plane.kubectl(
        *("get", "-n", namespace.name, "secret", earlier["secretName"], "--ignore-not-found"),
        "-ogo-template={{.data.secret | base64decode}}",
    ).stdout
    if value:
        (folders["earlier-secret"] / "secret").write_text(value)

    _, flag, script, api_path, *paths = container["command"]
    run(
        *("env", "-i", f"PATH={os.defpath}", f"KUBERNETES_SERVICE_HOST={plane.address}"),
        *(f"KUBERNETES_SERVICE_PORT={plane.port}", sys.executable, flag, script, api_path),
        *(root / path[1:] for path in paths),
    )
    return (root / "etc/picker/secret/secret").read_text()


def test_replicas_that_start_together_agree_on_a_secret_of_their_own(plane, tmp_path):
    secrets = []
    for namespace in (plane.namespace(), plane.namespace()):
        helm(namespace, "install", "picker", CHART)
        roots = [tmp_path / namespace.name / str(number) for number in range(3)]
        with ThreadPoolExecutor() as threads:
            secrets += set(threads.map(secret_of_a_new_pod, [namespace] * 3, roots))
    first, second = secrets
    assert first != second
    assert len(first) >= 32


def test_secret_survives_an_upgrade_and_a_reinstall(namespace, tmp_path):
    helm(namespace, "install", "picker", CHART)
    first = secret_of_a_new_pod(namespace, tmp_path / "installed")
    helm(namespace, "upgrade", "picker", CHART, "--set", "settings.policy=random")
    helm(namespace, "uninstall", "picker")
    helm(namespace, "install", "picker", CHART)
    assert secret_of_a_new_pod(namespace, tmp_path / "reinstalled") == first


@pytest.mark.parametrize("flags", [(), ("--server-side",)])
def test_secret_survives_applying_a_new_render_as_argo_cd_does(plane, namespace, tmp_path, flags):
    secrets = set()
    for sync in ("first", "second"):
        manifests = helm(namespace, "template", "picker", CHART, "--skip-tests").stdout
        plane.kubectl("apply", "-n", namespace.name, *flags, "-f-", stdin=manifests)
        secrets.add(secret_of_a_new_pod(namespace, tmp_path / sync))
    assert len(secrets) == 1


def test_charts_account_reaches_no_other_secret(plane, namespace):
    helm(namespace, "install", "picker", CHART)
    account = f"--as=system:serviceaccount:{namespace.name}:picker"
    for action in ("get secret/other", "list secrets", "create secrets"):
        asked = ("auth", "can-i", "-n", namespace.name, account, *action.split())
        assert plane.kubectl(*asked, check=False).stdout == "no\n"


def install_released(namespace):
    helm(namespace, "install", "picker", RELEASED)
    path = f"/apis/apps/v1/namespaces/{namespace.name}/deployments/picker/status"
    namespace.plane.call("PATCH", path, {"status": {"replicas": 2, "readyReplicas": 2}})


def test_upgrade_keeps_the_old_pods_serving_and_the_secret_and_the_log(plane, namespace, tmp_path):
    install_released(namespace)
    refusal = helm(namespace, "upgrade", "picker", CHART, check=False).stderr
    assert "would cut off its clients" in refusal
    annotate, delete = [line.split()[1:] for line in refusal.splitlines() if "  kubectl" in line]

    plane.kubectl(*annotate)
    notes = helm(namespace, "upgrade", "picker", CHART, CLIENTS).stdout

    assert " ".join(delete) in notes
    assert names(namespace, "deployments") == names(namespace, "statefulsets") == {"picker"}
    assert secret_of_a_new_pod(namespace, tmp_path) == "the secret of an earlier release"
    plane.kubectl(*delete)
    claim = plane.get(namespace.name, "pvc/picker")
    assert "deletionTimestamp" not in claim["metadata"]


def test_upgrade_with_the_shared_claim_goes_on_writing_to_it(plane, namespace):
    install_released(namespace)
    before = plane.get(namespace.name, "pvc/picker")["metadata"]["uid"]
    helm(namespace, "upgrade", "picker", CHART, CLIENTS, "--set=log.storage=claim")
    volumes = plane.get(namespace.name, "deploy/picker")["spec"]["template"]["spec"]["volumes"]
    assert {"name": "log", "persistentVolumeClaim": {"claimName": "picker"}} in volumes
    assert plane.get(namespace.name, "pvc/picker")["metadata"]["uid"] == before


@pytest.fixture
def stateful_set_controller(plane):
    flags = ("--secure-port=0", "--leader-elect=false", "--controllers=statefulset")
    volumes = f"--flex-volume-plugin-dir={plane.folder / 'volume-plugins'}"
    plane.spawn("kube-controller-manager", f"--kubeconfig={plane.kubeconfig}", volumes, *flags)
    yield
    plane.kill("kube-controller-manager")


@pytest.mark.usefixtures("stateful_set_controller")
def test_rollout_replaces_one_replica_at_a_time_and_each_keeps_its_claim(plane, namespace):
    release = "picker-" + "x" * 46  # The longest that Helm takes.

    def listed(kind):
        items = plane.call("GET", f"{namespace.path}/{kind}")["items"]
        return {each["metadata"]["uid"]: each for each in items}

    def start(pod):
        ready = [{"type": "Ready", "status": "True"}]
        namespace.set_status(pod["metadata"]["name"], phase="Running", conditions=ready)

    def log_claims():
        volumes = [volume for pod in listed("pods").values() for volume in pod["spec"]["volumes"]]
        return {v["persistentVolumeClaim"]["claimName"] for v in volumes if v["name"] == "log"}

    helm(namespace, "install", release, CHART)
    wait_until(lambda: len(listed("pods")) == 2, timeout_s=120)
    known, claims, mounted = listed("pods"), listed("persistentvolumeclaims"), log_claims()
    assert len(claims) == len(mounted) == 2
    for pod in known.values():
        start(pod)

    helm(namespace, "upgrade", release, CHART, "--set=settings.overload-threshold=9")
    for _ in range(2):
        (new,) = wait_until(lambda: listed("pods").keys() - known.keys())
        pods = listed("pods")
        assert sorted(pod["status"]["phase"] for pod in pods.values()) == ["Pending", "Running"]
        known.update(pods)
        start(pods[new])

    assert log_claims() == mounted
    helm(namespace, "uninstall", release)
    assert listed("persistentvolumeclaims").keys() == claims.keys()
