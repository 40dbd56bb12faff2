"""The picker behind a real Envoy that someone else runs, as a gateway does."""

import json

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.background import MirrorPod, endpoints, in_background
from tests.support.envoy import connection_manager, gateway_config, running_envoy
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports

PATH = "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(40_000))}


@pytest.fixture(scope="module")
def pods():
    servers = [MirrorPod() for _ in range(3)]
    with in_background(*servers):
        yield servers


@pytest.fixture(scope="module")
def picker(pods, transport, tmp_path_factory):
    flags = [transport, "--endpoints", endpoints(pods), "--kv-events-port", free_ports(1)[0]]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags, listen=False) as process:
        yield process


@pytest.fixture
def config(picker):
    """Like a gateway's, it strips no header of its own accord."""
    config = gateway_config(picker.grpc_port)
    del connection_manager(config)["early_header_mutation_extensions"]
    return config


def picker_filter(config):
    return connection_manager(config)["http_filters"][-2]["typed_config"]


@pytest.mark.parametrize("carrier", ["metadata", "header"])
@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "BUFFERED"])
def test_each_body_mode_routes_by_header_and_by_metadata(picker, pods, config, mode, carrier):
    picker_filter(config)["processing_mode"] |= {
        "request_body_mode": mode,
        "response_body_mode": mode,
    }
    if carrier == "header":
        by_header = {"use_http_header": True, "http_header_name": "x-gateway-destination-endpoint"}
        config["static_resources"]["clusters"][1]["original_dst_lb_config"] = by_header
    headers = {
        "x-gateway-destination-endpoint": f"127.0.0.1:{free_ports(1)[0]}",
        "x-prefiller-host-port": "spoofed",
        "x-gateway-inference-fairness-id": "blue",
    }
    with running_envoy(config) as port:
        answers = [
            send(port, PATH, PROMPT, headers | {"x-request-id": f"{mode}{carrier}{n}"})
            for n in range(2)
        ]
        bodies = [each.read() for each in answers]
        assert send(port, "/v1/models").status == 200
    record = picker.decision(f"{mode}{carrier}1")

    assert bodies == [json.dumps(PROMPT).encode()] * 2
    assert {each.headers["x-pod"] for each in answers} == {record["endpoint"]}
    assert (record["reason"], record["tenant"], record["completed"]) == ("cache", "blue", True)
    assert not any("x-prefiller-host-port" in seen for pod in pods for seen in pod.requests)


async def test_a_client_that_waits_for_the_pods_100_continue_is_served(config):
    connection_manager(config)["proxy_100_continue"] = True  # As Istio sets it.
    with running_envoy(config) as port:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as client:
            url = f"http://127.0.0.1:{port}{PATH}"
            async with client.post(url, json=PROMPT, expect100=True) as response:
                assert await response.read() == json.dumps(PROMPT).encode()


def test_the_gateways_subset_is_binding(pods, config):
    hint = {
        "key": "x-gateway-destination-endpoint-subset",
        "metadata_namespace": "envoy.lb.subset_hint",
    }
    kind = "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config"
    rules = [{"header": "x-subset", "on_header_present": hint}]
    connection_manager(config)["http_filters"].insert(
        0, {"name": "subset", "typed_config": {"@type": kind, "request_rules": rules}}
    )
    picker_filter(config)["metadata_options"]["forwarding_namespaces"] = {
        "untyped": ["envoy.lb.subset_hint"]
    }
    with running_envoy(config) as port:

        def ask(subset):
            return send(port, PATH, PROMPT, {"x-subset": subset})

        assert [ask(pod.endpoint).headers["x-pod"] for pod in pods] == [p.endpoint for p in pods]
        assert ask("127.0.0.1").status == 200
        assert ask("127.0.0.2,127.0.0.1:1").status == 503


@pytest.mark.parametrize(
    "name",
    [
        "",
        "liveness",
        "readiness",
        "inference-extension",
        "envoy.service.ext_proc.v3.ExternalProcessor",
    ],
)
def test_every_health_name_is_served(picker, name):
    with grpc.insecure_channel(f"127.0.0.1:{picker.health_port}") as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )

    assert answer.status == answer.SERVING
