"""A team watches its present balancer, reads the forecast and flips one value. Simulated pods."""

import os
import signal
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.cluster.site import BEHIND_ISTIO
from tests.support.real_parts.control_plane import CHART
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

WATCHING = ("settings.shadow=true", "networkPolicy.pool=events")


@pytest.fixture(scope="module")
def service(namespace, tmp_path_factory):
    namespace.start_simulated_engines(tmp_path_factory.mktemp("tokenizer"))
    namespace.wait_for("deploy/vllm")
    return namespace.expose_engines()


def chats(site, release, address):
    """The records of 16 new chats, which all succeed."""
    known = {each["id"] for each in site.decisions(release)}
    with site.clients(address, count=4, chats=4) as outcomes:
        pass

    def logged():
        new = [r for r in site.decisions(release) if r["id"] not in known and r["route"] == "chat"]
        return len(new) == 80 and new

    assert outcomes == {"ok": 80}
    return wait_until(logged)


def hit_rate(records):
    return sum(r["cached_tokens"] for r in records) / sum(r["prompt_tokens"] for r in records)


def flip_under_load(site, release, address):
    with site.clients(address) as outcomes:
        site.helm("upgrade", release, CHART, "--reuse-values", "--set", "settings.shadow=false")
        site.wait_for(f"statefulset/{release}")
    print(outcomes)
    assert set(outcomes) == {"ok"}


def upload_while_the_pickers_are_stopped(site, release, url):
    """The statuses of requests that are large enough to fill each buffer on the way to a picker."""

    def status(_):
        body = b'{"model": "none", "prompt": "a", "user": "%s"}' % (b"a" * (24 << 20))
        with pytest.raises(urllib.error.HTTPError) as answer:
            urllib.request.urlopen(f"{url}/v1/completions", body, timeout=10)
        return answer.value.code

    uids = [pod["metadata"]["uid"] for pod in site.replicas(release)]
    pids = [
        int(process.name)
        for process in Path("/proc").glob("[0-9]*")  # Only the node's own processes are in sight.
        if b"\0serve\0--config\0" in (process / "cmdline").read_bytes()
        and any(uid in (process / "mountinfo").read_text() for uid in uids)
    ]
    assert len(pids) == 2
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        return set(map(status, range(4)))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_watching_a_service_and_then_routing(site, service):
    site.install("picker", *WATCHING, f"settings.shadow-upstream={service}")
    address = site.address("picker", 8080)

    watched = chats(site, "picker", address)
    report = site.report()

    assert {each["policy"] for each in watched} == {report["policy"]} == {"shadow"}
    # The Service names no pod, but the pods' events do.
    assert {each["endpoint"] for each in watched} <= site.engine_endpoints()
    assert report["forecast"]["hit_rate"] > 0.6
    assert "All were served" in site.helm("test", "picker", "--logs")

    flip_under_load(site, "picker", address)

    assert "Every repeat hit the cache." in site.helm("test", "picker", "--logs")
    assert site.decisions("picker")[-1]["policy"] == "cost"
    site.helm("uninstall", "picker", "--wait")


def test_watching_an_istio_route_and_then_routing(site, service, gateway):
    rule = {"backendRefs": [{"name": "llm", "port": 8000}]}
    route = {"apiVersion": "gateway.networking.k8s.io/v1", "kind": "HTTPRoute"}
    route["spec"] = {"parentRefs": [{"name": "inference"}], "rules": [rule]}
    site.apply([route | {"metadata": {"name": "theirs"}}])
    release, url = "gateway-picker", f"http://{gateway}"
    site.install(release, *BEHIND_ISTIO, *WATCHING)
    wait_until(lambda: site.status(release, f"{url}/v1/models") == 200 and site.decisions(release))

    assert site.status(release, f"{url}/no-inference") == 404
    watched = chats(site, release, gateway)
    forecast = site.report("--release", release)["forecast"]["hit_rate"]

    assert not site.kubectl("get", "httproute", release, "--ignore-not-found")
    assert {(each["policy"], each["status"]) for each in site.decisions(release)} == {
        ("shadow", 200)
    }
    assert {each["endpoint"] for each in watched} == site.engine_endpoints()
    if "E2E_NODE_ADDRESS" in os.environ:
        assert upload_while_the_pickers_are_stopped(site, release, url) == {404}  # From the pod.

    flip_under_load(site, release, gateway)
    routed = chats(site, release, gateway)

    print(f"hits: {hit_rate(watched):.3f}, forecast {forecast:.3f}, routed {hit_rate(routed):.3f}")
    assert {each["policy"] for each in routed} == {"cost"}
    assert hit_rate(routed) == pytest.approx(forecast, abs=0.05)
    assert hit_rate(routed) > hit_rate(watched) + 0.1
