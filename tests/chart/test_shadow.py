"""The chart in shadow mode: what it renders, and its sidecar's config in real Envoy."""

import collections
import contextlib
import http.client
import itertools
import json
import re
import select
import socket
import socketserver
import threading

import pytest
import yaml

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.envoy import printed_config, running_envoy
from tests.support.http import send
from tests.support.picker_process import PickerProcess
from tests.support.real_parts.control_plane import render_chart
from tests.support.waiting import wait_until

ISTIO = ("mode=gateway", "gateway.provider=istio", "gateway.name=edge")


def by_kind(*values):
    return {each["kind"]: each for each in render_chart(*values)}


@pytest.fixture(scope="module")
def fleet():
    pods = [pod(time_scale=1) for _ in range(3)]
    with in_background(*pods):
        yield pods


@contextlib.contextmanager
def sidecar_and_picker(folder, fleet, *values):
    """As the chart's pod starts them: Envoy first, when no pod is known yet."""
    settings = yaml.safe_load(by_kind(*values)["ConfigMap"]["data"]["picker.yaml"])
    kept = {name: settings[name] for name in settings if name.startswith(("shadow", "secure"))}
    (folder / "picker.yaml").write_text(yaml.safe_dump(kept | {"envoy-dir": str(folder)}))
    (folder / "pods").write_text("\n".join(each.endpoint for each in fleet))
    flags = ("--config", folder / "picker.yaml")
    with (
        running_envoy(printed_config(*flags)) as port,
        PickerProcess(folder, *flags, "--endpoints-file", folder / "pods", listen=False) as picker,
    ):
        wait_until(lambda: send(port, "/v1/models").status == 200 and picker.decisions())
        yield port, picker


@contextlib.contextmanager
def connection_balancer(endpoints):
    """Like a Service, it joins each connection to one pod. Yields its port."""
    turns = itertools.cycle(endpoints)

    def join(client, *_):
        host, port = next(turns).split(":")
        with socket.create_connection((host, port)) as server, contextlib.suppress(OSError):
            other = {client: server, server: client}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), join) as balancer:
        threading.Thread(target=balancer.serve_forever, daemon=True).start()
        try:
            yield balancer.server_address[1]
        finally:
            balancer.shutdown()


def served_by(port, request_id):
    with send(port, CHAT, chat(words("same", 2000)), {"x-request-id": request_id}) as response:
        return response.headers["x-simulated-pod"]


def test_sidecar_takes_the_pods_in_turn_and_follows_the_pool(tmp_path_factory, fleet):
    folder = tmp_path_factory.mktemp("s")
    with sidecar_and_picker(folder, fleet, "settings.shadow=true") as (port, picker):
        served = [served_by(port, f"r{number}") for number in range(6)]
        records = [picker.decision(f"r{number}") for number in range(6)]
        (folder / "pods").write_text(fleet[0].endpoint)
        wait_until(lambda: {served_by(port, "later") for _ in range(3)} == {fleet[0].endpoint})

    assert list(collections.Counter(served).values()) == [2, 2, 2]
    assert [(each["policy"], each["endpoint"]) for each in records] == [
        ("shadow", endpoint) for endpoint in served
    ]


def test_a_service_still_chooses_a_pod_for_each_client_connection(tmp_path_factory, fleet):
    def ask(connection, number):
        body = json.dumps(chat(words("kept alive", 2000)))
        connection.request("POST", CHAT, body, {"x-request-id": f"r{number}"})
        with connection.getresponse() as response:
            response.read()
            return response.headers["x-simulated-pod"]

    with connection_balancer([each.endpoint for each in fleet]) as service:
        values = ("settings.shadow=true", f"settings.shadow-upstream=localhost:{service}")
        with sidecar_and_picker(tmp_path_factory.mktemp("s"), fleet, *values) as (port, picker):
            clients = [http.client.HTTPConnection("127.0.0.1", port, timeout=60) for _ in range(3)]
            served = [ask(client, number) for number, client in enumerate(clients * 2)]
            last = picker.decision("r5")
            for client in clients:
                client.close()

    assert len(set(served)) == 3
    assert served[:3] == served[3:]
    assert (last["policy"], last["status"]) == ("shadow", 200)
    assert last["cached_tokens"] > 0


def test_one_value_ends_the_watch_and_the_balancer_is_left_unused():
    values = by_kind("settings.shadow=false", "settings.shadow-upstream=vllm:8000")
    settings = yaml.safe_load(values["ConfigMap"]["data"]["picker.yaml"])
    flags = (f"--shadow={settings['shadow']}", "--shadow-upstream", settings["shadow-upstream"])

    assert json.dumps(printed_config(*flags)) == json.dumps(printed_config())
    assert "--shadow" not in values["Pod"]["spec"]["containers"][0]["command"]


def test_own_envoy_can_reach_the_picker_only_while_it_watches():
    def ports(*values):
        made = render_chart("networkPolicy.from[0].ipBlock.cidr=10.0.0.0/8", *values)
        service, policy = (
            next(each["spec"] for each in made if each["kind"] == kind)
            for kind in ("Service", "NetworkPolicy")
        )
        lists = service["ports"], policy["ingress"][0]["ports"]
        return [{each["port"] for each in listed} for listed in lists]

    assert ports("env[0].name=PICKER_SHADOW,env[0].value=on") == [{8080, 9002, 9090}] * 2
    assert ports("settings.shadow=off") == [{8080, 9090}] * 2


def test_gateway_keeps_its_routes_until_the_value_is_flipped():
    watching, routing = (
        {(each["kind"], each["metadata"]["name"]) for each in render_chart(*ISTIO, value)}
        for value in ("settings.shadow=true", "settings.shadow=false")
    )

    assert routing - watching == {("HTTPRoute", "picker")}
    assert watching - routing == {
        ("Service", "picker-shadow"),
        ("DestinationRule", "picker-shadow"),
        ("EnvoyFilter", "picker-shadow-default"),
        ("HTTPRoute", "picker-standby"),
    }


def test_istio_copies_only_what_the_route_would_take():
    values = (*ISTIO, "gateway.hostnames={llm.example.com,*.ai.example.com}")
    (rule,) = by_kind(*values)["HTTPRoute"]["spec"]["rules"]
    patch = by_kind(*values, "settings.shadow=true")["EnvoyFilter"]["spec"]["configPatches"][0]
    matchers = patch["patch"]["value"]["typed_config"]["xds_matcher"]["matcher_list"]["matchers"]
    host, path = (
        re.compile(
            each["predicate"]["not_matcher"]["single_predicate"]["value_match"]["safe_regex"][
                "regex"
            ]
        ).fullmatch
        for each in matchers
    )

    routed = {match["path"]["value"] for match in rule["matches"]}
    assert {each for each in routed if not path(f"{each}?a=b")} == {"/v1/realtime"}  # A WebSocket.
    assert not any(map(path, ("/login", "/v1/models-admin", "/a/v1/completions")))
    assert all(map(host, ("LLM.example.com:8443", "a.b.ai.example.com")))
    assert not any(map(host, ("llmxexample.com", "ai.example.com", "llm.example.com.org")))
