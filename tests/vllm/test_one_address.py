"""The official clients, through TLS and keys, in front of two models on real vLLM."""

import ssl

import anthropic
import openai
import pytest

from tests.support.background import endpoints
from tests.support.picker_process import PickerProcess
from tests.support.real_parts.certificates import certificate
from tests.support.real_vllm import MODEL, real_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

OTHER_MODEL = "distilbert/distilgpt2"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
ASK = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 4}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """Yields the address, and a TLS context that trusts it."""
    folder, key = tmp_path_factory.mktemp("one-address"), ("--api-key", "pods-key")
    authority = certificate(folder, "authority")
    (folder / "pod-key").write_text("pods-key")
    (folder / "keys").write_text("sk-team tenant=team")
    flags = ["--api-keys-file", folder / "keys", "--pod-api-key-file", folder / "pod-key"]
    flags += ["--listen-cert-path", certificate(folder, "front", authority)]
    with (
        real_vllm(flags=key) as first,
        real_vllm(flags=(*key, "--chat-template", TEMPLATE), model=OTHER_MODEL) as second,
        PickerProcess(folder, "--endpoints", endpoints(first + second), *flags) as picker,
    ):
        context = ssl.create_default_context(cafile=authority / "tls.crt")
        yield f"https://localhost:{picker.port}", context


def test_openais_client_lists_both_models_and_chats_with_each(front):
    url, context = front
    http = openai.DefaultHttpxClient(verify=context, trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="sk-team", http_client=http, max_retries=0)

    assert {each.id for each in client.models.list()} == {MODEL, OTHER_MODEL}
    assert client.models.retrieve(OTHER_MODEL).id == OTHER_MODEL
    for model in (MODEL, OTHER_MODEL) * 3:
        assert client.chat.completions.create(model=model, **ASK).model == model
        chunks = client.chat.completions.create(model=model, stream=True, **ASK)
        assert {each.model for each in chunks} == {model}
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="no-such-model", **ASK)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="pods-key").models.list()


def test_anthropics_client_lists_both_models_and_chats_with_each(front):
    url, context = front
    http = anthropic.DefaultHttpxClient(verify=context, trust_env=False)
    client = anthropic.Anthropic(
        base_url=url, api_key="sk-team", auth_token=None, http_client=http, max_retries=0
    )

    assert {each.display_name for each in client.models.list()} == {MODEL, OTHER_MODEL}
    for model in (MODEL, OTHER_MODEL) * 3:
        assert client.messages.create(model=model, **ASK).model == model
        with client.messages.stream(model=model, **ASK) as stream:
            assert stream.get_final_message().usage.output_tokens > 0
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
