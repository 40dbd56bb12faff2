"""`--workers` and restarts of the whole service, through real Envoy."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from loadgen.bench.routing import Plan
from loadgen.bench.workers.trial import Arrangement, run_trial
from loadgen.client import choose_traffic
from loadgen.stack import family, free_ports, picking_pids
from picker.analysis.calculators.profiles import DEFAULT_PROFILE
from tests.support.background import MirrorPod, in_background
from tests.support.http import send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a handover needs Linux")

PATH, PROMPT = "/v1/completions", {"model": "m", "prompt": "hello"}


@pytest.fixture
def pod():
    with in_background(mirror := MirrorPod()):
        yield mirror


def picker_for(folder, pod, *flags):
    events_port = free_ports(1)[0]
    return PickerProcess(
        folder, "--endpoints", pod.endpoint, "--kv-events-port", events_port, *flags
    )


def open_stream(picker, **headers):
    response = send(picker.port, PATH, PROMPT, {"x-behave": "stream", **headers})
    assert response.read(13) == b"data: first\n\n"
    return response


@contextlib.contextmanager
def new_connections(port):
    """Counts how requests end, each on a connection of its own, until the block is left."""
    outcomes, done = Counter(), threading.Event()

    def ask():
        while not done.wait(0.01):
            try:
                with send(port, PATH, PROMPT) as response:
                    response.read()
                    outcomes[response.status] += 1
            except (OSError, http.client.HTTPException) as error:
                outcomes[repr(error)] += 1

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        thread.join()


def test_two_workers_are_one_service_and_outlive_the_death_of_either(tmp_path, pod):
    config = tmp_path / "picker.yaml"
    config.write_text("policy: cost\n")
    # With isolated tenants, a request that found no worker would get 503.
    flags = "--workers=2", "--isolate-tenants", "--tenant-header=team", "--secure-serving=false"
    with picker_for(tmp_path, pod, *flags, "--config", config) as picker:

        def ask(times):
            for _ in range(times):
                with send(picker.port, PATH, PROMPT, {"team": "a"}) as response:
                    assert response.status == 200
                    yield json.load(response)["cache_salt"]

        (salt,) = set(ask(6))
        # A record is complete only if Envoy's report reached the worker that picked.
        assert [each["completed"] for each in picker.decisions(at_least=6)] == [True] * 6
        assert len(list(picker.log_dir.glob("*.jsonl"))) == 2
        streams = [open_stream(picker, team="a") for _ in range(4)]
        counts = "requests_total", "requests_in_flight", "pods", "workers", "peers"
        assert [picker.metric(f"picker_{name}") for name in counts] == [10, 4, 1, 2, 0]
        wait_until(lambda: json.loads(picker.admin("/status.json")[1])["pods"][0]["in_flight"] == 4)
        config.write_text("policy: least-requests\n")
        picker.process.send_signal(signal.SIGHUP)
        wait_until(lambda: picker.metric("picker_config_info", policy="cost") == 0)
        config.write_text("policy: [")  # The new worker must begin with what is in force.

        picker.signal_picking(signal.SIGKILL)
        wait_until(lambda: picker.metric("picker_workers") == 1)
        assert set(ask(6)) == {salt}
        assert picker.ready()
        for port in (picker.grpc_port, picker.health_port) * 2:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                check = health_pb2_grpc.HealthStub(channel).Check
                answer = check(health_pb2.HealthCheckRequest(service="liveness"), timeout=60)
                assert answer.status == answer.SERVING

        wait_until(lambda: picker.metric("picker_workers") == 2)
        assert picker.metric("picker_worker_restarts_total") == 1
        assert picker.metric("picker_requests_total") == 16
        assert picker.metric("picker_config_info", policy="cost") == 0
        pod.release.set()
        assert [stream.read() for stream in streams] == [b"data: [DONE]\n\n"] * 4


def test_every_worker_of_two_replicas_hears_of_every_pick(tmp_path, pod):
    (secret := tmp_path / "secret").write_text("s" * 32)
    ports = free_ports(2)

    def replica(port, workers):
        flags = f"--peer-port={port}", f"--peers=127.0.0.1:{ports[0]}", f"--secret-file={secret}"
        return picker_for(tmp_path / str(port), pod, f"--workers={workers}", *flags)

    with replica(ports[0], 2) as first, replica(ports[1], 1) as second:
        streams = [open_stream(first) for _ in range(4)]

        wait_until(lambda: second.metric("picker_peer_requests_in_flight") == 4)
        assert [each.metric("picker_peers") for each in (first, second)] == [1, 1]
        for stream in streams:
            stream.close()


def test_restarts_in_a_row_refuse_no_connection_and_cut_no_stream(tmp_path, pod, monkeypatch):
    """As systemd restarts it, and then beside the old one. The only worker dies first."""
    monkeypatch.setenv("NOTIFY_SOCKET", notify_path := f"@picker-test-{os.getpid()}")
    picker = picker_for(tmp_path, pod)
    with contextlib.ExitStack() as stack:
        systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind(notify_path.replace("@", "\0"))
        systemd.settimeout(120)

        def start(*flags):
            command = [sys.executable, "-m", "picker", "serve", *picker.flags, *flags]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            stack.callback(process.terminate)
            return process

        stack.enter_context(picker)
        assert systemd.recv(100) == b"READY=1"
        oldest = list(family(picker.process.pid))[1]  # The supervisor, which is no child of ours.
        stack.callback(lambda: is_running(oldest) and os.kill(oldest, signal.SIGKILL))
        streams = [open_stream(picker)]
        stack.callback(pod.release.set)

        with new_connections(picker.port) as outcomes:
            mistake = start()
            picker.signal_picking(signal.SIGKILL)
            assert mistake.wait(120) == 2
            assert b"Add --replace" in mistake.stderr.read()

            picker.process.send_signal(signal.SIGUSR2)
            assert picker.process.wait(60) == 0
            second = start("--replace")
            stack.callback(pod.release.set)
            assert systemd.recv(100) == b"READY=1"
            streams.append(open_stream(picker))
            third = start("--replace", "--workers=2")
            stack.callback(pod.release.set)
            assert systemd.recv(100) == b"READY=1"
            wait_until(lambda: picker.metric("picker_workers") == 2)

            assert second.poll() is None
            assert is_running(oldest)
            pod.release.set()
            assert [stream.read() for stream in streams] == [b"data: [DONE]\n\n"] * 2
            assert second.wait(60) == 0
            wait_until(lambda: not is_running(oldest))
        assert list(outcomes) == [200]
        assert len(picking_pids(third.pid)) == 2
        assert picker.ready()


def is_running(pid):
    return "envoy" in family(pid).values()


def test_a_kill_and_a_restart_under_load_cost_no_request_and_no_hit():
    unset = dict.fromkeys(("trace", "limit"))
    traffic = choose_traffic(
        workload="agents", rate=30, duration=14, warm_up=0.3, pods=4, seed=0, **unset
    )
    plan, results = Plan(traffic, DEFAULT_PROFILE, 400_000, 1.5, 0), []

    with ThreadPoolExecutor() as beside:
        one = beside.submit(run_trial, Arrangement("", 1), plan, lambda _: None)
        trial = run_trial(Arrangement("", 2, disturbed=True), plan, results.append)

    assert trial.measured.errors_by_cause == {}
    assert len(results) == len(traffic.requests)
    assert trial.measured.hit_rate >= one.result().measured.hit_rate - 0.01
