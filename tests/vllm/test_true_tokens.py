"""Token ids on real vLLM, for a model that it renders with Harmony and for one with no template."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from picker.prompts.offline import load_tokenizer, read_offline
from tests.prompts.cases import CHAT, ids_of, says
from tests.prompts.harmony_cases import conversations
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import real_vllm
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

HERE = Path(__file__).resolve().parent
AS_GPT_OSS = (
    *("--load-format", "dummy", "--served-model-name", "oss"),
    *("--hf-overrides", '{"model_type": "gpt_oss"}'),
)


def post(url, fields):
    request = urllib.request.Request(
        url, json.dumps(fields).encode(), {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=120) as response:
        return response.read()


def doctor(server, *flags):
    command = [sys.executable, "-m", "picker", "doctor", "--json", "--timeout", "120"]
    run = subprocess.run([*command, "--endpoints", server.endpoint, *flags], capture_output=True)
    return json.loads(run.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oss")
    python = HERE.parents[1] / ".venv-vllm/bin/python"
    subprocess.run([python, HERE / "harmony_model.py", folder], check=True)
    return str(folder)


@pytest.fixture(scope="module")
def server(folder):
    with real_vllm(model=folder, flags=AS_GPT_OSS) as [server]:
        yield server


def play_a_chat(picker):
    messages = [says("system", "Answer in few words. " * 30)]
    for turn in range(4):
        messages.append(says("user", f"{picker.port} {turn}: " + "the tide and the signal " * 10))
        post(picker.url + CHAT, {"model": "oss", "messages": messages, "max_tokens": 1})
        messages.append(says("assistant", "Yes."))
    return picker.decisions(at_least=4)[1:]


def test_hits_on_harmony_chats_are_predicted_exactly(server, folder, tmp_path):
    with PickerProcess(tmp_path, "--endpoints", server.endpoint, "--tokenizer", folder) as picker:
        wait_until(lambda: "matches (published, Harmony)" in picker.output(), timeout_s=300)
        records = play_a_chat(picker)
    for record in records:
        assert record["token_source"] == "local"
        assert record["predicted_cached_tokens"] == record["cached_tokens"] > 0
    report = doctor(server, "--tokenizer", folder)
    assert (report["findings"], report["pods"][0]["tokens"]["state"]) == ([], "equal")


def test_with_no_tokenizer_harmony_chats_go_by_their_text(server, tmp_path):
    with PickerProcess(tmp_path, "--endpoints", server.endpoint) as picker:
        records = play_a_chat(picker)
    assert {(r["token_source"], r["token_fallback"]) for r in records} == {("text", "pod_wrong")}
    assert [finding["check"] for finding in doctor(server)["findings"]] == ["no_tokens"]


def test_our_harmony_ids_equal_the_servers_on_every_api(folder):
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "openai")
    with real_vllm(model=folder, flags=(*AS_GPT_OSS, *tools, "--enable-scale-out")) as [server]:
        # Only now: it sets TIKTOKEN_ENCODINGS_BASE, which the server must not inherit.
        tokenizer = load_tokenizer(folder)
        for path, fields in conversations(400, tools=True):
            theirs = json.loads(post(f"{server.url}{path}/render", {"model": "oss", **fields}))
            ours = read_offline(path, json.dumps(fields).encode(), tokenizer)
            assert ids_of(ours) == theirs["token_ids"], fields


def test_a_model_with_no_chat_template_passes_the_doctor():
    with real_vllm(model="distilbert/distilgpt2") as [server]:
        report = doctor(server)
    assert (report["findings"], report["ok"]) == ([], True)
