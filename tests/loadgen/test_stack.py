import threading
from contextlib import contextmanager

import pytest

from loadgen.peers.llm_d import _pool
from loadgen.pod import POD_HEADER
from loadgen.stack import (
    ReplicaSlots,
    free_ports,
    running_behind_gateway,
    running_pods,
    running_together,
)


def test_port_is_not_given_out_twice_before_it_is_bound():
    ports = [port for _ in range(100) for port in free_ports(8)]
    assert len(set(ports)) == len(ports)


def test_programs_start_at_once_and_all_stop_if_one_fails():
    all_starting, stopped = threading.Barrier(3, timeout=30), []

    @contextmanager
    def program(name):
        all_starting.wait()
        if name == "bad":
            raise OSError(name)
        try:
            yield name
        finally:
            stopped.append(name)

    with pytest.raises(OSError, match="bad"), running_together([*map(program, ["bad", "a", "b"])]):
        pass
    assert sorted(stopped) == ["a", "b"]


async def test_gateway_can_pin_a_request_to_a_pod_that_lacks_its_prompt(tmp_path, http):
    body = {"prompt": "the same words " * 100, "max_tokens": 1}
    with running_pods(tmp_path, 3, ["--time-scale=1000"]) as pods:
        slots = ReplicaSlots(tmp_path, 1, pods.picker_flags, linked=False)
        with running_behind_gateway(slots, tmp_path) as (gateway, _):
            for pod in pods.endpoints * 2:
                url = f"{gateway.url_pinned_to(pod)}/v1/completions"
                async with http.post(url, json=body) as response:
                    assert (response.status, response.headers[POD_HEADER]) == (200, pod)


def test_pods_that_share_a_port_have_names_of_their_own_for_llm_d():
    pods = _pool(["127.0.1.1:8000", "127.0.1.2:8000"])["endpoints"]
    assert len({pod["name"] for pod in pods}) == 2
