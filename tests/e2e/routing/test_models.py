"""One address in front of several models, through real Envoy."""

import contextlib
import json
import signal

import pytest

from tests.support.background import endpoints, in_background
from tests.support.envoy import gateway_config, running_envoy
from tests.support.http import routed, send
from tests.support.moody_pod import MoodyPod
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

PATH = "/v1/completions"
KEY = {"authorization": "Bearer key"}
AWAKE = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} %d\nvllm:num_requests_running 0\n'


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    pods = [MoodyPod("key", ["org/alpha"], length) for length in (100, 1000, 1000)]
    pods.append(MoodyPod("key", ["beta"]))
    (folder / "key").write_text("key")
    flags = ["--endpoints-file", folder / "pool", "--pod-api-key-file", folder / "key"]
    with in_background(*pods):
        (folder / "pool").write_text(endpoints(pods))
        with PickerProcess(folder, *flags, "--debug-headers") as picker:
            yield picker, pods, folder / "pool"


def ask(picker, body, path=PATH, headers=None):
    with send(picker.port, path, body, KEY | (headers or {})) as response:
        response.read()
        return response


def servers(picker, body, times=12, **options):
    return {ask(picker, body, **options).headers["x-pod"] for _ in range(times)}


@contextlib.contextmanager
def stopped(picker):
    picker.signal_picking(signal.SIGSTOP)
    try:
        yield
    finally:
        picker.signal_picking(signal.SIGCONT)
        for _ in range(20):
            wait_until(lambda: ask(picker, {"model": "org/alpha"}).headers["x-picker-id"])


def test_the_models_are_those_of_all_pods_for_whoever_has_their_key(fleet):
    picker, *_ = fleet
    page, record = routed(picker, "/v1/models", None, KEY)

    assert sorted(each["id"] for each in json.loads(page)["data"]) == ["beta", "org/alpha"]
    assert record["reason"] == "answered"
    assert json.loads(routed(picker, "/v1/models/org/alpha", None, KEY)[0])["id"] == "org/alpha"
    assert ask(picker, None, "/v1/models/gamma").status == 404
    assert send(picker.port, "/v1/models").status == 401


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat/completions/batch", "/inference/v1/generate", "/cohere/v2/chat"),
        *("/v1/embeddings", "/score", "/invocations", "/generative_scoring"),
    ],
)
def test_every_inference_route_reaches_a_pod_that_has_the_model(fleet, path):
    picker, pods, _ = fleet

    assert servers(picker, {"model": "beta"}, 6, path=path) == {pods[3].endpoint}


def test_without_the_picker_a_request_still_finds_its_model(fleet):
    picker, pods, _ = fleet
    with stopped(picker):
        assert servers(picker, {"model": "beta"}) == {pods[3].endpoint}


def test_a_model_that_has_gone_is_503_and_one_that_never_was_is_404(fleet):
    picker, pods, pool = fleet
    ask(picker, {"model": "beta"})
    pool.write_text(endpoints(pods[:3]))
    try:
        wait_until(lambda: picker.metric("picker_pods") == 3)
        gone = ask(picker, {"model": "beta"})

        assert (gone.status, gone.headers["retry-after"]) == (503, "1")
        assert ask(picker, {"model": "gamma"}).status == 404
        assert picker.metric("picker_model_pods", model="org/alpha") == 3
        assert 'picker_model_pods{model="beta"} 0' in picker.admin("/metrics")[1]
        assert picker.metric("picker_model_requests_total", model="beta") >= 2
        assert "gamma" not in picker.admin("/metrics")[1]
    finally:
        pool.write_text(endpoints(pods))
        wait_until(lambda: ask(picker, {"model": "beta"}).status == 200)


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(200, 1), (50, 60), (5000, 1)])
def test_a_pod_that_is_too_short_for_a_request_is_left_out(fleet, prompt_tokens, max_tokens):
    picker, pods, _ = fleet
    bodies = [
        {"model": "org/alpha", "prompt": [n] * prompt_tokens, "max_tokens": max_tokens}
        for n in range(12)
    ]

    assert {ask(picker, each).headers["x-pod"] for each in bodies} == {
        p.endpoint for p in pods[1:3]
    }


