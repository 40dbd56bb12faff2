"""The chart and the examples against a real API server."""

import asyncio
import io
import json
import re

import pytest
import yaml

from picker.discovery.kubernetes.rules import RuleWatcher
from tests.support.real_parts.control_plane import (
    CHART,
    ROOT,
    bare_crd,
    helm_offline,
    render_chart,
)
from tests.support.waiting import until

GATEWAYS = ("istio", "agentgateway", "envoy-ai-gateway", "nginx", "gke", "kgateway", "other")
EVERY_OPTION = (
    *("autoscaling.enabled=true", "log.storage=claim", "log.storageClass=fast"),
    "existingSecret=mine",
    *("tokenizer.volume.persistentVolumeClaim.claimName=models", "pool.apiKeySecret=key"),
    *("serviceMonitor.enabled=true", "serviceMonitor.labels.release=prometheus"),
    *("settings.kv-events-bind=:5557", "env[0].name=A", "env[0].value=b"),
    *("networkPolicy.from[0].ipBlock.cidr=10.0.0.0/8", "pool.matchLabels.version=2"),
    *("nodeSelector.pool=cpu", "tolerations[0].operator=Exists", "imagePullSecrets[0].name=pull"),
    *("podAnnotations.team=models", "volumes.ca.configMap.name=ca"),
)
ROUTED = ("mode=gateway", "gateway.name=edge", "gateway.namespace=edge")
MODES = {
    "standalone": (),
    "standalone-bare": (
        "log.storage=none",
        "networkPolicy.enabled=false",
        "podSecurityContext=null",
    ),
    "standalone-full": (
        *EVERY_OPTION,
        *("listen.apiKeysSecret=keys", "listen.tlsSecret=tls", "settings.isolate-tenants=true"),
        "networkPolicy.clients[0].podSelector.matchLabels.app=chat",
    ),
    "standalone-autoscaled": ("autoscaling.enabled=true", "listen.tlsSecret=tls"),
    **{name: (*ROUTED, f"gateway.provider={name}") for name in GATEWAYS},
    "shadow": ("settings.shadow=true", "networkPolicy.from[0].ipBlock.cidr=10.0.0.0/8"),
    "gateway-full": (
        *(*ROUTED, *EVERY_OPTION, "gateway.provider=gke"),
        *("gateway.tlsSecret=tls", "gateway.hostnames={llm.example.com}"),
    ),
}
RULES_API = "llm-d.ai/v1alpha2"
RULES = [
    ("InferenceObjective", "inferenceobjectives"),
    ("InferenceModelRewrite", "inferencemodelrewrites"),
]
STRICT = ("--validate=strict", "--warnings-as-errors")


def restricted_namespace(plane):
    labels = {f"pod-security.kubernetes.io/{level}": "restricted" for level in ("enforce", "warn")}
    return plane.namespace(labels)


@pytest.mark.parametrize("values", MODES.values(), ids=MODES)
def test_mode_lints_and_applies_at_the_restricted_level(plane, values):
    helm_offline("lint", "--strict", CHART, *(f"--set={value}" for value in values))
    name = restricted_namespace(plane).name
    manifests = render_chart(*values, namespace=name)
    applied = plane.apply(name, manifests, *STRICT).stdout
    assert applied.count("serverside-applied") == len(manifests)


def test_awkward_release_name_applies(plane):
    name = restricted_namespace(plane).name
    manifests = render_chart(namespace=name, release="llama-3.1-" + "x" * 43)
    assert "service/llama-3-1-" in plane.apply(name, manifests, *STRICT).stdout


async def test_charts_account_follows_the_objectives_and_rewrites_of_its_pool(plane, tmp_path):
    plane.install_crds([bare_crd(*RULES_API.split("/"), *names) for names in RULES])
    namespace = plane.namespace()
    plane.helm("install", "picker", CHART, "-n", namespace.name)
    config = plane.call("GET", f"{namespace.path}/configmaps/picker")["data"]["picker.yaml"]
    pool = yaml.safe_load(config)["pool-name"]
    user = {"token": namespace.token("picker")}
    watcher = RuleWatcher(pool, namespace.name, plane.write_kubeconfig(tmp_path / "config", user))
    watching = asyncio.create_task(watcher.run())
    await until(lambda: watcher.settled)
    before = watcher.rules

    spec = {"poolRef": {"name": pool}, "priority": 5}
    spec["rules"] = [{"targets": [{"modelRewrite": "canary"}]}]
    for kind, plural in RULES:
        made = {"apiVersion": RULES_API, "kind": kind, "metadata": {"name": "new"}, "spec": spec}
        plane.call("POST", f"/apis/{RULES_API}/namespaces/{namespace.name}/{plural}", made)

    await until(lambda: watcher.rules.priorities == {"new": 5})
    await until(lambda: watcher.rules.rewrites != before.rewrites)
    watching.cancel()
    await asyncio.wait([watching])


@pytest.mark.parametrize("provider", GATEWAYS[:-2])
def test_gateway_example_applies(plane, provider):
    example = (ROOT / "deploy" / "gateways" / f"{provider}.yaml").read_text()
    assert (
        "gateway.networking.k8s.io/inference "
        in plane.apply(plane.namespace().name, example, *STRICT).stdout
    )


@pytest.mark.parametrize("example", ["gpu", "cpu"])
def test_vllm_example_applies_and_turns_on_events_and_usage(plane, example):
    deployment = yaml.safe_load((ROOT / "deploy" / "vllm" / f"{example}.yaml").read_text())
    plane.apply(plane.namespace().name, [deployment], *STRICT)

    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    events = json.loads(arguments[arguments.index("--kv-events-config") + 1])
    assert events["enable_kv_cache_events"]
    assert events["endpoint"] == "tcp://*:5557"
    assert {"--enable-prompt-tokens-details", "--enable-force-include-usage"} <= set(arguments)


@pytest.mark.parametrize("example", ["gpu", "cpu"])
def test_vllm_example_stops_only_once_its_answers_have_ended(example, monkeypatch):
    deployment = yaml.safe_load((ROOT / "deploy" / "vllm" / f"{example}.yaml").read_text())
    spec = deployment["spec"]["template"]["spec"]
    idle = (ROOT / "tests/fixtures/vllm/metrics.txt").read_bytes()
    busy = re.sub(rb"(num_requests_running\{.*\}) 0", rb"\1 10", idle)
    pages = [idle, *[busy] * 300, *[idle] * 5]
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("urllib.request.urlopen", lambda _: io.BytesIO(pages.pop(0)))

    exec(spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1], {})

    assert pages == []
    assert spec["terminationGracePeriodSeconds"] > 3600
