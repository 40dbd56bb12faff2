"""The rule by which the newer of two Envoys gets every new connection."""

import select
import socket
import sys
from contextlib import ExitStack

import pytest

from loadgen.stack import free_ports
from picker.envoy.port import prefer_newest_listener


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the rule")
def test_each_successor_gets_every_new_connection():
    address = "127.0.0.1", free_ports(1)[0]
    with ExitStack() as stack:

        def listen():
            return stack.enter_context(socket.create_server(address, reuse_port=True))

        def takers(*listeners):
            for _ in range(20):
                with socket.create_connection(address):
                    (taker,), _, _ = select.select(listeners, [], [], 60)
                    taker.accept()[0].close()
                    yield taker

        old = listen()
        prefer_newest_listener(*address)
        for _ in range(3):
            assert set(takers(old)) == {old}
            new = listen()
            assert set(takers(old, new)) == {new}
            old.close()
            old = new
