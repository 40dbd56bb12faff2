"""The token checks on pools whose pods have no chat template, or not the same one."""

import json
import shutil

import aiohttp
import pytest
from aiohttp import web

from picker.core.facts import ServedModel
from picker.doctor.tokens import TokenComparison
from picker.prompts.offline import load_tokenizer
from picker.prompts.reader import PromptReader
from picker.prompts.tokenizers.files import read_hub
from tests.prompts.cases import MODEL
from tests.prompts.fake_pod import FakePod
from tests.support.waiting import until


def usual(fields):
    return fields


def no_template(fields):
    if "messages" in fields:
        raise web.HTTPBadRequest
    return fields


def other_developer_role(fields):
    if "messages" in fields:
        fields["messages"] = [m for m in fields["messages"] if m["role"] != "developer"]
    return fields


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(MODEL)


@pytest.mark.parametrize("has_files", [False, True])
@pytest.mark.parametrize(
    ("edits", "states"),
    [
        ([no_template, no_template], ["fine", "fine"]),
        ([usual, usual], ["fine", "fine"]),
        ([usual, no_template, usual], ["fine", "odd", "fine"]),
        ([other_developer_role, usual, usual], ["odd", "fine", "fine"]),
    ],
)
async def test_pods_must_agree_on_every_kind_of_prompt(edits, states, has_files, smol, tmp_path):
    files = read_hub(MODEL)  # Written without their chat template.
    shutil.copy(files.tokenizer_path, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(files.config))
    pods = [FakePod(smol) for _ in edits]
    async with aiohttp.ClientSession() as session:
        reader = PromptReader(session, tokenizer=str(tmp_path) if has_files else None)
        for pod, edit in zip(pods, edits, strict=True):
            pod.edit = edit
            await pod.start()
            reader.set_pod(pod.address, (ServedModel("private", "/models/private"),))
        await until(lambda: reader.settled)
        found = TokenComparison(reader).by_address()
        await reader.close()
    for pod in pods:
        await pod.stop()
    words = {"equal": "fine", "by_pod": "fine"}
    assert [words.get(state := found[pod.address].state, state) for pod in pods] == states
