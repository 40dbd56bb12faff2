"""Clients, the picker's ports, pods and their events, all on IPv6."""

import http.client
import json
import socket
import uuid

import pytest

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until


def fetch(port, path, body=None):
    connection = http.client.HTTPConnection("::1", port, timeout=60)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    with connection.getresponse() as response:
        return response.status, response.read().decode()


class PickerOnIPv6(PickerProcess):
    def admin(self, path):
        return fetch(self.metrics_port, path)


@pytest.mark.parametrize("events", ["we dial", "pods dial"])
def test_a_prompt_returns_to_its_pod_by_events(tokenizer, tmp_path, events):
    port, events_port = free_ports(2)
    flags = ["--listen", f"[::1]:{port}", "--bind", "::1", "--tokenizer", tokenizer]
    dialled = None
    if events == "pods dial":
        flags += ["--kv-events-bind", f"[::1]:{events_port}"]
        dialled = f"tcp://[::1]:{events_port}"
    pods = [pod(host="::1", events_to=dialled) for _ in range(2)]
    body = chat(words(events), stream=True, stream_options={"include_usage": True})
    with (
        in_background(*pods),
        PickerOnIPv6(tmp_path, "--endpoints", endpoints(pods), *flags, listen=False) as picker,
    ):
        for number in (port, picker.grpc_port, picker.health_port, picker.metrics_port):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", number))
        assert [fetch(port, CHAT, body)[0] for _ in range(2)] == [200, 200]
        first, second = picker.decisions(at_least=2)

        def hears_events():
            fetch(port, CHAT, chat(words(str(uuid.uuid4()), 100)))
            return picker.metric("picker_kv_event_batches_total")

        wait_until(hears_events)

    assert first["endpoint"] == second["endpoint"]
    assert first["endpoint"] in {each.endpoint for each in pods}
    assert second["cached_tokens"] == second["predicted_cached_tokens"] > 1000
    assert second["ttft_s"] is not None
