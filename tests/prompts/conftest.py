from contextlib import AsyncExitStack

import aiohttp
import pytest

from picker.prompts import reader as _reader
from picker.prompts.offline import load_tokenizer
from picker.prompts.reader import PromptReader
from picker.prompts.tokenizers import model as _model
from tests.prompts.cases import MODEL, write_tokenizer
from tests.prompts.fake_pod import FakePod


@pytest.fixture(scope="session")
def smol():
    return load_tokenizer(MODEL)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {
        template: write_tokenizer(tmp_path_factory.mktemp("tokenizer"), template)
        for template in ("strings.jinja", "parts.jinja")
    }


@pytest.fixture(scope="session")
def tokenizers(folders):
    return {template: load_tokenizer(folder) for template, folder in folders.items()}


@pytest.fixture(autouse=True)
def long_waits(monkeypatch):
    """A busy machine must not change how a prompt is read."""
    monkeypatch.setattr(_reader, "_ORDINARY_WAIT_S", 120)
    monkeypatch.setattr(_reader, "_LARGE_WAIT_S", 120)


@pytest.fixture
def patient(monkeypatch):
    """For tests of something other than the time budget, on a machine that may be busy."""
    monkeypatch.setattr(_model, "_BUDGET_S", 5)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_pod(stack):
    async def start(tokenizer, **options):
        pod = FakePod(tokenizer, **options)
        await pod.start()
        stack.push_async_callback(pod.stop)
        return pod

    return start


@pytest.fixture
async def new_reader(stack):
    session = await stack.enter_async_context(aiohttp.ClientSession())

    def new(**options):
        reader = PromptReader(session, **options)
        stack.push_async_callback(reader.close)
        return reader

    return new
