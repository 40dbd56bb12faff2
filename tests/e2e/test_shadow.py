"""Shadow mode watches another balancer through real Envoy, and can fail nothing."""

import signal
from random import Random

import pytest
import yaml

from picker.envoy.config import render_envoy_config
from picker.server.settings import Settings
from tests.support.background import MirrorPod, endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.envoy import connection_manager, running_envoy
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until


def shadow_config(picker, upstreams):
    settings = Settings(shadow=True, grpc_port=picker.grpc_port)
    return yaml.safe_load(render_envoy_config(settings.for_envoy(), ("127.0.0.1", 1), upstreams))


def watch(picker, port, body, request_id):
    response = send(port, CHAT, body, {"x-request-id": request_id})
    response.read()
    return response.headers["x-simulated-pod"], picker.decision(request_id)


@pytest.fixture(scope="module")
def fleet():
    # Slow enough that a prompt is read before its own events arrive.
    pods = [pod(time_scale=1) for _ in range(3)]
    with in_background(*pods):
        yield pods


@pytest.fixture(scope="module")
def picker(fleet, tokenizer, tmp_path_factory):
    flags = ["--shadow", "--endpoints", endpoints(fleet), "--tokenizer", tokenizer]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags) as process:
        yield process


@pytest.mark.parametrize("streamed", [False, True])
def test_the_balancer_chooses_and_the_log_holds_both_choices(picker, fleet, streamed):
    body = chat(words(f"shadow {streamed}", 5000), stream=streamed)
    with running_envoy(shadow_config(picker, [each.endpoint for each in fleet])) as port:
        served, records = zip(
            *(watch(picker, port, body, f"{streamed}{n}") for n in range(4)), strict=True
        )

    assert len(set(served)) == 3
    assert [each["endpoint"] for each in records] == list(served)
    assert {each["policy"] for each in records} == {"shadow"}
    assert records[1]["would_pick"] == served[0]
    # Had a pick entered the index, a pod would have been credited before it served.
    assert [each["predicted_cached_tokens"] > 0 for each in records] == [False] * 3 + [True]
    assert picker.metric("picker_requests_in_flight") == 0


def test_behind_a_service_the_events_name_the_pod(picker, fleet):
    config = shadow_config(picker, [each.endpoint for each in fleet])
    del connection_manager(config)["http_filters"][-2]["typed_config"]["response_attributes"]
    with running_envoy(config) as port:
        for number in range(3):
            served, record = watch(
                picker, port, chat(words(f"service {number}", 5000)), f"s{number}"
            )
            assert record["endpoint"] == served


def test_attached_in_line_it_passes_everything_on(picker, fleet):
    config = shadow_config(picker, [fleet[2].endpoint])
    watcher = connection_manager(config)["http_filters"][-2]["typed_config"]
    watcher |= {"observability_mode": False, "failure_mode_allow": False, "message_timeout": "60s"}
    duplex = "FULL_DUPLEX_STREAMED"
    watcher["processing_mode"] |= {"request_body_mode": duplex, "response_body_mode": duplex}
    with running_envoy(config) as port:
        served, record = watch(picker, port, chat(words("in line", 30_000), model="x"), "in line")

    assert (served, record["endpoint"], record["status"]) == (fleet[2].endpoint,) * 2 + (404,)


def test_our_envoy_follows_a_reloaded_pool_and_waits_for_no_name(fleet, tmp_path):
    config = tmp_path / "picker.yaml"
    config.write_text(f"endpoints: {fleet[0].endpoint},later.invalid:80")

    def server():
        with send(picker.port, CHAT, chat("Hello.")) as response:
            return response.headers["x-simulated-pod"]

    with PickerProcess(tmp_path, "--shadow", "--config", config) as picker:
        assert server() == fleet[0].endpoint
        config.write_text(f"endpoints: {fleet[1].endpoint}")
        wait_until(lambda: server() == fleet[1].endpoint)


def test_no_request_fails_while_the_picker_is_over_its_limit_stuck_or_dead(tmp_path):
    mirror, body = MirrorPod(), Random(0).randbytes(20_000_000)
    with in_background(mirror):
        flags = ["--shadow", "--endpoints", mirror.endpoint, "--max-body-mb", 1]
        flags += ["--kv-events-port", free_ports(1)[0]]
        with (
            PickerProcess(tmp_path, *flags, listen=False) as picker,
            running_envoy(shadow_config(picker, [mirror.endpoint])) as port,
        ):
            assert send(port, CHAT, body).read() == body
            assert picker.decisions(at_least=1)[0]["reason"] == "unreadable"
            for harm in (signal.SIGSTOP, signal.SIGKILL):
                picker.process.send_signal(harm)
                for _ in range(3):
                    assert send(port, CHAT, body).read() == body
