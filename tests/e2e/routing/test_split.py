"""Prefill on one pod and decode on another, through real Envoy."""

import uuid

import pytest

from tests.support.background import in_background
from tests.support.chats import BASE, CHAT, chat, pod, words
from tests.support.http import send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Pool:
    def __init__(self, folder):
        self.decode, self.prefill, self.picker = pod(), [pod(), pod()], None
        self.endpoints_file, self.config = folder / "endpoints", folder / "config.yaml"
        self.config.write_text("split: always\n")

    def write_endpoints(self):
        lines = [f"{each.endpoint} role=prefill\n" for each in self.prefill]
        self.endpoints_file.write_text("".join([f"{self.decode.endpoint} role=decode\n", *lines]))

    def split(self, when):
        if when not in self.config.read_text():
            reloads = self.picker.output().count("config reloaded")
            self.config.write_text(f"split: {when}\n")
            wait_until(lambda: self.picker.output().count("config reloaded") > reloads)

    def ask(self, body, path=CHAT):
        """Returns the prefill pod that the decode pod called, and the record."""
        name = str(uuid.uuid4())
        with send(self.picker.port, path, body, {"x-request-id": name}) as response:
            response.read()
        record = self.picker.decision(name)
        assert record["endpoint"] == self.decode.endpoint
        return response.headers["x-simulated-prefiller"], record


def switch(pods, **faults):
    for each in pods:
        assert send(each.port, "/simulated/faults", faults).status == 200


@pytest.fixture(scope="module")
def running_pool(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    pool = Pool(folder)
    flags = ["--endpoints-file", pool.endpoints_file, "--config", pool.config]
    with in_background(pool.decode, *pool.prefill):
        pool.write_endpoints()
        with PickerProcess(folder, *flags, "--tokenizer", tokenizer) as pool.picker:
            yield pool


@pytest.fixture
def pool(running_pool):
    running_pool.split("always")
    yield running_pool
    metric = running_pool.picker.metric
    wait_until(lambda: metric("picker_requests_in_flight") == metric("picker_pod_sick") == 0)


@pytest.mark.parametrize("options", [{}, STREAMED], ids=["plain", "streamed"])
def test_a_prompt_goes_back_to_the_prefill_pod_that_holds_it_which_gets_the_credit(pool, options):
    body = chat(words(f"affinity {options}"), **options)
    prefiller, _ = pool.ask(body)
    credited = pool.picker.metric("picker_cached_tokens_total", endpoint=prefiller)

    again, record = pool.ask(body)

    assert prefiller in {each.endpoint for each in pool.prefill}
    assert again == prefiller == record["prefill"]["endpoint"]
    assert record["predicted_cached_tokens"] == record["cached_tokens"] > 1900
    terms = record["candidates"][0]["terms"]
    assert terms["remote_prefill_s"] == pytest.approx(record["prefill"]["cost_s"], abs=1e-5)
    now = pool.picker.metric("picker_cached_tokens_total", endpoint=prefiller)
    assert now - credited == record["cached_tokens"]
    assert pool.picker.metric("picker_output_tokens_total", endpoint=prefiller) == 0


def test_a_prompt_is_prefilled_locally_when_that_is_cheaper(pool):
    pool.split("auto")

    prefiller, record = pool.ask(chat("Hello"))

    assert (prefiller, record["status"]) == (None, 200)
    assert "prefill" not in record


def test_a_route_whose_usage_the_sidecar_leaves_alone_is_not_split(pool):
    prefiller, record = pool.ask(chat(words("messages")), "/v1/messages")

    assert (prefiller, record["status"]) == (None, 200)


def test_prefill_is_local_while_no_prefill_pod_is_alive(pool):
    switch(pool.prefill, requests="fail")
    asked = [pool.ask(chat(words(f"failing {n}"))) for n in range(12)]
    switch(pool.prefill, requests="ok")

    assert sum(record["status"] != 200 for _, record in asked) <= 3 * len(pool.prefill)
    assert [(prefiller, record["status"]) for prefiller, record in asked[-3:]] == [(None, 200)] * 3
    wait_until(lambda: pool.ask(chat(words("recovered")))[0])


def test_a_decode_pod_that_fails_a_split_request_is_ejected(pool):
    switch([pool.decode], requests="fail")
    try:
        assert pool.ask(chat(words("bad decoder")))[1]["status"] == 500
        wait_until(lambda: pool.picker.metric("picker_pod_sick", endpoint=pool.decode.endpoint))
    finally:
        switch([pool.decode], requests="ok")


def test_a_zero_that_the_sidecar_made_up_is_not_taken_for_a_miss(pool):
    switch(pool.prefill, cached_tokens="omit")
    body = {**BASE, "prompt": words("unreported")}  # a route on which no pod has reported a hit
    records = [pool.ask(body, "/v1/completions")[1] for _ in range(6)]
    switch(pool.prefill, cached_tokens="ok")

    assert [record["cached_tokens"] for record in records] == [None] * 6
    assert records[-1]["predicted_cached_tokens"] > 1900
