"""Whole pickers behind real Envoys, with each chat's turns sprayed across them."""

import json
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.background import endpoints, in_background
from tests.support.chats import BASE, CHAT, chat, pod, words
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until

CHATS, TURNS = 8, 6


@pytest.fixture(scope="module")
def pods():
    """With no events, all that a replica can know of the others' turns is what they tell it."""
    pods = [pod(events=False, time_scale=50) for _ in range(4)]
    with in_background(*pods):
        yield pods


def play(name, replicas, before_turn=lambda turn: None):
    """Returns the hit rate, and the busiest pod's share of the requests."""
    histories, totals, served = [[] for _ in range(CHATS)], Counter(), Counter()
    for turn in range(TURNS):
        before_turn(turn)
        for number, messages in enumerate(histories):
            messages.append({"role": "user", "content": words(f"{name} {number} {turn}", 400)})
            replica = replicas[(number + turn) % len(replicas)]
            with send(replica.port, CHAT, {**BASE, "messages": messages}) as response:
                assert response.status == 200
                answer = json.load(response)
            messages.append(answer["choices"][0]["message"])
            usage = answer["usage"]
            totals.update(all=usage["prompt_tokens"], **usage["prompt_tokens_details"] or {})
            served[response.headers["x-simulated-pod"]] += 1
    return totals["cached_tokens"] / totals["all"], max(served.values()) / served.total()


def test_three_replicas_route_like_one_through_a_crash_and_make_one_report(
    pods, tokenizer, tmp_path
):
    ports = free_ports(3)
    flags = ["--endpoints", endpoints(pods), "--tokenizer", tokenizer]
    flags += ["--secret-file", tmp_path / "secret"]
    flags += ["--peers", ",".join(f"127.0.0.1:{port}" for port in ports)]
    replicas = [PickerProcess(tmp_path / str(port), *flags, "--peer-port", port) for port in ports]
    with ExitStack() as running:
        first = running.enter_context(replicas[0])
        hit_rate_of_one, busiest_of_one = play("one", [first])
        for replica in replicas[1:]:
            running.enter_context(replica)
            assert replica.metric("picker_peer_inherited_pods") == len(pods)
        wait_until(lambda: [each.metric("picker_peers") for each in replicas] == [2, 2, 2])
        assert json.loads(first.admin("/status.json")[1])["picker"]["peers"] == ["127.0.0.1"] * 2
        alive = list(replicas)

        def crash_half_way(turn):
            if turn != TURNS // 2:
                return
            first.decisions(at_least=CHATS * (TURNS + 1))
            stream = send(first.port, CHAT, chat("Go on.", stream=True, max_tokens=100_000))
            running.enter_context(stream)
            wait_until(lambda: replicas[1].metric("picker_peer_requests_in_flight") == 1)
            assert replicas[1].metric("picker_requests_in_flight") == 0
            alive.pop(0).process.kill()
            wait_until(lambda: replicas[1].metric("picker_peer_requests_in_flight") == 0)

        hit_rate, busiest = play("three", alive, crash_half_way)

        assert hit_rate_of_one > 0.6
        assert hit_rate >= hit_rate_of_one - 0.01
        assert busiest <= busiest_of_one + 1 / CHATS
        assert [each.metric("picker_peers") for each in alive] == [1, 1]
        wait_until(lambda: sum(len(each.decisions()) for each in replicas) == 2 * CHATS * TURNS)

    command = [sys.executable, "-m", "picker", "report", "--json"]
    command += [each.log_dir for each in replicas]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["requests"], report["skipped_lines"]) == (2 * CHATS * TURNS, 0)
    assert report["hit_rate"]["measured"] == pytest.approx(hit_rate, abs=0.01)


def test_peer_port_is_needed_only_with_peers(pods, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ["--endpoints", endpoints(pods), "--peer-port", port]
        with PickerProcess(tmp_path, *flags, listen=False) as alone:
            assert alone.metric("picker_peers") == 0

        command = [
            sys.executable,
            "-m",
            "picker",
            "serve",
            *alone.flags,
            f"--peers=127.0.0.1:{port}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert done.returncode == 2
    assert f"--peer-port: cannot listen on 127.0.0.1:{port}" in done.stderr.splitlines()[-1]
