"""Runs `picker serve` as a child process on free loopback ports."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from loadgen.stack import free_ports, picking_pids
from tests.support.waiting import wait_until


class PickerProcess:
    """A context manager. `folder` takes the decision log, the secret and the output."""

    def __init__(self, folder, *flags, listen=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.grpc_port, self.health_port, self.metrics_port = free_ports(4)
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_dir = folder / "log"
        self._output = folder / "picker.out"
        self.flags = [
            *(["--listen", f"127.0.0.1:{self.port}"] if listen else []),
            *("--grpc-port", str(self.grpc_port), "--grpc-health-port", str(self.health_port)),
            *("--metrics-port", str(self.metrics_port), "--decision-log", str(self.log_dir)),
            *("--secret-file", str(folder / "secret"), *map(str, flags)),
        ]
        self.process = None

    def __enter__(self):
        with self._output.open("ab") as output:
            command = [sys.executable, "-m", "picker", "serve", *self.flags]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(lambda: self.process.poll() is not None or self.ready(), timeout_s=120)
            assert self.process.poll() is None, self.output()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        # A second signal skips the drain, which could take an hour.
        for _ in range(100):
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.2)
                return
        self.process.kill()
        self.process.wait()

    @property
    def picking_pid(self):
        """The process that picks: under --listen, the first worker."""
        return picking_pids(self.process.pid)[0]

    def signal_picking(self, number):
        os.kill(self.picking_pid, number)

    def admin(self, path):
        try:
            url = f"http://127.0.0.1:{self.metrics_port}{path}"
            with urllib.request.urlopen(url, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def ready(self):
        try:
            return self.admin("/readyz")[0] == 200
        except OSError:
            return False

    def metric(self, name, **labels):
        """The sum of the series with this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.admin("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def output(self):
        return self._output.read_text()

    def decisions(self, at_least=0):
        """The log's records in order of arrival, once there are this many."""

        def read():
            files = sorted(self.log_dir.glob("*.jsonl"))
            lines = [line for path in files for line in path.read_text().splitlines(keepends=True)]
            return [json.loads(line) for line in lines if line.endswith("\n")]

        wait_until(lambda: len(read()) >= at_least)
        return sorted(read(), key=lambda record: record["time"])

    def decision(self, request_id):
        def find():
            return [each for each in self.decisions() if each["request_id"] == request_id]

        (record,) = wait_until(find)
        return record
