"""Real vLLM: from the docs' first command to a hit, and then the whole path behind Istio."""

import contextlib
import math
import re

import pytest

from tests.cluster.site import BEHIND_ISTIO
from tests.support.real_parts.control_plane import ROOT
from tests.support.real_parts.prometheus import Prometheus, dashboard_queries
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

CLIENTS, CHATS, TURNS = 2, 20, 5
PRICED = ("settings.gpu=H100", "settings.model-size=8B")


def test_the_docs_reach_a_proven_hit_in_five_commands(site):
    deployment = site.real_engines()
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    del arguments[arguments.index("--kv-events-config") :]  # As a team runs it before the picker.
    site.apply([deployment])
    site.expose_engines()
    site.wait_for("deploy/vllm")
    page = (ROOT / "docs" / "getting-started" / "kubernetes.md").read_text()
    commands = re.search(r"```sh\n(.*?)```", page, re.S)[1].replace("\\\n", "").splitlines()
    # The suite is handed its image, and a small node needs some values of its own.
    script = "\n".join(command for command in commands if not command.startswith("docker build"))
    script = script.replace("helm install", f"helm install --values {site.values_file()}")
    script = script.replace("REGISTRY/kv-picker", site.repository)

    output = site.shell(script.replace("NAMESPACE", site.namespace))

    print(output)
    assert len(commands) <= 5
    assert "Every repeat hit the cache." in output
    assert len(re.findall(r"picker_kv_events_connected\{.*\} 1", site.metrics("picker"))) == 2
    site.helm("uninstall", "picker", "--wait")


def test_behind_istio_predictions_are_exact_and_every_dashboard_has_data(site, gateway, tmp_path):
    if not site.pods("app=vllm"):
        site.apply([site.real_engines()])
    site.wait_for("deploy/vllm")
    release = "gateway-picker"
    site.install(release, *BEHIND_ISTIO, *PRICED)
    models = f"http://{gateway}/v1/models"
    wait_until(lambda: site.status(release, models) == 200 and site.decisions(release))
    queries = dashboard_queries(site.namespace, release, window="5m", priced=True)

    with contextlib.ExitStack() as stack:
        names = [pod["metadata"]["name"] for pod in site.replicas(release)]
        ports = [stack.enter_context(site.forwarded(name, 9090)) for name in names]
        prometheus = stack.enter_context(Prometheus(tmp_path, {(site.namespace, release): ports}))
        with site.clients(gateway, CLIENTS, CHATS) as outcomes:
            pass
        requests = CLIENTS * CHATS * TURNS
        assert outcomes == {"ok": requests}
        wait_until(lambda: prometheus.values("sum(picker_predictions_total)") == [requests])
        (exact,) = prometheus.values('sum(picker_predictions_total{outcome="exact"})')
        results = {panel: prometheus.values(query) for panel, query in queries.items()}

    records = [each for each in site.decisions(release) if each["route"] == "chat"]
    hit_rate = sum(r["cached_tokens"] for r in records) / sum(r["prompt_tokens"] for r in records)
    print(f"{exact:.0f} of {requests} exact; hit rate {hit_rate:.3f}; {len(results)} queries")
    assert exact >= 0.99 * requests
    assert sum(r["predicted_cached_tokens"] == r["cached_tokens"] for r in records) == exact
    assert hit_rate > 0.5  # Or predicting no hit would have been enough.
    assert {each["endpoint"] for each in records} == site.engine_endpoints()
    assert all(len(site.decisions(release, name)) > requests / 4 for name in names)
    assert [panel for panel, values in results.items() if not values] == []
    assert all(math.isfinite(value) for values in results.values() for value in values)
