"""What the chart renders, with no cluster."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import picker
from picker.cli.durations import seconds
from picker.envoy.process import find_envoy
from picker.server.config import LiveConfig
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.settings import Settings
from tests.support.real_parts.control_plane import CHART, ROOT, helm_offline, render_chart, run
from tests.support.routing import router_with


def rendered(*values):
    return {(each["kind"], each["metadata"]["name"]): each for each in render_chart(*values)}


def workload(manifests):
    return manifests.get(("StatefulSet", "picker")) or manifests["Deployment", "picker"]


def pod_template(manifests):
    return workload(manifests)["spec"]["template"]


def config_text(manifests):
    return manifests["ConfigMap", "picker"]["data"]["picker.yaml"]


def test_default_install_needs_no_custom_resource():
    groups = {each["apiVersion"].rpartition("/")[0] for each in render_chart()}
    assert groups == {"", "apps", "policy", "networking.k8s.io", "rbac.authorization.k8s.io"}


def test_labels_replace_the_default_and_numbers_stay_whole(tmp_path):
    values = {"pool": {"matchLabels": {"build": 20260101}}, "image": {"tag": 20260102}}
    values["settings"] = {"max_prefix_tokens": 2_000_000}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    text = helm_offline("template", CHART, "--values", tmp_path / "values.yaml").stdout
    assert "endpoint-selector: build=20260101\n" in text
    assert "max-prefix-tokens: 2000000\n" in text
    assert "kv-picker:20260102" in text


def test_only_a_changed_setting_changes_the_pod():
    default = pod_template(rendered())
    assert default == pod_template(rendered("settings.policy=random"))  # Reloaded in place.
    assert default != pod_template(rendered("settings.overload-threshold=9"))


def test_envoy_accepts_the_sidecars_config_and_arguments(tmp_path):
    manifests = rendered("tokenizer.volume.emptyDir.medium=Memory", "existingSecret=mine")
    (tmp_path / "picker.yaml").write_text(
        config_text(manifests).replace("/run/envoy", str(tmp_path))
    )
    writer, sidecar = pod_template(manifests)["spec"]["initContainers"]
    script = re.sub("/etc/picker/config|/run/envoy", str(tmp_path), writer["command"][-1])
    run("env", f"PATH={Path(sys.executable).parent}:{os.defpath}", *writer["command"][:-1], script)

    arguments = [each.replace("/run/envoy", str(tmp_path)) for each in sidecar["args"]]
    assert "OK" in run(find_envoy(), "--mode", "validate", *arguments).stdout
    assert sidecar["restartPolicy"] == "Always"  # So that it outlives the picker's drain.
    assert [mount["name"] for mount in sidecar["volumeMounts"]] == ["envoy"]


def test_every_path_in_the_config_is_mounted():
    manifests = rendered(
        *("mode=gateway", "gateway.tlsSecret=tls", "pool.apiKeySecret=key", "log.storage=claim"),
        *("tokenizer.volume.persistentVolumeClaim.claimName=models", "tokenizer.path=llama"),
    )
    (container,) = pod_template(manifests)["spec"]["containers"]
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    paths = re.findall(r": (/.*)", config_text(manifests))
    assert len(paths) == 5
    assert all(path.startswith(mounts) for path in paths)
    assert {"name": "HF_HUB_OFFLINE", "value": "1"} in container["env"]


def test_each_container_has_the_keys_and_certificate_that_it_reads():
    manifests = rendered("listen.apiKeysSecret=a", "listen.tlsSecret=b", "pool.apiKeySecret=c")
    config, spec = yaml.safe_load(config_text(manifests)), pod_template(manifests)["spec"]
    secrets = {each["name"]: each.get("secret", {}).get("secretName") for each in spec["volumes"]}
    found = {
        container["name"]: {
            setting: secrets[mount["name"]]
            for setting in ("api-keys-file", "listen-cert-path", "pod-api-key-file")
            for mount in container["volumeMounts"]
            if Path(config[setting]).is_relative_to(mount["mountPath"])
        }
        for container in spec["initContainers"] + spec["containers"]
    }
    every = {"api-keys-file": "a", "listen-cert-path": "b", "pod-api-key-file": "c"}
    assert found["picker"] == found["envoy-config"] == every
    assert found["envoy"] == {"listen-cert-path": "b"}
    assert manifests["Service", "picker"]["spec"]["ports"][0] == {"name": "https", "port": 8080}


@pytest.mark.parametrize("mode", ["standalone", "gateway"])
def test_two_renders_are_the_same(mode):
    assert render_chart(f"mode={mode}") == render_chart(f"mode={mode}")


def test_a_stopping_pod_waits_for_the_longest_answer_of_its_route():
    manifests = rendered("mode=gateway", "gateway.name=edge")
    (rule,) = manifests["HTTPRoute", "picker"]["spec"]["rules"]
    drain_s = yaml.safe_load(config_text(manifests))["drain-timeout"]
    assert f"{drain_s}s" == rule["timeouts"]["request"]
    assert pod_template(manifests)["spec"]["terminationGracePeriodSeconds"] > drain_s + 5


ISOLATE_BY_VARIABLE = "env[0].name=PICKER_ISOLATE_TENANTS"


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        ("settings.isolate-tenants=false", "FailOpen"),
        ("gateway.failureMode=FailClose", "FailClose"),
        ("settings.isolate_tenants=true", "FailClose"),
        (f"{ISOLATE_BY_VARIABLE},env[0].value=Yes", "FailClose"),
        (f"{ISOLATE_BY_VARIABLE},env[0].valueFrom.configMapKeyRef.key=a", "FailClose"),
        (f"{ISOLATE_BY_VARIABLE},env[0].value=off,settings.isolate-tenants=true", "FailOpen"),
        (f"{ISOLATE_BY_VARIABLE},env[0].value=,settings.isolate-tenants=true", "FailClose"),
    ],
)
def test_pool_fails_closed_when_tenants_are_isolated(values, mode):
    pool = rendered("mode=gateway", values)["InferencePool", "picker"]
    assert pool["spec"]["endpointPickerRef"]["failureMode"] == mode


@pytest.mark.parametrize(
    "values",
    [
        "listen.apiKeysSecret=keys",
        "settings.tenant_header=x-team",
        "settings.trust-client-headers=true",
        "env[0].name=PICKER_TENANT_HEADER,env[0].value=x-team",
    ],
)
def test_sidecar_isolates_tenants_that_it_can_tell_apart(values):
    assert "isolate-tenants: true" in config_text(rendered("settings.isolate-tenants=true", values))


@pytest.mark.parametrize(
    "values", ["replicas=2", "gateway.failureMode=FailClose", "settings.secure-serving=false"]
)
def test_istio_stops_using_a_crashed_replica_at_its_first_error(values):
    rule = rendered("mode=gateway", "gateway.provider=istio", values)["DestinationRule", "picker"]
    (port,) = rule["spec"]["trafficPolicy"]["portLevelSettings"]
    assert port["outlierDetection"]["consecutive5xxErrors"] == 1
    assert ("minHealthPercent" in port["outlierDetection"]) == ("FailClose" in values)
    assert ("tls" in port) == ("secure-serving" not in values)


def test_envoys_folder_needs_no_room_on_the_nodes_disk():
    volumes = pod_template(rendered())["spec"]["volumes"]
    assert {"name": "envoy", "emptyDir": {"medium": "Memory"}} in volumes


def test_two_replicas_spread_and_only_they_reach_the_peer_port():
    manifests = rendered()
    deployment = workload(manifests)["spec"]
    assert "affinity" not in deployment["template"]["spec"]
    assert deployment["replicas"] == 2
    assert len(deployment["template"]["spec"]["topologySpreadConstraints"]) == 2
    assert manifests["PodDisruptionBudget", "picker"]["spec"]["maxUnavailable"] == 1
    rules = manifests["NetworkPolicy", "picker"]["spec"]["ingress"]
    (rule,) = [each for each in rules if {"port": Settings().peer_port} in each["ports"]]
    assert rule["from"] == [{"podSelector": deployment["selector"]}]


@pytest.mark.parametrize(("mode", "together"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
def test_replicas_share_a_claim_and_their_node_can_still_be_drained(mode, together):
    manifests = rendered("log.storage=claim", f"log.accessMode={mode}")
    assert ("affinity" in pod_template(manifests)["spec"]) == together
    budget = manifests["PodDisruptionBudget", "picker"]["spec"]["maxUnavailable"]
    assert budget == ("100%" if together else 1)


@pytest.mark.parametrize(("replicas", "surge"), [(1, 1), (2, 0)])
def test_rollout_on_the_claims_node_needs_room_for_two_and_keeps_one_serving(replicas, surge):
    manifests = rendered("log.storage=claim", f"replicas={replicas}")
    strategy = manifests["Deployment", "picker"]["spec"]["strategy"]["rollingUpdate"]
    assert strategy == {"maxSurge": surge, "maxUnavailable": 1 - surge}


def test_lone_replica_keeps_its_log_and_is_replaced_before_it_stops():
    manifests = rendered("replicas=1")
    assert workload(manifests)["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    volume = {"name": "log", "persistentVolumeClaim": {"claimName": "picker"}}
    assert volume in pod_template(manifests)["spec"]["volumes"]
    assert ("PersistentVolumeClaim", "picker") in manifests


@pytest.mark.parametrize(
    ("values", "least"), [("replicas=3", 3), ("replicas=1", 2), ("replicas=1,log.storage=none", 1)]
)
def test_autoscaler_owns_the_count_and_leaves_one_to_serve_in_a_rollout(values, least):
    manifests = rendered("autoscaling.enabled=true", values)
    assert "replicas" not in workload(manifests)["spec"]
    autoscaler = manifests["HorizontalPodAutoscaler", "picker"]["spec"]
    assert autoscaler["minReplicas"] == least
    assert autoscaler["scaleTargetRef"]["kind"] == workload(manifests)["kind"]


def test_values_kept_from_the_first_release_still_render(tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in the place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "picker")
    shutil.copy(ROOT / "tests" / "fixtures" / "chart-values-0.1.0.yaml", chart / "values.yaml")
    text = helm_offline("template", chart, "--set", "log.storage=claim").stdout
    (deployment,) = [each for each in yaml.safe_load_all(text) if each["kind"] == "Deployment"]
    assert deployment["spec"]["replicas"] == 1


@pytest.mark.parametrize(
    ("provider", "kinds"),
    [
        ("istio", {"DestinationRule"}),
        ("gke", {"HealthCheckPolicy", "GCPBackendPolicy"}),
        ("nginx", {"ClientSettingsPolicy", "ProxySettingsPolicy"}),
        ("agentgateway", set()),
    ],
)
def test_each_gateway_gets_its_own_objects(provider, kinds):
    manifests = rendered("mode=gateway", "gateway.name=edge", f"gateway.provider={provider}")
    assert {kind for kind, _ in manifests.keys() - rendered("mode=gateway")} == {
        "HTTPRoute",
        *kinds,
    }
    (rule,) = manifests["HTTPRoute", "picker"]["spec"]["rules"]
    assert ("timeouts" in rule) == (provider not in ("gke", "nginx"))
    assert ("fallback-list: true" in config_text(manifests)) == (provider == "istio")
    prefixes = tuple(match["path"]["value"] for match in rule["matches"])
    assert not any(path.startswith(prefixes) for path in ("/metrics", "/v1/load_lora_adapter"))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("replicaCount=2", "replicaCount"),
        ("autoscaling.enabled=true,replicas=7", "autoscaling.maxReplicas"),
        ("autoscaling.enabled=true,resources.requests=null", "resources.requests.cpu"),
        ("mode=sidecar", "mode"),
        ("pool.targetPorts={70000}", "targetPorts"),
        ("gateway.provider=istio", "set mode=gateway"),
        ("settings.drain_timeout=5", "use drainSeconds"),
        ("settings.envoy-memory-mb=99", "use envoy.resources"),
        ("settings.overload-treshold=5", "overload-treshold"),
        ("settings.api-keys-file=/mnt/keys", "use listen.apiKeysSecret"),
        ("mode=gateway,listen.apiKeysSecret=keys", "mode=standalone"),
        ("mode=gateway,listen.tlsSecret=tls", "mode=standalone"),
        ("settings.isolate-tenants=true", "tell tenants apart"),
        ("settings.isolate-tenants=true,settings.trust-client-headers=off", "tell tenants apart"),
        (f"{ISOLATE_BY_VARIABLE},env[0].value=1", "tell tenants apart"),
        ("mode=gateway,settings.isolate-tenants=true,gateway.failureMode=FailOpen", "unsalted"),
        ("settings.shadow=true,log.storage=none", "another log.storage"),
        ("settings.shadow=true,settings.isolate-tenants=true", "shadow mode never does"),
        ("settings.shadow=1,settings.shadow-upstream=release-name-picker:8080", "own Service"),
        ("mode=gateway,settings.shadow=Yes,gateway.provider=gke", "Watch with mode=standalone"),
        ("mode=gateway,settings.shadow=Yes,gateway.provider=istio", "needs gateway.name"),
        ("mode=gateway,settings.shadow=1,settings.shadow_upstream=a:80", "keeps its own routes"),
        ("env[0].name=PICKER_SHADOW,env[0].valueFrom.configMapKeyRef.key=a", "see the value"),
        ("mode=gateway,gateway.provider=gke,settings.secure-serving=false", "with TLS"),
        ("mode=gateway,gateway.provider=nginx,settings.isolate-tenants=true", "nginx drops"),
        ("mode=gateway,gateway.provider=nginx,settings.debug_headers=true", "nginx drops"),
        ("mode=gateway,gateway.provider=nginx,settings.split=always", "prefill pod"),
        ("mode=gateway,gateway.provider=agentgateway,settings.fallback-list=true", "no list"),
        ("mode=gateway,gateway.provider=envoy-ai-gateway,gateway.failureMode=FailOpen", "away"),
    ],
)
def test_mistake_in_the_values_is_named(values, cause):
    done = helm_offline("template", CHART, "--set", values, check=False)
    assert done.returncode != 0
    assert cause in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"admission-wait": "58"},
        {"admission-wait": "59"},
        {"admission_wait": "1m30.5s"},
        {"admission-wait": "900ms", "queue-timeout": "5m"},
        {"queue-budget": "0", "queue-timeout": "2m"},
        {"queue-budget": "1", "ttft-slo": "10s", "tpot-slo": "60ms"},
        {"admission-wait": "50s", "ttft-slo": "10s"},
    ],
    ids=str,
)
def test_nginx_is_refused_a_hold_that_it_would_not_wait_for(settings):
    parsed = {name.replace("-", "_"): seconds(value) for name, value in settings.items()}
    hold_s = AdmissionQueue(LiveConfig(Settings(**parsed)), router_with()).longest_wait_s
    values = ",".join(f"settings.{name}={value}" for name, value in settings.items())
    values += ",mode=gateway,gateway.provider=nginx"

    done = helm_offline("template", CHART, "--set", values, check=False)

    assert bool(done.returncode) == (f"request for {hold_s:.0f} s" in done.stderr) == (hold_s >= 60)


@pytest.mark.parametrize(
    ("value", "has_tls"),
    [
        ("settings.secure-serving=true", True),
        ("settings.secure-serving=false", False),
        ("settings.secure_serving=off", False),
        ("env[0].name=PICKER_SECURE_SERVING,env[0].value=no", False),
    ],
)
def test_istio_dials_with_tls_only_if_the_picker_speaks_it(value, has_tls):
    values = f"mode=gateway,gateway.provider=istio,gateway.name=edge,settings.shadow=true,{value}"
    manifests = helm_offline("template", CHART, "--set", values).stdout
    assert manifests.count("insecureSkipVerify") == (2 if has_tls else 0)


def test_schema_lists_every_setting_of_the_server():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["settings"]
    expected = {f"^{name.replace('_', '[-_]')}$" for name in Settings.__struct_fields__}
    assert set(schema["patternProperties"]) == expected


@pytest.mark.parametrize("release", ["7b", "7b-picker", "1." + "x" * 51])
def test_any_release_name_gives_a_valid_service_name(release):
    (service,) = [each for each in render_chart(release=release) if each["kind"] == "Service"]
    assert re.fullmatch("[a-z][a-z0-9-]{0,54}[a-z0-9]", service["metadata"]["name"])


def test_chart_and_examples_carry_the_projects_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == picker.__version__
    assert f"kv-picker:{picker.__version__}" in (ROOT / "deploy/vllm/simulated.yaml").read_text()
