import asyncio
import gzip
import json
import logging
import shutil
import threading
from pathlib import Path

import pytest
from aiohttp import web

from picker.core.facts import ServedModel
from picker.prompts.offline import load_tokenizer, read_offline
from picker.prompts.request import DecodedRequest
from picker.prompts.tokenizers import loader as _loader
from picker.prompts.tokenizers import model as _model
from picker.prompts.tokenizers import pod as _pod
from picker.prompts.tokenizers.files import read_folder
from picker.prompts.tokenizers.local import build_tokenizers
from tests.prompts.cases import (
    AGENT_CHAT,
    CHAT,
    COMPLETIONS,
    FIXTURES,
    MESSAGES,
    MODEL,
    RESPONSES,
    TOOLS,
    USER,
    encode,
    ids_of,
    says,
    text,
)
from tests.support.waiting import until

ON_THE_HUB = (ServedModel(MODEL, MODEL),)
# No hub name, so no local tokenizer unless the operator gives one.
PRIVATE = (ServedModel("private", "/models/private"),)
HELLO = encode(model="private", messages=[USER])


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(_loader, "_FIRST_RETRY_S", 0.05)
    monkeypatch.setattr(_model, "_FIRST_PROBE_RETRY_S", 0.05)


async def join(reader, pod, models=ON_THE_HUB):
    reader.set_pod(pod.address, models)
    await until(lambda: reader.settled)


async def way(reader, body, path=CHAT):
    parsed = await reader.read("POST", path, None, body)
    return parsed.source, parsed.fallback


async def test_the_tokenizer_is_learned_from_the_pod(new_reader, start_pod, smol, patient):
    reader, pod = new_reader(), await start_pod(smol)
    reader.set_pod(pod.address, (*ON_THE_HUB, ServedModel("adapter", "/lora", MODEL)))
    assert not reader.settled
    assert (await way(reader, encode(messages=[USER])))[0] == "pod"
    await until(lambda: reader.settled)
    assert reader.sources() == {MODEL: "local"}
    pod.seen.clear()
    for model in (MODEL, "adapter", None):
        parsed = await reader.read("POST", CHAT, None, encode(model=model, messages=[USER]))
        assert (parsed.source, parsed.model) == ("local", model)
    assert await way(reader, encode(model="other", messages=[USER])) == ("text", "unknown_model")
    assert pod.seen == []
    reader.remove_pod(pod.address)
    assert reader.sources() == {}


async def test_an_agent_chat_has_the_engines_ids_at_every_turn(
    new_reader, start_pod, folders, tokenizers
):
    reader = new_reader(tokenizer=folders["strings.jinja"])
    await join(reader, await start_pod(tokenizers["strings.jinja"]))
    recorded = json.loads((FIXTURES / "ids.json").read_text())
    for turn, fields in enumerate(AGENT_CHAT):
        parsed = await reader.read("POST", CHAT, None, encode(**fields))
        assert (parsed.source, ids_of(parsed)) == ("local", recorded[f"chat/agent_turn_{turn}"])


@pytest.mark.parametrize(("source", "renders"), [("local", False), ("pod", False), ("pod", True)])
async def test_every_api_shape_gives_the_same_tokens(
    source, renders, new_reader, start_pod, smol, patient
):
    reader = new_reader(tokenizer=MODEL if source == "local" else None)
    await join(reader, await start_pod(smol, renders=renders), PRIVATE)

    async def read(path, **fields):
        return await reader.read("POST", path, None, encode(model="private", **fields))

    prompt = "Step  1: naïve 東京.\n" * 3000  # Long enough to leave the event loop.
    chats = [
        await read(CHAT, messages=[says("user", prompt)]),
        await read(CHAT, messages=[says("user", [text(prompt)])]),
        await read(RESPONSES, input=prompt),
        await read(MESSAGES, messages=[says("user", [text(prompt)])]),
    ]
    plain = [await read(COMPLETIONS, prompt=prompt), await read(COMPLETIONS, prompt=[prompt, "b"])]
    assert {parsed.source for parsed in chats + plain} == {source}
    plain.append(await read(COMPLETIONS, prompt=ids_of(plain[0])))
    assert len({parsed.content for parsed in chats}) == 1
    assert len({parsed.content for parsed in plain}) == 1
    assert plain[0].content in chats[0].content


