"""Prompts, salts and keys show in nothing that the picker says, with loggers at their loudest."""

import contextlib
import gzip
import json
import os
import subprocess
import sys

from loadgen.vocabulary import load_vocabulary
from tests.support.background import endpoints, in_background
from tests.support.chats import BASE, CHAT, chat, pod, words
from tests.support.http import send
from tests.support.picker_process import PickerProcess

MARKER = "zebra7marker"
KEY = f"sk-{MARKER}"
TEXT = f"{MARKER} {words('private', 300)} {MARKER}"
IDS = load_vocabulary(None).encode(words("private ids", 300))
LOUDEST = """
import logging
logging.basicConfig(level=1)
logging.Logger.setLevel = lambda *_: None
"""

IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{MARKER}"}}
CALL = {"id": MARKER, "type": "function", "function": {"name": MARKER, "arguments": "{" + MARKER}}
REQUESTS = [
    (CHAT, chat(TEXT, cache_salt=MARKER)),
    (CHAT, chat(TEXT, stream=True, user=MARKER)),
    (CHAT, chat([{"type": "text", "text": TEXT}, IMAGE])),
    (CHAT, chat([{"type": MARKER, MARKER: TEXT}])),
    (CHAT, chat(TEXT, chat_template="{{ " + MARKER, chat_template_kwargs={MARKER: MARKER})),
    (CHAT, {**BASE, "messages": [{"role": MARKER, "content": None, "tool_calls": [CALL]}]}),
    (CHAT, {**BASE, "messages": TEXT, "cache_salt": {MARKER: MARKER}}),
    (CHAT, json.dumps(chat(TEXT)).encode()[:-9]),
    (CHAT, json.dumps(chat(TEXT)).encode().replace(b" zebra", b"\xff zebra")),
    (CHAT, b'{"messages":' + b"[" * 100_000 + MARKER.encode()),
    (CHAT, chat(TEXT + " " * (1 << 20))),
    (f"/v1/completions?key={KEY}", {**BASE, "prompt": TEXT}),
    ("/v1/completions", {**BASE, "prompt": IDS}),
    ("/v1/completions", {**BASE, "prompt": [*IDS, -1, MARKER]}),
    ("/v1/responses", {"model": "simulated", "input": TEXT, "previous_response_id": MARKER}),
    ("/v1/messages", chat(TEXT, system=MARKER)),
    (f"/{MARKER}", chat(TEXT)),
]


def test_a_marker_appears_nowhere(tmp_path, tokenizer, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOUDEST)
    (tmp_path / "key").write_text(KEY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GRPC_VERBOSITY", "DEBUG")
    # One pod refuses the key, and one is lost, so that there are errors to tell of.
    pods = [pod(api_key=KEY), pod(api_key=KEY), pod(api_key="another")]
    headers = {"authorization": f"Bearer {KEY}", "x-api-key": KEY, "traceparent": MARKER}
    said = []
    with in_background(*pods) as run:
        pool = ["--endpoints", endpoints(pods), "--pod-api-key-file", tmp_path / "key"]
        pool += ["--tokenizer", tokenizer]
        with PickerProcess(tmp_path, *pool, "--max-body-mb", 1) as picker:
            for lost in (None, pods[0]):
                if lost:
                    run(lost.stop())
                for path, body in REQUESTS:
                    with contextlib.suppress(ConnectionError):  # Envoy hangs up on a large body.
                        response = send(picker.port, path, body, headers)
                        answer = response.read().decode()
                        said += [] if response.headers["x-simulated-pod"] else [answer]
                zipped = gzip.compress(TEXT.encode())[:-5]
                send(picker.port, CHAT, zipped, headers | {"content-encoding": "gzip"}).read()
            run(pods[0].start())
            picker.decisions(at_least=len(REQUESTS))
            said += (picker.admin(path)[1] for path in ("/metrics", "/status", "/status.json"))
        commands = [["doctor", *pool], ["explain", picker.log_dir]]
        commands += [["report", picker.log_dir, "--html", tmp_path / "report.html"]]
        for command in commands:
            line = [sys.executable, "-m", "picker", *map(str, command)]
            result = subprocess.run(line, capture_output=True, text=True, timeout=200)
            said += [result.stdout, result.stderr]
    files = [*picker.log_dir.iterdir(), tmp_path / "report.html"]
    everything = "\n".join([*said, picker.output(), *(path.read_text() for path in files)])

    assert "DEBUG" in picker.output()
    assert MARKER not in everything
    assert TEXT[20:60] not in everything
    assert ",".join(map(str, IDS[:4])) not in everything.replace(" ", "")
