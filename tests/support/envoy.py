"""Runs a real Envoy on a config that a test has changed."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import yaml

from picker.envoy.process import find_envoy
from tests.support.picker_process import free_ports
from tests.support.waiting import wait_until


def gateway_config(grpc_port):
    """Envoy as an inference gateway sets it up, in full duplex both ways."""
    text = Path(__file__).with_name("gateway_envoy.yaml").read_text()
    return yaml.safe_load(text.replace("port_value: 9002", f"port_value: {grpc_port}"))


def printed_config(*flags):
    command = [sys.executable, "-m", "picker", "envoy-config", *map(str, flags)]
    return yaml.safe_load(subprocess.run(command, capture_output=True, check=True).stdout)


def connection_manager(config):
    listener = config["static_resources"]["listeners"][0]
    return listener["filter_chains"][0]["filters"][0]["typed_config"]


@contextlib.contextmanager
def running_envoy(config):
    """Yields the loopback port that it listens on."""
    (port,) = free_ports(1)
    address = {"socket_address": {"address": "127.0.0.1", "port_value": port}}
    config["static_resources"]["listeners"][0]["address"] = address
    flags = ["--disable-hot-restart", "--concurrency", "1", "--log-level", "error"]

    def listens():
        assert process.poll() is None, "Envoy exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([find_envoy(), *flags, "--config-yaml", json.dumps(config)]) as process:
        try:
            wait_until(listens)
            yield port
        finally:
            process.kill()
