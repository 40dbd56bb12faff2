"""Admission by working set through real Envoy, over two workers that each see half the traffic."""

import http.client
import json

from picker.records import LogReader
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


def test_a_cold_conversation_waits_for_room_and_a_short_prompt_does_not(tokenizer, tmp_path):
    engine = pod(time_scale=1, chunk_tokens=20, cache_tokens=20_000)
    flags = ["--tokenizer", tokenizer, "--workers", 2]

    def ask(name, length, **fields):
        connection = http.client.HTTPConnection("127.0.0.1", picker.port, timeout=120)
        body = json.dumps(chat(words(name, length), **fields))
        connection.request("POST", CHAT, body, {"x-request-id": name})
        return connection

    with (
        in_background(engine),
        PickerProcess(
            tmp_path, "--endpoints", engine.endpoint, *flags, "--admission-wait", "10m"
        ) as picker,
    ):
        wait_until(lambda: picker.metric("picker_pod_cache_tokens") == 20_000)
        running = ask("running", 12_000, stream=True, max_tokens=4000)
        assert running.getresponse().status == 200
        cold = [ask(f"cold-{n}", 9000) for n in range(4)]
        wait_until(lambda: picker.metric("picker_queue_size") == 4)
        assert ask("short", 50).getresponse().status == 200

        for connection in cold[1:]:
            connection.close()
        wait_until(lambda: picker.metric("picker_queue_size") == 1)
        running.close()

        assert cold[0].getresponse().status == 200
        wait_until(lambda: picker.metric("picker_held_total", reason="cache") == 1)
        assert picker.decision("cold-0")["cache_wait_s"] > 0
        assert "cache_wait_s" not in picker.decision("short")
    assert {each.admission_wait_s for each in LogReader(picker.log_dir).snapshots()} == {600}