@pytest.mark.parametrize("variant", ["published", "rebuilt, other content format"])
async def test_the_variant_that_the_pod_runs_is_found(variant, new_reader, start_pod, folders):
    folder = folders["parts.jinja"]
    variants = {t.variant: t for t in build_tokenizers(folder, read_folder(folder))}
    reader = new_reader(tokenizer=folder)
    await join(reader, await start_pod(variants[variant]))
    body = encode(messages=[USER])
    parsed = await reader.read("POST", CHAT, None, body)
    assert parsed == read_offline(CHAT, body, variants[variant])
    assert parsed != read_offline(CHAT, body, variants["rebuilt"])


async def test_only_the_unproven_kinds_step_down(
    new_reader, start_pod, folders, tokenizers, caplog, patient
):
    reader = new_reader(tokenizer=folders["strings.jinja"])
    pod = await start_pod(tokenizers["strings.jinja"], renders=True)
    pod.edit = lambda f: {**f, "tools": None} if f.get("tool_choice") == "none" else f
    await join(reader, pod)
    assert await way(reader, encode(messages=[USER], tools=TOOLS)) == ("local", None)
    declined = encode(messages=[USER], tools=TOOLS, tool_choice="none")
    assert await way(reader, declined) == ("pod", "unproven")
    assert caplog.text.count("differs from the pods' on: declined_tools.") == 1


async def test_a_pod_that_restarts_with_another_template_is_probed_again(
    new_reader, start_pod, smol, tokenizers, patient
):
    reader, pod = new_reader(), await start_pod(smol)
    await join(reader, pod)
    pod.tokenizer = tokenizers["strings.jinja"]
    reader.set_pod(pod.address, ON_THE_HUB)
    await until(lambda: reader.sources() == {MODEL: "pod"})
    assert await way(reader, encode(messages=[USER])) == ("pod", "unproven")


async def test_one_odd_pod_does_not_outvote_its_pool(
    new_reader, start_pod, smol, tokenizers, caplog
):
    reader = new_reader()
    for tokenizer in (smol, smol, tokenizers["strings.jinja"]):
        pod = await start_pod(tokenizer)
        await join(reader, pod)
    assert reader.sources() == {MODEL: "local"}
    assert f"pod {pod.address} tokenises {MODEL} unlike most" in caplog.text


async def test_probes_are_retried_until_the_pod_answers(new_reader, start_pod, smol):
    reader, pod = new_reader(), await start_pod(smol)
    pod.fault = 503
    await join(reader, pod)
    assert await way(reader, encode(messages=[USER])) in [
        ("text", "pod_error"),
        ("text", "pod_timeout"),
    ]
    pod.fault = None
    await until(lambda: reader.sources() == {MODEL: "local"})


