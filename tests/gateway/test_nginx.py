"""A running picker and simulated pods, behind a proxy that sends what NGINX does."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.gateway.clients import hit_rate, open_streams
from tests.gateway.nginx import Nginx
from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod
from tests.support.http import send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def stack(tokenizer, tmp_path_factory):
    pods, folder = (
        [pod(time_scale=4, chunk_tokens=16) for _ in range(4)],
        tmp_path_factory.mktemp("a"),
    )
    with in_background(*pods):
        flags = ["--endpoints", endpoints(pods), "--tokenizer", tokenizer, "--secure-serving=false"]
        with PickerProcess(folder, *flags, listen=False) as picker:
            nginx = Nginx(f"127.0.0.1:{picker.grpc_port}", fail_open_to=pods[0].endpoint)
            with in_background(nginx):
                yield nginx, picker, pods


@pytest.fixture(scope="module")
def chats_hit_rate(stack):
    return asyncio.run(hit_rate(stack[0].url, "hits"))


def test_chats_hit_and_none_is_logged_as_cancelled(stack, chats_hit_rate):
    _, picker, _ = stack

    assert chats_hit_rate > 0.77
    records = picker.decisions(60)
    assert {(r["route"], r["completed"], r["duration_s"]) for r in records} == {
        ("chat", None, None)
    }
    command = [sys.executable, "-m", "picker", "explain", picker.log_dir, records[-1]["id"]]
    assert "client left" not in subprocess.check_output(command, text=True)
    assert picker.metric("picker_hit_rate", kind="predicted") > 0.77
    assert picker.metric("picker_prefill_seconds_avoided") > 0


async def test_twelve_new_streams_spread_and_count_until_they_end(stack):
    nginx, picker, pods = stack

    def in_flight():
        return [picker.metric("picker_requests_in_flight", endpoint=p.endpoint) for p in pods]

    wait_until(lambda: not any(in_flight()))
    async with open_streams(nginx.url, "spread", 12):
        gauges = "picker_pod_requests_running", "picker_pod_requests_waiting"
        wait_until(lambda: sum(map(picker.metric, gauges)) == 12)
        await asyncio.sleep(1)  # Two more scrapes.
        counts = in_flight()
    await asyncio.to_thread(wait_until, lambda: not any(in_flight()))

    assert sum(counts) == 12
    assert min(counts) >= 1


def test_a_refusal_holds_under_fail_open_and_a_lasting_one_is_a_finding(stack):
    nginx, picker, _ = stack
    steered = chat("Hello.", kv_transfer_params={"remote_host": "127.0.0.1"})

    assert send(nginx.port, CHAT, steered).status == 500
    assert (
        send(nginx.port, CHAT, chat("Hi."), {"x-gateway-model-name-rewrite": "lora"}).status == 500
    )
    assert send(nginx.port, "/v1/models").status == 200
    wait_until(lambda: picker.metric("picker_findings", check="gateway_limit"))
    assert "would drop the rewrite of their model" in picker.admin("/status")[1]


@pytest.mark.usefixtures("chats_hit_rate")
def test_the_report_and_a_replay_read_the_log(stack):
    _, picker, _ = stack

    def run(*arguments):
        command = [sys.executable, "-m", "picker", *arguments, picker.log_dir]
        return subprocess.check_output(command, text=True)

    def snapshots():
        return sum(path.read_text().count("\n") for path in picker.log_dir.glob("*.fleet"))

    before = snapshots()
    wait_until(lambda: snapshots() > before)  # It has the counters after all those requests.
    report = json.loads(run("report", "--json"))

    sent = sum(each["route"] == "chat" and bool(each["endpoint"]) for each in picker.decisions())
    assert report["outcomes"]["served"] == sent >= 60
    assert report["hit_rate"]["source"] == "snapshots"
    assert report["hit_rate"]["measured"] == pytest.approx(report["hit_rate"]["predicted"], abs=0.1)
    assert report["savings"]["prefill_tokens_avoided"] > 0
    assert f"log, {sent} requests" in run("simulate", "--trace")
