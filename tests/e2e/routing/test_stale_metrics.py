"""Routing through real Envoy while the pods' metrics hang."""

from collections import Counter
from contextlib import ExitStack

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


def test_pods_whose_metrics_hang_are_balanced_by_our_own_counts(tokenizer, tmp_path):
    pods = [pod(time_scale=1) for _ in range(4)]

    async def hang(*some):
        for each in some:
            each.switch(metrics="hang")

    def ages():
        name = "picker_pod_metrics_age_seconds"
        return [picker.metric(name, endpoint=each.endpoint) for each in pods]

    def only_the_first_is_stale():
        first, *others = ages()
        return first > 2 > max(others)

    with ExitStack() as stack:
        run = stack.enter_context(in_background(*pods))
        flags = ("--endpoints", endpoints(pods), "--tokenizer", tokenizer)
        picker = stack.enter_context(PickerProcess(tmp_path, *flags))
        run(hang(pods[0]))
        wait_until(only_the_first_is_stale)
        run(hang(*pods[1:]))
        wait_until(lambda: min(ages()) > 2)
        _, record = routed(picker, CHAT, chat("hello"))
        assert record["status"] == 200
        assert min(each["metrics_age_s"] for each in record["candidates"]) > 2

        shares = Counter()
        for seed in range(12):
            body = chat(words(str(seed), 200), stream=True, max_tokens=4000)
            response = stack.enter_context(send(picker.port, CHAT, body))
            assert response.readline().startswith(b"data:")
            shares[response.headers["x-simulated-pod"]] += 1

        assert len(shares) == 4
        assert max(shares.values()) <= 5
