"""The chart on a real API server, with this module in the kubelet's place.

Each pod is a process or a simulated engine on an address of its own. It is started, made Ready and
stopped in the order that a kubelet keeps.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
import urllib.request

import yaml

from loadgen.pod import PodSettings, SimulatedPod
from tests.support.real_parts.control_plane import render_chart
from tests.support.waiting import wait_until

NETWORK = "192.0.2"  # Reserved for documentation, and only on this namespace's loopback.
ENGINE_PORT, PICKER_PORT = 8000, 9002
_VALUES = ("mode=gateway", "gateway.provider=istio", "gateway.name=inference")


class Release:
    """`run` runs a coroutine on the loop of the simulated engines."""

    def __init__(self, plane, folder, tokenizer, run):
        self._plane, self._folder, self._tokenizer, self._run = plane, folder, tokenizer, run
        self.namespace = plane.namespace()
        self.engines, self.pickers = {}, {}  # By address.
        self._addresses = (f"{NETWORK}.{host}" for host in itertools.count(10))
        self.install()
        user = {"token": self.namespace.token("picker")}
        self._kubeconfig = plane.write_kubeconfig(folder / "picker.kubeconfig", user)

    def install(self, *values):
        """Pickers that start from now on take these values."""
        manifests = render_chart(*_VALUES, *values, namespace=self.namespace.name)
        self._plane.apply(self.namespace.name, manifests)
        by_kind = {each["kind"]: each for each in manifests}
        self._template = (by_kind.get("StatefulSet") or by_kind["Deployment"])["spec"]["template"]
        self._config = yaml.safe_load(by_kind["ConfigMap"]["data"]["picker.yaml"])

    def close(self):
        for process in self.pickers.values():
            process.kill()
            process.wait()
        for engine in self.engines.values():
            self._run(engine.stop())

    def start_engine(self):
        address = next(self._addresses)
        settings = PodSettings(host=address, port=ENGINE_PORT, time_scale=10, chunk_tokens=16)
        self.engines[address] = engine = SimulatedPod(settings)
        self._run(engine.start())
        self.namespace.add_pod(_name(address), address)
        return address

    def stop_engine(self, address):
        """As the pods in deploy/vllm stop: once they have had no request for a while."""
        self.namespace.delete_pod(_name(address), grace_s=3600)
        idle_s = 0.0
        while idle_s < 5:
            time.sleep(0.1)
            idle_s = 0.0 if self.running_on(address) else idle_s + 0.1
        self.crash_engine(address)
        self.remove_pod(address)

    def crash_engine(self, address):
        self._run(self.engines.pop(address).stop())

    def running_on(self, address):
        page = _get(address, ENGINE_PORT, "/metrics").splitlines()
        gauges = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
        return sum(float(line.split()[-1]) for line in page if line.startswith(gauges))

    def start_picker(self):
        address = next(self._addresses)
        name, config = _name(address), self._folder / f"{address}.yaml"
        # What the pod's volumes and its network would give it.
        own = {"secret-file": self._folder / "secret", "decision-log": self._folder / "log"}
        own |= {"kubeconfig": self._kubeconfig, "tokenizer": self._tokenizer, "bind": address}
        config.write_text(yaml.safe_dump(self._config | {k: str(v) for k, v in own.items()}))
        labels = self._template["metadata"]["labels"]
        self.namespace.add_pod(name, address, ready=False, labels=labels)
        owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "picker", "uid": "1"}
        self.namespace.edit_pod(name, ownerReferences=[owner | {"controller": True}])
        command = [sys.executable, "-m", "picker", "serve", "--config", config]
        with (log := self._folder / f"{address}.out").open("wb") as output:
            process = self.pickers[address] = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | {"POD_NAME": name}
            )

        def is_ready():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                return self.admin(address, "/readyz") is not None

        wait_until(is_ready, timeout_s=180)
        self.namespace.set_ready(name, True)
        return address

    def stop_picker(self, address):
        """Returns its exit status."""
        self.namespace.delete_pod(_name(address), grace_s=3600)
        (container,) = self._template["spec"]["containers"]
        subprocess.run(container["lifecycle"]["preStop"]["exec"]["command"], check=True)
        self.pickers[address].terminate()
        status = self.pickers[address].wait(120)
        del self.pickers[address]
        self.remove_pod(address)
        return status

    def crash_picker(self, address):
        """Its pod stays Ready, as it does for a while when a node is lost."""
        process = self.pickers.pop(address)
        process.kill()
        process.wait()

    def remove_pod(self, address):
        self.namespace.delete_pod(_name(address))

    def admin(self, address, path):
        return _get(address, 9090, path)

    def metric(self, name):
        """The sum of its series on all pickers."""
        pages = (self.admin(address, "/metrics") for address in self.pickers)
        lines = [line for page in pages for line in page.splitlines()]
        series = (line for line in lines if line.startswith((f"{name} ", f"{name}{{")))
        return sum(float(line.split()[-1]) for line in series)

    def decision(self, request_id):
        def find():
            files = (self._folder / "log").glob("*.jsonl")
            lines = [line for path in files for line in path.read_text().splitlines(keepends=True)]
            return [line for line in lines if f'"{request_id}"' in line and line.endswith("\n")]

        (line,) = wait_until(find)
        return json.loads(line)


def _name(address):
    return f"pod-{address.rpartition('.')[2]}"


def _get(address, port, path):
    with urllib.request.urlopen(f"http://{address}:{port}{path}", timeout=60) as response:
        return response.read().decode()
