"""Objectives and rewrites on a real API server steer requests through real Envoy."""

import asyncio
import json
from collections import Counter

import yaml

from picker.discovery.kubernetes.rules import RuleWatcher
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.control_plane import ControlPlane, bare_crd
from tests.support.waiting import wait_until

GROUP = "llm-d.ai"
KINDS = {"InferenceObjective": "inferenceobjectives"}
KINDS |= {"InferenceModelRewrite": "inferencemodelrewrites"}


def install_kinds(plane):
    plane.install_crds([bare_crd(GROUP, "v1alpha2", *names) for names in KINDS.items()])


def create(namespace, kind, name, pool="pool", **spec):
    """Returns its path."""
    path = f"/apis/{GROUP}/v1alpha2/namespaces/{namespace.name}/{KINDS[kind]}"
    head = {"apiVersion": f"{GROUP}/v1alpha2", "kind": kind, "metadata": {"name": name}}
    namespace.plane.call("POST", path, head | {"spec": {"poolRef": {"name": pool}, **spec}})
    return f"{path}/{name}"


def rule(model, **weights):
    targets = [{"modelRewrite": name, "weight": weight} for name, weight in weights.items()]
    return {"matches": [{"model": {"value": model}}], "targets": targets}


def test_a_canary_and_a_priority_take_effect_and_end_when_deleted(plane, tmp_path, tokenizer):
    install_kinds(plane)
    namespace, (port,) = plane.namespace(), free_ports(1)
    hosts = {"stable": "127.0.0.11", "canary": "127.0.0.12"}
    for name, host in hosts.items():
        namespace.add_pod(name, host)
    canary = create(
        namespace, "InferenceModelRewrite", "canary", rules=[rule("chat", stable=3, canary=1)]
    )
    create(namespace, "InferenceObjective", "urgent", priority=7)
    create(namespace, "InferenceObjective", "foreign", pool="another", priority=9)
    kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": plane.token})
    flags = ["--kubeconfig", kubeconfig, "--pool-namespace", namespace.name, "--pool-name", "pool"]
    flags += ["--endpoint-selector", "app=vllm", "--endpoint-target-ports", port]
    flags += ["--bind", "127.0.0.1", "--tokenizer", tokenizer]
    flags += ["--queue-budget", 60, "--trust-client-headers"]
    body = chat(words("canary", 200), model="chat")
    with (
        in_background(*(pod(model=name, host=host, port=port) for name, host in hosts.items())),
        PickerProcess(tmp_path, *flags) as picker,
    ):
        for number in range(80):
            text = send(picker.port, CHAT, body | {"stream": number % 2 == 1}).read().decode()
            parts = [part for part in text.split("data: ") if part.startswith("{")]
            assert {json.loads(part)["model"] for part in parts} == {"chat"}
        records = picker.decisions(at_least=80)
        served = Counter((r["requested_model"], r["model"], r["endpoint"]) for r in records)
        assert served.keys() == {("chat", name, f"{host}:{port}") for name, host in hosts.items()}
        assert max(served, key=served.get)[1] == "stable"
        assert records[-2]["cached_tokens"] == records[-2]["predicted_cached_tokens"]

        for objective, priority in (("urgent", 7), ("foreign", 0)):
            headers = {"x-llm-d-inference-objective": objective}
            assert routed(picker, CHAT, body, headers)[1]["priority"] == priority

        plane.call("DELETE", canary)
        wait_until(lambda: send(picker.port, CHAT, body).status == 404)


async def test_the_published_kinds_are_found_when_installed_later(tmp_path, shared_data):
    definitions = [
        yaml.safe_load((shared_data / "crds" / f"{plural}.yaml").read_text())
        for plural in KINDS.values()
    ]
    with ControlPlane(tmp_path) as plane:
        namespace = plane.namespace()
        kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": plane.token})
        watcher = RuleWatcher("pool", namespace.name, kubeconfig, look_again_s=0.2)
        watching = asyncio.create_task(watcher.run())
        await asyncio.to_thread(wait_until, lambda: watcher.settled)
        plane.install_crds(definitions)
        create(namespace, "InferenceObjective", "batch", priority=-1)
        create(namespace, "InferenceModelRewrite", "a", rules=[rule("chat", v1=9, v2=1)])
        create(namespace, "InferenceModelRewrite", "b", rules=[rule("chat", v3=1), rule("x", y=1)])
        await asyncio.to_thread(
            wait_until, lambda: watcher.rules.priorities and "x" in watcher.rules.rewrites.exact
        )
        watching.cancel()
        await asyncio.wait([watching])

    assert watcher.rules.priorities == {"batch": -1}
    assert watcher.rules.rewrites.exact["chat"].weights == (9, 1)
