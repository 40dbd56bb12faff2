"""Admission by working set, and pacing, through real Envoy on a simulated pod."""

import http.client
import json
from contextlib import ExitStack, contextmanager

from picker.records import LogReader
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


@contextmanager
def served(engine, folder, *flags):
    """The picker in front of the pod, and a way to send it a request without waiting."""

    def ask(name, length, **fields):
        connection = http.client.HTTPConnection("127.0.0.1", picker.port, timeout=120)
        connections.callback(connection.close)
        body = json.dumps(chat(words(name, length), **fields))
        connection.request("POST", CHAT, body, {"x-request-id": name})
        return connection

    with (
        in_background(engine),
        PickerProcess(folder, "--endpoints", engine.endpoint, *flags) as picker,
        ExitStack() as connections,
    ):
        yield picker, ask


def test_a_cold_conversation_waits_for_room_and_a_short_prompt_does_not(tokenizer, tmp_path):
    """There are two workers, and each sees half of the traffic."""
    engine = pod(time_scale=1, chunk_tokens=20, cache_tokens=20_000)
    flags = "--tokenizer", tokenizer, "--workers", 2, "--admission-wait", "10m"
    with served(engine, tmp_path, *flags) as (picker, ask):
        wait_until(lambda: picker.metric("picker_pod_cache_tokens") == 20_000)
        running = ask("running", 12_000, stream=True, max_tokens=4000)
        stream = running.getresponse()
        assert stream.status == 200
        cold = [ask(f"cold-{n}", 9000) for n in range(4)]
        wait_until(lambda: picker.metric("picker_queue_size") == 4)
        assert ask("short", 50).getresponse().status == 200

        for connection in cold[1:]:
            connection.close()
        wait_until(lambda: picker.metric("picker_queue_size") == 1)
        stream.close()
        running.close()

        assert cold[0].getresponse().status == 200
        wait_until(lambda: picker.metric("picker_held_total", reason="cache") == 1)
        assert picker.decision("cold-0")["cache_wait_s"] > 0
        assert "cache_wait_s" not in picker.decision("short")
    assert {each.admission_wait_s for each in LogReader(picker.log_dir).snapshots()} == {600}


def test_a_long_prefill_waits_while_the_streams_on_its_pod_could_not_bear_it(tokenizer, tmp_path):
    """The streams are so little ahead of the target that only their end frees the request."""
    engine = pod(time_scale=1, chunk_tokens=20)
    flags = "--tokenizer", tokenizer, "--ttft-slo", "10m", "--tpot-slo", "22ms"
    with served(engine, tmp_path, *flags) as (picker, ask):
        wait_until(lambda: picker.metric("picker_pod_cache_tokens"))
        running = [ask(f"stream-{n}", 20, stream=True, max_tokens=20_000) for n in range(8)]
        streams = [each.getresponse() for each in running]
        for _ in range(10):  # Events of 20 tokens, and the blank line after each.
            streams[-1].readline()
        # The picker learns the pod's pace when a request starts, from the last scrape before it.
        running.append(ask("one more", 20, stream=True, max_tokens=20_000))
        wait_until(lambda: picker.metric("picker_pod_requests_running") == len(running))
        assert ask("short", 20).getresponse().status == 200

        long = ask("long", 120_000, stream=True)
        wait_until(lambda: picker.metric("picker_queue_size") == 1)
        assert ask("shorter", 10).getresponse().status == 200
        assert picker.metric("picker_queue_size") == 1

        for each in (*streams, *running):
            each.close()
        with long.getresponse() as response:
            assert response.status == 200
        long.close()
        assert picker.metric("picker_held_total", reason="pacing") == 1
        assert picker.decision("long")["paced_s"] > 0
        assert "paced_s" not in picker.decision("shorter")
