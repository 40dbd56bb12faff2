"""The token checks on pools whose pods have no chat template, or not the same one."""

import aiohttp
import pytest
from aiohttp import web

from picker.core.facts import ServedModel
from picker.doctor.tokens import TokenComparison
from picker.prompts.offline import load_tokenizer
from picker.prompts.reader import PromptReader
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


@pytest.mark.parametrize(
    ("edits", "states"),
    [
        ([no_template, no_template], ["by_pod", "by_pod"]),
        ([usual, no_template, usual], ["by_pod", "odd", "by_pod"]),
        ([other_developer_role, usual, usual], ["odd", "by_pod", "by_pod"]),
    ],
)
async def test_pods_must_agree_on_every_kind_of_prompt(edits, states, smol):
    pods = [FakePod(smol) for _ in edits]
    async with aiohttp.ClientSession() as session:
        reader = PromptReader(session)
        for pod, edit in zip(pods, edits, strict=True):
            pod.edit = edit
            await pod.start()
            reader.set_pod(pod.address, (ServedModel("private", "/models/private"),))
        await until(lambda: reader.settled)
        found = TokenComparison(reader).by_address()
        await reader.close()
    for pod in pods:
        await pod.stop()
    assert [found[pod.address].state for pod in pods] == states
