"""The admission queue through real Envoy: an empty pool, then an overloaded one."""

import contextlib
import http.client
import json

import pytest

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

REASON = "x-llm-d-request-dropped-reason"
QUEUE_SIZE = 4


class Pool:
    def __init__(self, folder, pods):
        self.pods, self.picker = pods, None
        self.endpoints_file, self.config = folder / "endpoints", folder / "config.yaml"
        self.endpoints_file.write_text("# none\n")
        self.config.write_text("queue-timeout: 600\n")

    def scale(self, pods):
        self.endpoints_file.write_text("# pods\n" + "".join(f"{p.endpoint}\n" for p in pods))
        wait_until(
            lambda: self.picker.admin("/metrics")[1].count("\npicker_pod_sick{") == len(pods)
        )

    @contextlib.contextmanager
    def impatient(self):
        self._configure("queue-timeout: 0.2\n")
        try:
            yield
        finally:
            self._configure("queue-timeout: 600\n")

    def _configure(self, text):
        reloads = self.picker.output().count("config reloaded")
        self.config.write_text(text)
        wait_until(lambda: self.picker.output().count("config reloaded") > reloads)

    def ask(self, name, objective="usual", tenant="any", **fields):
        """Returns the connection, whose response may be long in coming."""
        connection = http.client.HTTPConnection("127.0.0.1", self.picker.port, timeout=120)
        headers = {
            "x-request-id": name,
            "x-llm-d-inference-objective": objective,
            "x-llm-d-inference-fairness-id": tenant,
        }
        connection.request("POST", CHAT, json.dumps(chat(words(name, 50), **fields)), headers)
        return connection

    def hold(self, name, *who):
        held = self.held()
        connection = self.ask(name, *who)
        wait_until(lambda: self.held() == held + 1)
        return connection

    def held(self):
        return self.picker.metric("picker_queue_size")

    def occupy(self, name):
        """Fills a pod, which takes one request at a time, until the response is closed."""
        connection = self.ask(name, stream=True, max_tokens=100_000)
        assert connection.getresponse().status == 200
        return connection


@pytest.fixture(scope="module")
def pool(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flow")
    pool = Pool(folder, [pod(time_scale=1, chunk_tokens=20) for _ in range(2)])
    flags = [
        *("--endpoints-file", pool.endpoints_file, "--config", pool.config),
        *("--tokenizer", tokenizer, "--overload-threshold", 1, "--queue-budget", 1),
        *("--queue-size", QUEUE_SIZE, "--priorities", "batch=-1,interactive=1"),
        *("--trust-client-headers", "--isolate-tenants"),
    ]
    with in_background(*pool.pods), PickerProcess(folder, *flags) as pool.picker:
        yield pool


@pytest.fixture
def overloaded(pool, request):
    pool.scale(pool.pods)
    streams = [pool.occupy(f"{request.node.name}-{n}") for n in range(2)]
    yield streams
    for stream in streams:
        stream.close()
    wait_until(lambda: pool.held() == pool.picker.metric("picker_requests_in_flight") == 0)


def refusal(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert int(response.headers["retry-after"]) >= 1
        assert json.load(response)["error"]["message"]
        return response.status, response.headers[REASON]


def status(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.read()
        return response.status


def test_an_empty_pool_holds_a_request_until_a_pod_comes_or_its_time_is_up(pool):
    pool.scale([])
    with pool.impatient():
        assert refusal(pool.ask("too-early")) == (503, "rejected-no-endpoints")
    waiting = pool.hold("from-zero")

    pool.scale(pool.pods)

    assert status(waiting) == 200
    assert pool.picker.decision("from-zero")["queued_s"] > 0


def test_batch_is_shed_first_and_the_rest_go_by_priority_then_by_tenant(pool, overloaded):
    batch = pool.hold("batch", "batch")
    held = {f"flood-{n}": pool.hold(f"flood-{n}", "usual", "flood") for n in range(3)}

    held["modest"] = pool.ask("modest", "usual", "modest")
    assert refusal(batch) == (429, "rejected-saturated")
    held["urgent"] = pool.ask("urgent", "interactive")
    assert refusal(held.pop("flood-2")) == (429, "rejected-saturated")
    overloaded[0].close()

    assert [status(connection) for connection in held.values()] == [200] * QUEUE_SIZE
    records = sorted(map(pool.picker.decision, held), key=lambda r: r["time"] + r["duration_s"])
    order = [record["request_id"] for record in records]
    assert (order[0], order[-1]) == ("urgent", "flood-1")
    shed = pool.picker.decision("batch")
    assert (shed["priority"], shed["refusal"], shed["endpoint"]) == (-1, "queue_full", None)
    assert pool.picker.metric("picker_shed_total", reason="queue_full") == 2


def test_a_wait_is_bounded_and_a_health_check_has_none(pool, overloaded):
    with send(pool.picker.port, "/v1/models") as response:
        assert response.status == 200
    with pool.impatient():
        assert refusal(pool.ask("late")) == (429, "rejected-ttl-expired")

    assert pool.picker.decision("late")["queued_s"] >= 0.2


def test_an_abandoned_request_is_never_sent(pool, overloaded):
    gone, kept = pool.hold("gone"), pool.hold("kept")

    gone.close()
    wait_until(lambda: pool.held() == 1)
    overloaded[0].close()

    assert status(kept) == 200
    record = pool.picker.decision("gone")
    assert (record["reason"], record["endpoint"], record["status"]) == ("cancelled", None, None)


def test_tenants_do_not_hit_each_others_cache(pool):
    pool.scale(pool.pods[:1])
    body = chat(words("the same for all", 200))

    hits = [
        routed(pool.picker, CHAT, body, {"x-llm-d-inference-fairness-id": tenant})[1][
            "cached_tokens"
        ]
        for tenant in ("a", "b", "a")
    ]

    assert hits[:2] == [0, 0]
    assert hits[2] > 150