async def test_no_pod_is_shown_a_clients_template_or_media(new_reader, start_pod, smol):
    reader, pod = new_reader(), await start_pod(smol, renders=True)
    await join(reader, pod, PRIVATE)
    pod.seen.clear()
    image = {"type": "image_url", "image_url": {"url": f"http://{pod.address}/image"}}
    for cause, fields in [
        ("own_template", {"messages": [USER], "chat_template": "{{ 1 }}"}),
        ("own_template", {"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}}),
        ("media", {"messages": [says("user", [image])]}),
    ]:
        assert await way(reader, encode(model="private", **fields)) == ("text", cause)
    assert pod.seen == []


async def test_a_failing_pod_is_left_alone_and_then_used_again(
    new_reader, start_pod, smol, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, "picker")
    now_s = 0.0
    monkeypatch.setattr(_model, "monotonic", lambda: now_s)
    reader, pod = new_reader(api_key="key-marker"), await start_pod(smol)
    await join(reader, pod, PRIVATE)
    body = encode(model="private", messages=[says("user", "prompt-marker")])
    for fault, cause in [("hang", "pod_timeout"), (401, "pod_denied"), ("garbage", "pod_error")]:
        pod.fault = fault
        pod.seen.clear()
        for _ in range(20):
            assert await way(reader, body) == ("text", cause)
        assert len(pod.seen) <= 2
        assert reader.sources() == {"private": "text"}
        assert caplog.text.count(cause) == 1
        monkeypatch.setattr(_model, "_BUDGET_S", 5)
        pod.fault = None
        now_s += 60
        assert await way(reader, body) == ("pod", "no_tokenizer")
        assert reader.sources() == {"private": "pod"}
    assert pod.authorization == "Bearer key-marker"
    assert "marker" not in caplog.text


def test_an_open_breaker_lets_one_trial_through_at_a_time():
    breaker = _pod.Breaker(1)
    breaker.fail(0)
    assert not breaker.allows(0.5)
    assert breaker.allows(1)
    breaker.begin(1)
    assert not breaker.allows(1.1)
    assert breaker.allows(10)  # The trial was cancelled, and reported nothing.


async def test_requests_that_the_pod_rejects_do_not_trip_the_breaker(
    new_reader, start_pod, smol, patient
):
    reader, pod = new_reader(), await start_pod(smol)
    await join(reader, pod, PRIVATE)
    pod.fault = 400
    for _ in range(10):
        assert await way(reader, HELLO) == ("text", "pod_refused")
    pod.fault = None
    assert (await way(reader, HELLO))[0] == "pod"


async def test_healthy_pods_carry_on_beside_a_broken_one(new_reader, start_pod, smol, patient):
    reader, pods = new_reader(), [await start_pod(smol) for _ in range(2)]
    pods[0].fault = 500
    for pod in pods:
        await join(reader, pod, PRIVATE)
    sources = [(await way(reader, HELLO))[0] for _ in range(12)]
    assert sources.count("pod") >= 8
    assert reader.sources() == {"private": "pod"}


async def test_the_time_budget_grows_with_the_prompt(new_reader, start_pod, smol):
    reader, pod = new_reader(), await start_pod(smol)
    await join(reader, pod, PRIVATE)
    pod.delay_s = 0.5
    assert await way(reader, HELLO) == ("text", "pod_timeout")
    body = encode(model="private", prompt=" international" * 110_000)
    parsed = await reader.read("POST", COMPLETIONS, None, body)
    assert (parsed.source, parsed.prompt_tokens) == ("pod", 110_000)


async def test_only_quick_work_is_done_on_the_event_loop(
    new_reader, start_pod, folders, tokenizers, monkeypatch
):
    reader = new_reader(tokenizer=folders["strings.jinja"])
    await join(reader, await start_pod(tokenizers["strings.jinja"]))
    threads, with_tokens = [], DecodedRequest.with_tokens

    def noting_thread(*arguments, **options):
        threads.append(threading.current_thread())
        return with_tokens(*arguments, **options)

    async def is_read_on_loop(*messages):
        assert await way(reader, encode(messages=messages)) == ("local", None)
        return threads.pop() == threading.current_thread()

    monkeypatch.setattr(DecodedRequest, "with_tokens", noting_thread)
    document = says("system", " ".join(f"line {n} of the text" for n in range(20_000)))
    assert await is_read_on_loop(USER)
    assert not await is_read_on_loop(*[USER] * 500)
    assert not await is_read_on_loop(says("user", ["a"] * 500))
    assert not await is_read_on_loop(document, USER)
    assert await is_read_on_loop(document, says("user", "Another question"))


async def test_a_prompt_that_the_template_is_slow_over_goes_by_its_text(
    new_reader, start_pod, folders, tmp_path
):
    shutil.copytree(folders["strings.jinja"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for a in range(n or 1) %}{% for b in range(n or 1) %}{% endfor %}{% endfor %}"
        "{{ messages[0].content }}"
    )
    reader, pod = (
        new_reader(tokenizer=str(tmp_path)),
        await start_pod(load_tokenizer(str(tmp_path))),
    )
    await join(reader, pod)
    pod.seen.clear()
    for size, expected in [(200, ("local", None)), (99_999, ("text", "template_limit"))]:
        body = encode(messages=[USER], chat_template_kwargs={"n": size})
        assert await way(reader, body) == expected
    assert pod.seen == []


async def test_a_token_limit_applies_to_every_source(new_reader, start_pod, smol, patient):
    reader = new_reader(max_prefix_tokens=10)
    await join(reader, await start_pod(smol), PRIVATE)
    for source, fields in [
        ("pod", {"model": "private", "prompt": " the" * 100}),
        ("text", {"prompt": " the" * 100}),
        ("client", {"prompt": [5] * 100}),
    ]:
        parsed = await reader.read("POST", COMPLETIONS, "gzip", gzip.compress(encode(**fields)))
        assert (parsed.source, len(parsed.content), parsed.prompt_tokens) == (source, 40, 100)


async def test_a_template_that_never_ends_is_killed_and_not_used(
    new_reader, start_pod, folders, tokenizers, tmp_path, caplog, patient
):
    shutil.copytree(folders["strings.jinja"], tmp_path, dirs_exist_ok=True)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(endless)
    reader = new_reader(tokenizer=str(tmp_path))
    await join(reader, await start_pod(tokenizers["strings.jinja"]))
    assert "its trial failed" in caplog.text
    assert await way(reader, encode(messages=[USER])) == ("pod", "unproven")
    assert await way(reader, encode(prompt="a"), COMPLETIONS) == ("local", None)


@pytest.fixture
async def hub(stack, monkeypatch, tmp_path):
    """An empty hub cache, and a hub that takes each request and never answers."""
    asked = []

    async def hang(request):
        asked.append(request.path)
        await asyncio.sleep(600)

    runner = web.ServerRunner(web.Server(hang, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    return asked


async def test_a_silent_hub_holds_up_neither_requests_nor_exit(
    smol, hub, new_reader, start_pod, patient
):
    reader, pod = new_reader(), await start_pod(smol)
    reader.set_pod(pod.address, ON_THE_HUB)
    await until(lambda: hub)
    assert await way(reader, encode(messages=[USER])) == ("pod", "loading")
    await asyncio.wait_for(reader.close(), 30)


async def test_offline_a_pods_path_is_not_opened_and_the_cache_is_retried(
    folders, tokenizers, hub, new_reader, start_pod, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folders["strings.jinja"], "org/model")
    reader = new_reader()
    await join(
        reader, await start_pod(tokenizers["strings.jinja"]), (ServedModel("m", "org/model"),)
    )
    assert reader.sources() == {"m": "pod"}

    cached, commit = Path("cache/models--org--model"), "0" * 40
    shutil.copytree("org/model", cached / "snapshots" / commit)
    Path("refs").mkdir()
    Path("refs/main").write_text(commit)
    Path("refs").rename(cached / "refs")
    await until(lambda: reader.sources() == {"m": "local"})
    assert hub == []
    assert caplog.text.count("HF_HUB_OFFLINE is set") == 1


async def test_pods_that_answer_alike_share_one_proof(
    new_reader, start_pod, folders, tokenizers, monkeypatch
):
    proved, prove = [], _model.prove
    monkeypatch.setattr(_model, "prove", lambda *given: proved.append(given) or prove(*given))
    reader = new_reader(tokenizer=folders["strings.jinja"])
    for _ in range(3):
        reader.set_pod((await start_pod(tokenizers["strings.jinja"])).address, ON_THE_HUB)
    await until(lambda: reader.settled)
    assert (len(proved), reader.sources()) == (1, {MODEL: "local"})

    await join(reader, await start_pod(tokenizers["parts.jinja"]))
    assert len(proved) == 2
