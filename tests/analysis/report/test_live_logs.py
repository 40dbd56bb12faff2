"""Causes that only the whole server can plant: real Envoy and the picker, with simulated pods."""

import asyncio
import json
import shutil

from loadgen.client import ClientSettings, play
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import running_pods
from picker.analysis.report.build import build_report
from picker.analysis.report.options import Options
from tests.analysis.report.logs import causes, traffic
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

REQUESTS = traffic(prefixes=4, shared=600, tail=40, output=4, requests=40, rps=20).requests


def live_report(folder, pod_flags=(), spoil_tokenizer=lambda folder: None):
    with running_pods(folder, 2, ["--time-scale=20", *pod_flags]) as pods:
        tokenizer = shutil.copytree(pods.tokenizer_dir, folder / "ours")
        spoil_tokenizer(tokenizer)
        pool = ("--endpoints", ",".join(pods.endpoints), "--tokenizer", tokenizer)
        with PickerProcess(folder / "picker", *pool) as picker:
            client = ClientSettings(model=DEFAULT_MODEL, api="chat")
            results = asyncio.run(play(picker.url, REQUESTS, client))
            assert not any(result.error for result in results)
            picker.decisions(at_least=len(REQUESTS))
            # The snapshot at shutdown then shows that the pods have worked.
            scraped = {"name": "picker_pod_metrics_age_seconds"}
            wait_until(lambda: picker.metric(**scraped) < 0.2)
    return build_report([picker.log_dir], Options(replay_requests=0))


def test_healthy_stack_has_no_finding(tmp_path):
    report = live_report(tmp_path)
    assert report.findings == []
    assert report.hit_rate.measured > 0.6


def test_events_off_is_named(tmp_path):
    assert causes(live_report(tmp_path, ["--no-events"])) == {"events_off"}


def test_wrong_chat_template_is_named(tmp_path):
    def spoil(folder):
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {"chat_template": "Hello. " + config["chat_template"]}))

    assert "wrong_chat_template" in causes(live_report(tmp_path, spoil_tokenizer=spoil))
