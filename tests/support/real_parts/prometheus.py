"""A real Prometheus on loopback, and the dashboards' queries as Grafana would send them."""

import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from string import Template

import yaml

from tests.support.picker_process import free_ports
from tests.support.programs import tool
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[3]
ALERTS = ROOT / "deploy" / "prometheus" / "alerts.yaml"
DASHBOARDS = ROOT / "deploy" / "grafana" / "dashboards"
SCALED_OBJECT = ROOT / "deploy" / "autoscaling" / "scaledobject.yaml"


def promtool(*arguments, stdin=None):
    command = [tool("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def alert_rules():
    return [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in sorted(DASHBOARDS.glob("*.json"))}


def dashboard_queries(namespace, job, window="1m", *, priced=False):
    """By panel title and legend. Only a `priced` pool has data for the cost dashboard."""
    variables = {"namespace": namespace, "job": job, "__rate_interval": window, "__range": "1h"}
    targets = [
        ((panel["title"], target["legendFormat"]), Template(target["expr"]).substitute(variables))
        for name, dashboard in dashboards().items()
        if priced or name != "picker-cost"
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    assert len(dict(targets)) == len(targets), "two panels have one title"
    return dict(targets)


class Prometheus:
    """A context manager. `pools` maps a namespace and a job to the replicas' metrics ports."""

    def __init__(self, folder, pools):
        self._folder = folder
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        jobs = {}
        for (namespace, job), ports in pools.items():
            targets = [f"127.0.0.1:{port}" for port in ports]
            group = {"targets": targets, "labels": {"namespace": namespace}}
            jobs.setdefault(job, []).append(group)
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": job, "static_configs": jobs[job]} for job in jobs],
        }

    def __enter__(self):
        config, log = self._folder / "prometheus.yaml", self._folder / "prometheus.log"
        config.write_text(yaml.safe_dump(self._config))
        command = [
            tool("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={self._folder / 'data'}",
            f"--web.listen-address={self._address}",
        ]
        with log.open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(lambda: self._process.poll() is not None or self._ready())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _ready(self):
        try:
            with urllib.request.urlopen(f"http://{self._address}/-/ready", timeout=60):
                return True
        except OSError:
            return False

    def api(self, route, parameters=()):
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(dict(parameters))}"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            error.add_note(f"{parameters}: {error.read().decode()}")
            raise

    def query(self, expression):
        """The labels and the value of each series."""
        result = self.api("query", {"query": expression})["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]

    def values(self, expression):
        return [value for _, value in self.query(expression)]
