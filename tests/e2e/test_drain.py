"""Stopping, behind a real Envoy: open answers finish, new requests go elsewhere, cuts are told."""

import asyncio
import contextlib
import http.client
import signal
import socket

import pytest

from picker.extproc.tls import CertificateFiles
from picker.server.settings import Settings
from tests.support.background import MirrorPod, in_background
from tests.support.envoy import gateway_config, running_envoy
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.protocol import http2
from tests.support.waiting import wait_until

PATH = "/v1/completions"


@pytest.mark.parametrize("name", ["builtin", "grpcio"])
async def test_open_streams_finish_while_new_ones_go_to_a_successor(name, monkeypatch):
    pod, (successor, handlers) = MirrorPod(), http2.scripted(name)

    def ask():
        return send(port, PATH, b"{}").read()

    with in_background(pod):
        monkeypatch.setattr(http2, "POD", pod.endpoint)
        async with http2.listening(name, CertificateFiles(None)) as old, asyncio.timeout(120):
            with running_envoy(gateway_config(old.port)) as port:
                stream = await asyncio.to_thread(send, port, PATH, b"{}", {"x-behave": "stream"})
                draining = asyncio.create_task(old.refuse_new_streams(200))
                while await asyncio.to_thread(ask) == b"{}":
                    await asyncio.sleep(0.01)
                # The same address, as a Service's would be.
                probes = f"127.0.0.1:{free_ports(1)[0]}"
                await successor.start(old.address, probes, CertificateFiles(None))
                try:
                    assert (await asyncio.to_thread(ask), len(handlers)) == (b"{}", 1)
                finally:
                    await successor.stop()

                assert not draining.done()
                pod.release.set()
                assert await asyncio.to_thread(stream.read) == b"data: first\n\ndata: [DONE]\n\n"
                await draining
    assert old.handlers[0].completed


@contextlib.contextmanager
def serving(folder, door, *flags):
    """Yields the picker, the port for clients and the pod."""
    pod = MirrorPod()
    flags = [*flags, "--kv-events-port", free_ports(1)[0]]
    with contextlib.ExitStack() as stack:
        stack.enter_context(in_background(pod))
        picker = PickerProcess(folder, "--endpoints", pod.endpoint, *flags, listen=door == "own")
        port = stack.enter_context(picker).port
        if door == "gateway":
            port = stack.enter_context(running_envoy(gateway_config(picker.grpc_port)))
        yield picker, port, pod


def open_stream(port):
    response = send(port, PATH, {"model": "m", "prompt": "hello"}, {"x-behave": "stream"})
    assert response.read(13) == b"data: first\n\n"
    return response


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_default_drain_lasts_as_long_as_our_envoy_lets_a_stream_be_silent():
    assert Settings().drain_timeout == 3600


@pytest.mark.parametrize("door", ["own", "gateway"])
def test_steady_traffic_does_not_prolong_a_drain(tmp_path, door):
    with serving(tmp_path, door, "--drain-timeout", 3600) as (picker, port, pod):
        stream = open_stream(port)
        picker.process.terminate()

        def is_turned_away():
            try:
                with send(port, PATH, b"{}") as response:
                    return response.read() != b"{}"
            except (OSError, http.client.HTTPException):
                return True

        wait_until(is_turned_away)
        ticks = picker.metric("picker_event_loop_lag_seconds_count")
        wait_until(lambda: picker.metric("picker_event_loop_lag_seconds_count") > ticks)
        pod.release.set()

        assert stream.read() == b"data: [DONE]\n\n"
        wait_until(lambda: is_turned_away() and picker.process.poll() is not None)
        assert picker.process.returncode == 0
        assert "cut" not in picker.output()


@pytest.mark.parametrize(
    ("door", "transport"), [("own", "builtin"), ("gateway", "builtin"), ("gateway", "grpcio")]
)
def test_answers_that_outlast_the_timeout_are_counted(tmp_path, door, transport):
    flags = ["--drain-timeout", "500ms", "--transport", transport]
    with serving(tmp_path, door, *flags) as (picker, port, _), open_stream(port), open_stream(port):
        picker.process.terminate()

        assert picker.process.wait(60) == 1
        assert "ERROR answers cut by --drain-timeout: 2\n" in picker.output()


def test_an_answer_that_only_envoy_knows_of_is_waited_for_and_counted(tmp_path):
    with serving(tmp_path, "own") as (picker, port, _), contextlib.ExitStack() as streams:
        picker.signal_picking(signal.SIGSTOP)  # Envoy gives up on it, and picks a pod itself.
        try:
            streams.enter_context(open_stream(port))
        finally:
            picker.signal_picking(signal.SIGCONT)
        wait_until(lambda: picker.metric("picker_requests_in_flight") == 0)
        picker.process.terminate()
        wait_until(lambda: refuses(port))
        assert picker.admin("/readyz") == (503, "draining\n")
        picker.process.terminate()

        assert picker.process.wait(60) == 1
        assert "answers cut by a second signal: 1\n" in picker.output()


def test_a_second_signal_that_cuts_nothing_is_a_clean_exit(tmp_path):
    with serving(tmp_path, "own") as (picker, _, _):
        picker.process.terminate()
        wait_until(lambda: "draining" in picker.output())
        picker.process.terminate()

        assert picker.process.wait(60) == 0
