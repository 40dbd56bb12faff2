"""The chart on a cluster with a node, in front of simulated pods."""

import base64
import re

import pytest

from tests.support.real_parts.certificates import certificate
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

ASK_WITH_KEY = """
import ssl, sys, urllib.error, urllib.request as http
tls = ssl.create_default_context(cafile="/etc/picker/listen-tls/tls.crt")
tls.check_hostname = False
request = http.Request(sys.argv[1], headers={"authorization": "Bearer " + sys.argv[2]})
try:
    print(http.urlopen(request, context=tls, timeout=60).status)
except urllib.error.HTTPError as error:
    print(error.code)
"""


@pytest.fixture(scope="module", autouse=True)
def _installed(namespace, tmp_path_factory):
    namespace.start_simulated_engines(tmp_path_factory.mktemp("tokenizer"))
    namespace.install("picker")
    namespace.wait_for("deploy/vllm")


def known_endpoints(site, release):
    series = r'picker_requests_in_flight\{endpoint="(.*?)"'
    return set(re.findall(series, site.metrics(release)))


def test_repeated_prompt_through_the_sidecar_hits_the_cache(site):
    wait_until(lambda: known_endpoints(site, "picker") == site.engine_endpoints())

    output = site.helm("test", "picker", "--logs")

    print(output)
    assert "Every repeat hit the cache." in output
    wait_until(lambda: len(site.decisions("picker")) >= 7)  # The list of models, and six prompts.
    first, *repeats = site.decisions("picker")[-6:]
    assert {each["endpoint"] for each in repeats} == {first["endpoint"]}
    assert all(each["predicted_cached_tokens"] > 0 for each in repeats)
    assert repeats[-1]["cached_tokens"] > 0.8 * first["prompt_tokens"]
    assert repeats[-1]["token_source"] == "local"
    connected = re.findall(r"picker_kv_events_connected\{.*\} 1", site.metrics("picker"))
    assert len(connected) == len(site.engine_endpoints())


def test_picker_runs_without_root_or_restarts(site):
    assert site.inside("picker", "id", "-u").strip() == "65532"
    first, second = site.replicas("picker")
    for status in (first["status"], second["status"]):
        containers = status["initContainerStatuses"] + status["containerStatuses"]
        assert [each["restartCount"] for each in containers] == [0, 0, 0, 0]
    wait_until(lambda: "\npicker_peers 1.0" in site.metrics("picker"))


def test_each_replica_has_a_claim_and_the_one_secret(site):
    claims = site.get("persistentvolumeclaims")["items"]
    secret = site.get("secret/picker-shared-secret")
    read = ("-c", "picker", "--", "cat", "/etc/picker/secret/secret")

    phases = {each["metadata"]["name"]: each["status"]["phase"] for each in claims}
    assert phases == {"log-picker-0": "Bound", "log-picker-1": "Bound"}
    assert secret["immutable"]
    held = {site.kubectl("exec", f"picker-{number}", *read) for number in range(2)}
    assert held == {base64.b64decode(secret["data"]["secret"]).decode()}


def test_rolling_every_engine_fails_no_request(site):
    before = site.engine_endpoints()
    with site.clients(site.address("picker", 8080)) as outcomes:
        site.kubectl("rollout", "restart", "deploy/vllm")
        site.wait_for("deploy/vllm")
        site.wait_until_old_pods_are_gone()

    print(outcomes)
    assert set(outcomes) == {"ok"}
    assert known_endpoints(site, "picker") == site.engine_endpoints() != before


def test_new_setting_rolls_the_picker_keeps_the_secret_and_log_and_fails_no_request(site):
    before = {pod["metadata"]["uid"] for pod in site.replicas("picker")}
    with site.clients(site.address("picker", 8080)) as outcomes:
        earlier = wait_until(lambda: site.decisions("picker"))[-1]
        site.install("picker", "settings.overload-threshold=100")
        site.wait_until_old_pods_are_gone()

    print(outcomes)
    assert set(outcomes) == {"ok"}
    assert before.isdisjoint(pod["metadata"]["uid"] for pod in site.replicas("picker"))
    inherited = f"\npicker_peer_inherited_pods {len(site.engine_endpoints())}.0"
    assert inherited in site.metrics("picker")
    assert site.decisions("picker")[-1]["key_id"] == earlier["key_id"]
    assert earlier in site.decisions("picker")


def test_one_command_reports_on_every_replica(site):
    def served(*pods):
        return sum(each["route"] != "no_body" for each in site.decisions("picker", *pods))

    report = site.report("--replay-requests=0")

    assert report["requests"] == served() > max(served("picker-0"), served("picker-1"))


def test_sidecar_speaks_tls_and_follows_its_keys_with_no_restart(site, tmp_path):
    def write_keys(text):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "client-keys"}}
        site.apply([secret | {"stringData": {"api-keys": text}}])

    def answer(key):
        """The status, through the Service, to a client that trusts only our certificate."""
        url = f"https://{site.address('picker', 8080)}/v1/models"
        return int(site.inside("picker", "python3", "-c", ASK_WITH_KEY, url, key))

    folder = certificate(tmp_path, "picker")
    pair = (f"--cert={folder}/tls.crt", f"--key={folder}/tls.key")
    site.kubectl("create", "secret", "tls", "picker-tls", *pair)
    write_keys("first-key tenant=a\n")
    site.install("picker", "listen.apiKeysSecret=client-keys", "listen.tlsSecret=picker-tls")
    pods = {pod["metadata"]["uid"] for pod in site.replicas("picker")}

    assert "Every repeat hit the cache." in site.helm("test", "picker", "--logs")
    assert (answer("first-key"), answer("second-key")) == (200, 401)

    write_keys("second-key\n")
    # A change to a pod has the kubelet update its files now, and not within a minute or two.
    site.kubectl("annotate", "pod", "picker-0", "picker-1", "keys=new")
    wait_until(lambda: (answer("first-key"), answer("second-key")) == (401, 200), timeout_s=180)
    assert {pod["metadata"]["uid"] for pod in site.replicas("picker")} == pods


def test_gateway_mode_finds_its_pods_through_the_inference_pool(site, pool_crd):
    site.install("gateway-picker", "mode=gateway")
    try:
        assert known_endpoints(site, "gateway-picker") == site.engine_endpoints()
    finally:
        site.helm("uninstall", "gateway-picker")
