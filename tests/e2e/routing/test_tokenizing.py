"""Tokenising in a running picker: by the pods alone, and of prompts that no pod could accept."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

KEY = "key-marker"


def test_a_tokeniser_that_hangs_and_then_refuses_fails_no_request_and_recovers(tmp_path):
    only, key_file, statuses = pod(api_key=KEY), tmp_path / "key", []
    key_file.write_text(KEY)

    def send_until(metric, **labels):
        before = picker.metric(metric, **labels)

        def is_counted():
            for _ in range(4):
                headers = {"authorization": f"Bearer {KEY}"}
                statuses.append(send(picker.port, CHAT, chat(words("shared")), headers).status)
                time.sleep(0.05)
            return picker.metric(metric, **labels) > before

        wait_until(is_counted)

    def switch(fault):
        send(int(only.endpoint.rpartition(":")[2]), "/simulated/faults", {"tokenize": fault}).read()

    with (
        in_background(only),
        PickerProcess(
            tmp_path, "--endpoints", only.endpoint, "--pod-api-key-file", key_file
        ) as picker,
    ):
        send_until("picker_token_source_total", source="pod")
        switch("hang")
        send_until("picker_token_fallbacks_total", cause="pod_timeout")
        assert picker.metric("picker_models", source="text") == 1
        switch("refuse")
        send_until("picker_token_fallbacks_total", cause="pod_denied")
        switch("ok")
        send_until("picker_token_source_total", source="pod")
        records = picker.decisions(len(statuses))

    assert set(statuses) == {200}
    by_text = [each for each in records if each["token_source"] == "text"]
    assert by_text[-1]["predicted_cached_tokens"] > 0
    assert KEY not in picker.output() + json.dumps(records)


def test_three_huge_prompts_take_little_memory_and_reach_the_pod(tmp_path, tokenizer):
    only = pod()
    # The emoji would make the text take four bytes a character, were it decoded.
    huge = json.dumps(chat("🙂" + "a word, " * (63 << 17))).encode()
    with (
        in_background(only),
        PickerProcess(tmp_path, "--endpoints", only.endpoint, "--tokenizer", tokenizer) as picker,
        ThreadPoolExecutor(3) as clients,
    ):
        wait_until(lambda: picker.metric("picker_models", source="local"))
        answers = [clients.submit(routed, picker, CHAT, huge) for _ in range(3)]
        _, small = routed(picker, CHAT, chat(words("small")))
        for answer, record in (each.result() for each in answers):
            assert b"maximum context length" in answer
            assert (record["model"], record["token_source"]) == ("simulated", None)
        status = Path(f"/proc/{picker.picking_pid}/status").read_text()
    assert (small["status"], small["token_source"]) == (200, "local")
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 1 << 20