@pytest.mark.parametrize(
    ("path", "fields"),
    [(PATH, {"prompt": ["q", "word " * 300]}), ("/v1/embeddings", {"input": "word " * 300})],
    ids=["in a batch", "unread"],
)
def test_a_prompt_that_we_do_not_count_is_judged_by_its_size(fleet, path, fields):
    picker, pods, _ = fleet

    assert pods[0].endpoint not in servers(picker, {"model": "org/alpha"} | fields, path=path)


def test_workers_agree_on_sessions_and_gone_models(tmp_path):
    pods, pool = (
        [MoodyPod(models=[name]) for name in ("alpha", "alpha", "alpha", "beta")],
        tmp_path / "pool",
    )
    with in_background(*pods):
        pool.write_text(endpoints(pods))
        with PickerProcess(tmp_path, "--endpoints-file", pool, "--workers", 2) as picker:
            for number in range(5):
                session = {"x-session-id": str(number)}
                home = routed(picker, PATH, {"model": "alpha", "prompt": [number] * 99}, session)[1]
                assert servers(picker, {"model": "alpha"}, 4, headers=session) == {home["endpoint"]}

            pool.write_text(endpoints(pods[:3]))
            wait_until(lambda: picker.metric("picker_pods") == 3)
            picker.signal_picking(signal.SIGKILL)
            wait_until(lambda: picker.metric("picker_worker_restarts_total"))
            wait_until(lambda: picker.metric("picker_workers") == 2)
            sent = picker.metric("picker_decisions_total", reason="rejected")
            assert {ask(picker, {"model": "beta"}).status for _ in range(30)} == {503}
            assert picker.metric("picker_decisions_total", reason="rejected") == sent + 30


def test_a_sleeping_pod_is_left_out_until_it_wakes(fleet):
    picker, pods, _ = fleet
    body, alpha = {"model": "org/alpha"}, {pod.endpoint for pod in pods[:3]}
    pods[1].metrics = pods[3].metrics = AWAKE % 0
    try:
        wait_until(lambda: ask(picker, {"model": "beta"}).status == 503)
        wait_until(lambda: servers(picker, body) == alpha - {pods[1].endpoint})
        with stopped(picker):
            assert pods[1].endpoint not in servers(picker, body, 20)
    finally:
        pods[1].metrics = pods[3].metrics = AWAKE % 1
        wait_until(lambda: ask(picker, {"model": "beta"}).status == 200)
    wait_until(lambda: servers(picker, body) == alpha)


def test_a_conversation_that_cannot_be_read_stays_on_its_pod(fleet):
    picker, *_ = fleet
    unread = {"model": "org/alpha"}
    homes = [servers(picker, unread, 4, headers={"x-session-id": str(n)}) for n in range(20)]
    by_key = servers(picker, unread | {"prompt_cache_key": "a"})

    assert {len(each) for each in [*homes, by_key]} == {1}
    assert len(set().union(*homes)) > 1
    assert (
        ask(picker, unread, headers={"x-session-id": "0"}).headers["x-picker-reason"] == "session"
    )


def test_where_the_prompt_can_be_read_its_prefix_decides_and_the_session_follows(fleet):
    picker, *_ = fleet
    body = {"model": "org/alpha", "prompt": list(range(500))}
    home = ask(picker, body).headers["x-pod"]
    for number in range(8):
        session = {"x-session-id": f"read {number}"}
        assert ask(picker, body, headers=session).headers["x-pod"] == home
        picker.metric("picker_pods")  # By now its report has come.
        assert ask(picker, {"model": "org/alpha"}, headers=session).headers["x-pod"] == home


@pytest.mark.parametrize("under_a_gateway", [False, True])
def test_debug_headers_say_what_the_record_says(fleet, under_a_gateway):
    picker, *_ = fleet
    body, name = {"model": "beta", "prompt": list(range(64))}, f"debug {under_a_gateway}"
    with contextlib.ExitStack() as stack:
        gateway = under_a_gateway and running_envoy(gateway_config(picker.grpc_port))
        port = stack.enter_context(gateway) if gateway else picker.port
        send(port, PATH, body, KEY).read()
        with send(port, PATH, body, KEY | {"x-request-id": name}) as response:
            response.read()
        record = picker.decision(name)

    fields = ("id", "endpoint", "reason", "predicted_cached_tokens")
    told = [response.headers["x-picker-" + field.replace("_", "-")] for field in fields]
    assert told == [str(record[field]) for field in fields]
