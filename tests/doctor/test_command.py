"""`picker doctor`, as a child process, on simulated pods."""

import json
import re
import ssl
import subprocess
import sys
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.stack import free_ports
from picker.doctor.tokens import first_difference
from tests.doctor.edited_pod import EditedPod, replacing
from tests.e2e.envoy.test_tls import certificate
from tests.support.background import MirrorPod, endpoints, in_background
from tests.support.chats import CHAT, pod
from tests.support.real_parts.control_plane import ControlPlane

KEY = "marker-api-key"


def doctor(*flags):
    command = [sys.executable, "-m", "picker", "doctor", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def diagnose(*flags):
    run = doctor("--json", *flags)
    report = json.loads(run.stdout)
    assert run.returncode == (0 if report["ok"] else 1), run.stderr
    assert report["ok"] == (report["findings"] == [])
    return report


def about(each, entries):
    return [entry for entry in entries if entry["endpoint"] == each.endpoint]


def checks(entries):
    return [entry["check"] for entry in entries]


def wrong_fourth_token(path, body):
    if path != f"{CHAT}/render":
        return body
    fields = json.loads(body)
    fields["token_ids"][3] = 99_999
    return json.dumps(fields).encode()


def reporting(cached_tokens):
    return lambda _, body: re.sub(
        rb'"cached_tokens":\d+', b'"cached_tokens":%d' % cached_tokens, body
    )


class Nothing:
    def __init__(self):
        self.endpoint = f"127.0.0.1:{free_ports(1)[0]}"

    async def start(self):
        pass

    stop = start


# What is wrong with a pod: how to make one, a fault to switch on, the finding, and its fix.
PROBLEMS = {
    "down": (Nothing, {}, "unreachable", "--port"),
    "not vLLM": (MirrorPod, {}, "unreachable", "--port"),
    "hangs": (pod, {"metrics": "hang", "models": "hang"}, "unreachable", "stall"),
    "wants a key": (lambda: pod(api_key=KEY), {}, "no_models", "--pod-api-key-file"),
    "fails requests": (pod, {"requests": "fail"}, "failed_request", "log"),
    "hangs on requests": (pod, {"requests": "hang"}, "failed_request", "--timeout"),
    "metrics fail": (pod, {"metrics": "fail"}, "stale_metrics", "--port"),
    "no usage gauge": (lambda: pod(kv_usage_metrics=()), {}, "missing_metrics", "log-stats"),
    "caching off": (
        lambda: EditedPod(reply=replacing(b'caching="True"', b'caching="False"')),
        {},
        "prefix_caching_off",
        "--enable-prefix-caching",
    ),
    "events off": (lambda: pod(events=False), {}, "no_events", "--kv-events-config"),
    "event port shut": (pod, {"events": "cut"}, "no_events", "--kv-events-port"),
    "events never sent": (pod, {"events": "lose"}, "silent_events", "--kv-events-config"),
    "events garbled": (pod, {"events": "corrupt"}, "lost_events", "--kv-events-config"),
    "a proxy adds a salt": (
        lambda: EditedPod(request=replacing(b'{"model"', b'{"cache_salt":"s","model"')),
        {},
        "unmatched_events",
        "cache_salt",
    ),
    "another template": (
        lambda: EditedPod(reply=wrong_fourth_token),
        {},
        "tokens_differ",
        "--chat-template",
    ),
    "no details": (
        lambda: pod(token_details=False),
        {},
        "no_cached_tokens",
        "--enable-prompt-tokens-details",
    ),
    "never hits": (lambda: EditedPod(reply=reporting(0)), {}, "no_hit", "--enable-prefix-caching"),
}
ADVICE = {
    "usage if asked": (pod, {}, "no_stream_usage", "--enable-force-include-usage"),
    "no replay": (lambda: pod(replay_batches=0), {}, "no_replay", "replay_endpoint"),
    "old metrics": (
        lambda: EditedPod(reply=replacing(b"prefill_kv_computed", b"other")),
        {},
        "few_metrics",
        "0.20",
    ),
    "hits less": (lambda: EditedPod(reply=reporting(16)), {}, "partial_hit", "--speculative"),
    "will not tokenise": (pod, {"tokenize": "fail"}, "unchecked_tokens", "/tokenize"),
}


@pytest.fixture(scope="module")
def sick_pool(tokenizer):
    cases = PROBLEMS | ADVICE
    pods = {name: make() for name, (make, *_) in cases.items()}

    async def switch_faults_on():
        for name, (_, faults, *_) in cases.items():
            if faults:
                pods[name].switch(**faults)

    with in_background(*pods.values()) as run:
        run(switch_faults_on())
        flags = ["--endpoints", endpoints(pods.values()), "--tokenizer", tokenizer]
        return pods, diagnose(*flags, "--timeout", 8)


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_fault_is_one_problem_with_its_fix(sick_pool, name):
    pods, report = sick_pool
    *_, check, fix = PROBLEMS[name]

    findings = about(pods[name], report["findings"])

    assert checks(findings) == [check]
    assert fix in findings[0]["fix"]


@pytest.mark.parametrize("name", ADVICE)
def test_a_gap_that_routing_survives_is_only_advice(sick_pool, name):
    pods, report = sick_pool
    *_, check, fix = ADVICE[name]

    fixes = {each["check"]: each["fix"] for each in about(pods[name], report["advice"])}

    assert about(pods[name], report["findings"]) == []
    assert fix in fixes[check]


def test_the_first_token_that_differs_is_named(sick_pool):
    pods, report = sick_pool
    [finding] = about(pods["another template"], report["findings"])

    assert re.search(r"token 3 of our chat probe is 99999 where we have \d+", finding["problem"])


def test_a_healthy_pool_passes_and_a_hit_is_proven(tokenizer, tmp_path):
    pods = [
        pod(api_key=KEY, force_usage=True),
        pod(api_key=KEY, force_usage=True, block_size=128, byte_hashes=True, release="0.23.0"),
        pod(api_key=KEY, force_usage=True, host="::1", model="other"),
    ]
    (tmp_path / "key").write_text(KEY)
    config = tmp_path / "picker.yaml"
    with in_background(*pods):
        config.write_text(
            f"endpoints: '{endpoints(pods)}'\ntokenizer: {tokenizer}\n"
            f"pod-api-key-file: {tmp_path / 'key'}\nlisten: 127.0.0.1:1\n"
        )
        report = diagnose("--config", config)

    assert (report["findings"], report["advice"]) == ([], [])
    assert [each["block_size"] for each in report["pods"]] == [16, 128, 16]
    for facts in report["pods"]:
        assert (facts["events"], facts["tokens"]["state"]) == ("arriving", "equal")
        assert (facts["stream_usage"], facts["missing_metrics"]) == ("always", [])
    hit = report["hit"]
    assert hit["indexed"]
    assert hit["cached_tokens"] == hit["predicted_tokens"] > hit["prompt_tokens"] / 2
    assert KEY not in json.dumps(report)


def test_a_hundred_pods_fit_one_table_and_share_their_findings():
    pods = [pod(token_details=number < 90) for number in range(100)]
    with in_background(*pods):
        run = doctor("--endpoints", endpoints(pods), "--timeout", 120)

    lines = run.stdout.splitlines()
    assert run.returncode == 1
    assert [line.split()[0] for line in lines[1:101]] == [p.endpoint for p in pods[90:] + pods[:90]]
    assert max(map(len, lines[:101])) <= 80
    assert run.stdout.count("--enable-prompt-tokens-details") == 1
    assert "Hit proven" in lines[-2]
    assert lines[-1] == "Pods without a problem: 90 of 100."


def test_without_a_local_tokenizer_pods_are_compared_with_each_other():
    odd, mute, *usual = pods = [EditedPod(reply=wrong_fourth_token), pod(), pod(), pod()]
    with in_background(*pods):
        mute.switch(tokenize="fail")
        report = diagnose("--endpoints", endpoints(pods))

    found = [(each["endpoint"], each["check"]) for each in report["findings"]]
    assert found == [(odd.endpoint, "tokens_differ"), (mute.endpoint, "no_tokens")]
    assert "pods_tokenise" in checks(about(usual[0], report["advice"]))
    assert report["hit"]["endpoint"] in {each.endpoint for each in usual}


def test_a_wrong_tokenizer_flag_is_a_problem(tokenizer, tmp_path):
    for file in tokenizer.iterdir():
        (tmp_path / file.name).write_text(file.read_text().replace("assistant", "robot"))
    with in_background(only := pod()):
        report = diagnose("--endpoints", only.endpoint, "--tokenizer", tmp_path)

    assert checks(report["findings"]) == ["tokens_differ"]
    assert "Give the picker --tokenizer" in report["findings"][0]["fix"]
    assert report["hit"]["cached_tokens"] > 0


def test_pods_that_dial_us_are_heard_unless_they_dial_elsewhere():
    ours, other = free_ports(2)
    pods = [pod(events_to=f"tcp://127.0.0.1:{port}") for port in (ours, other)]
    with in_background(*pods):
        report = diagnose("--endpoints", endpoints(pods), "--kv-events-bind", f"127.0.0.1:{ours}")

    found = [(each["endpoint"], each["check"]) for each in report["findings"]]
    assert found == [(pods[1].endpoint, "silent_events")]
    assert report["hit"]["endpoint"] == pods[0].endpoint


def test_each_rank_behind_a_port_is_tried():
    with in_background(only := pod(ranks=2)):
        report = diagnose("--endpoints", only.endpoint)

    assert report["ok"]
    assert [each["endpoint"] for each in report["pods"]] == [only.endpoint, f"{only.endpoint}#1"]
    assert all(each["hit"]["indexed"] and each["hit"]["cached_tokens"] for each in report["pods"])


def test_an_event_port_that_overflows_with_the_rank_is_named():
    with in_background(only := pod(first_rank=1)):
        report = diagnose("--endpoints", only.endpoint, "--kv-events-port", 65535)

    [finding] = report["findings"]
    assert "past 65535 once its rank is added" in finding["problem"]
    assert "Lower --kv-events-port" in finding["fix"]


def test_https_pods_pass_and_the_others_are_told_apart(tmp_path):
    authority = certificate(tmp_path, "ca")

    def signed_by(name, signer):
        identity = certificate(tmp_path, name, signer)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
        return EditedPod(ssl_context=context)

    pods = [signed_by("good", authority), signed_by("stranger", None), pod()]
    with in_background(*pods):
        report = diagnose("--endpoints", endpoints(pods), "--pod-ca-file", authority / "tls.crt")

    assert [(each["endpoint"], each["problem"]) for each in report["findings"]] == [
        (pods[1].endpoint, "It has a TLS certificate that we do not trust."),
        (pods[2].endpoint, "It speaks no TLS."),
    ]
    assert report["hit"]["endpoint"] == pods[0].endpoint


def test_a_pool_on_kubernetes_is_found_or_said_to_be_empty(tmp_path):
    with in_background(only := pod()), ControlPlane(tmp_path) as plane:
        namespace = plane.namespace()
        namespace.add_pod("vllm-0", only.settings.host)
        flags = ["--kubeconfig", plane.kubeconfig, "--pool-namespace", namespace.name]
        flags += ["--endpoint-target-ports", only.port, "--endpoint-selector"]
        found, empty = diagnose(*flags, "app=vllm"), diagnose(*flags, "app=none")
    gone = diagnose(*flags, "app=vllm", "--timeout", 1)

    assert (found["ok"], found["hit"]["endpoint"]) == (True, only.endpoint)
    assert checks(empty["findings"]) == ["empty_pool"]
    assert checks(gone["findings"]) == ["stale_pool"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "no pool given"), (("--endpoints", "127.0.0.1:1", "--timeout", "0"), "--timeout")],
)
def test_wrong_usage_is_one_line(flags, cause):
    run = doctor("--json", *flags)

    assert (run.returncode, run.stdout) == (2, "")
    [line] = run.stderr.splitlines()
    assert cause in line


@settings(derandomize=True)
@given(*[st.lists(st.integers(0, 2), max_size=5)] * 2)
def test_the_difference_follows_the_longest_common_start(ours, theirs):
    found = first_difference([("chat", array("I", ours).tobytes(), array("I", theirs).tobytes())])

    assert (found is None) == (ours == theirs)
    if found:
        assert ours[: found.position] == theirs[: found.position]
        assert found.ours == [*ours, None][found.position]
        assert found.ours != found.theirs == [*theirs, None][found.position]
