"""Long prompts hold up neither short ones, nor streams, nor probes. This tests order, not time."""

import asyncio
import json
import os
import select
import signal
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.picker_process import PickerProcess
from tests.support.protocol import extproc
from tests.support.protocol.http2 import PROCESS, chunk, echoed
from tests.support.waiting import until

STREAMS, LONG_PROMPTS = 200, 4
LAG = "picker_event_loop_lag_seconds_sum"
# Wherever the picker tokenises a marked prompt, that goes on until the test lets it end.
HOLD = """
import pathlib, sys, time

if "serve" in sys.orig_argv:
    from picker.prompts import reader as _reader
    from picker.prompts.tokenizers.encoder import Encoder

    _reader._ORDINARY_WAIT_S = _reader._LARGE_WAIT_S = 600

    def held(self, text, *rest, encode=Encoder._encode, folder=pathlib.Path(__file__).parent):
        while "HOLD" in text and not (folder / "release").exists():
            (folder / "held").touch()
            time.sleep(0.02)
        return encode(self, text, *rest)

    Encoder._encode = held
"""


@pytest.fixture
def hub(monkeypatch):
    """Stands for the model hub, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield listener


@pytest.fixture
def picker(tmp_path, tokenizer, transport, hub, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HOLD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    only = pod(model="alias")
    flags = [transport, "--tokenizer", tokenizer, "--secure-serving=false"]
    with (
        in_background(only),
        PickerProcess(tmp_path, "--endpoints", only.endpoint, *flags, listen=False) as process,
    ):
        yield process
        (tmp_path / "release").touch()


async def picked(channel, text):
    """Returns the call once its response is under way."""
    call = channel.stream_stream(PROCESS)()
    await call.write(extproc.post(CHAT))
    await call.write(extproc.body(json.dumps(chat(text, model="alias", stream=True)).encode()))
    assert extproc.destination(extproc.parse(await call.read()))
    while not extproc.echoed(extproc.parse(await call.read())).end_of_stream:
        pass
    await call.write(extproc.response(kind="text/event-stream"))
    await call.read()
    return call


async def advance(call, event):
    await call.write(chunk(event))
    assert echoed([await call.read()]) == event


async def test_all_else_goes_on_while_long_prompts_are_tokenised(picker, hub, tmp_path):
    async with (
        asyncio.timeout(120),
        grpc.aio.insecure_channel(f"127.0.0.1:{picker.grpc_port}") as channel,
    ):
        streams = await asyncio.gather(
            *(picked(channel, words(str(n), 20)) for n in range(STREAMS))
        )
        long = [
            asyncio.create_task(picked(channel, "HOLD " + words(f"long {n}", 100_000)))
            for n in range(LONG_PROMPTS)
        ]
        await until((tmp_path / "held").exists)
        for turn in range(3):
            await asyncio.gather(*(advance(each, b"data: %d\n\n" % turn) for each in streams))
            streams.append(await picked(channel, words(f"short {turn}", 1000)))
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert (await health).status == health_pb2.HealthCheckResponse.SERVING
            assert picker.ready()
        assert not any(each.done() for each in long)

        (tmp_path / "release").touch()
        streams += await asyncio.gather(*long)
    records = picker.decisions(at_least=len(streams))
    assert {each["token_source"] for each in records} == {"local"}
    assert sum(each["prompt_tokens"] > 100_000 for each in records) == LONG_PROMPTS
    assert select.select([hub], [], [], 0)[0] == []

    lag_s = picker.metric(LAG)
    picker.signal_picking(signal.SIGSTOP)
    await asyncio.sleep(0.5)
    picker.signal_picking(signal.SIGCONT)
    await until(lambda: picker.metric(LAG) > lag_s + 0.2)
