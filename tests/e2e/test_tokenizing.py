"""A pool whose tokens the picker can get only from the pods."""

import json
import time

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import send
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
