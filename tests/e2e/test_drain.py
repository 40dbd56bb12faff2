"""A real Envoy in full duplex over TLS, while the transport under it goes away."""

import asyncio

import pytest

from picker.extproc._tls import CertificateFiles
from tests.support import http2
from tests.support.background import MirrorPod, in_background
from tests.support.envoy import released_config, running_envoy
from tests.support.http import send
from tests.support.picker_process import free_ports

PATH = "/v1/completions"


@pytest.mark.parametrize("name", ["builtin", "grpcio"])
async def test_open_streams_finish_while_new_ones_go_to_a_successor(name, monkeypatch):
    pod, (successor, handlers) = MirrorPod(), http2.scripted(name)

    def ask():
        return send(port, PATH, b"{}").read()

    with in_background(pod):
        monkeypatch.setattr(http2, "POD", pod.endpoint)
        async with http2.listening(name, CertificateFiles(None)) as old, asyncio.timeout(120):
            with running_envoy(released_config(old.port)) as port:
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
