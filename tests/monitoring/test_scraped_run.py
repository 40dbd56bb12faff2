"""A real Prometheus scrapes two pickers that find simulated pods through a real API server."""

import contextlib
import itertools
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from string import Template
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loadgen.pod import write_tokenizer
from picker.analysis.report import Options, build_report
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.control_plane import ControlPlane
from tests.support.real_parts.prometheus import (
    ROOT,
    SCALED_OBJECT,
    Prometheus,
    alert_rules,
    dashboard_queries,
    dashboards,
    promtool,
)
from tests.support.waiting import wait_until

OVERLOAD_THRESHOLD = 3
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    tokenizer, (port,) = folder("tokenizer"), free_ports(1)
    write_tokenizer(tokenizer, None)
    pods = [
        pod(host=f"127.0.0.{number}", port=port, time_scale=10, cache_tokens=number * 160_000)
        for number in (1, 2)
    ]
    with in_background(*pods), ControlPlane(folder("plane")) as plane:
        namespace = plane.namespace()
        for number, each in enumerate(pods):
            namespace.add_pod(f"vllm-{number}", each.settings.host, gpus=2)
        flags = [
            *("--kubeconfig", plane.kubeconfig, "--pool-namespace", namespace.name),
            *("--endpoint-selector", "app=vllm", "--endpoint-target-ports", port),
            *("--bind", "127.0.0.1", "--tokenizer", tokenizer, "--llm-d-metrics"),
            *("--overload-threshold", OVERLOAD_THRESHOLD),
        ]
        pickers = [PickerProcess(folder("picker"), *flags) for _ in range(2)]
        first, second = (picker.metrics_port for picker in pickers)
        # Scraped again under other names, the same pickers would double any query that leaks.
        pools = {
            ("prod", "chat"): [first, second],
            ("test", "chat"): [first],
            ("", "bare"): [second],
        }
        prometheus = Prometheus(folder("prometheus"), pools)
        with contextlib.ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                list(threads.map(stack.enter_context, [*pickers, prometheus]))
            wait_until(lambda: prometheus.values("count(picker_kv_events_connected == 1)") == [8])
            healthy_traffic(pickers, prometheus)
            until_the_pods_are_known(pickers)
            alerts = evaluated_alerts(prometheus)
            yield SimpleNamespace(
                pods=pods, pickers=pickers, prometheus=prometheus, first_alerts=alerts
            )


def ask(picker, body):
    """Returns the pod that served."""
    with send(picker.port, CHAT, body | STREAMED) as response:
        response.read()
        return response.headers["x-simulated-pod"]


def healthy_traffic(pickers, prometheus):
    """Goes on until every pool's rate over five minutes is past the alerts' floor."""
    turns = itertools.count()
    slowest = "min(sum by (namespace, job) (rate(picker_predictions_total[5m])))"

    def one_round():
        for picker in pickers:
            body = chat(words(f"healthy {next(turns)}", 1000))
            for _ in range(4):
                ask(picker, body)
            send(picker.port, "/v1/models").read()
        return prometheus.values(f"{slowest} > 0.11")

    wait_until(one_round, timeout_s=120)


def until_the_pods_are_known(pickers):
    """Keeps long answers running until each picker can say how many pods they need."""
    with contextlib.ExitStack() as streams:
        for number, picker in enumerate(pickers):
            body = chat(words(f"long {number}", 100), max_tokens=100_000) | STREAMED
            streams.enter_context(send(picker.port, CHAT, body))
        for picker in pickers:
            for _ in range(120):
                if picker.metric("picker_desired_replicas"):
                    break
                time.sleep(1)
    wait_until(lambda: not any(each.metric("picker_requests_in_flight") for each in pickers))


def evaluated_alerts(prometheus):
    """Those pending or firing, once the rules have run on what has been scraped so far."""

    def group():
        return prometheus.api("rules")["groups"][0]

    for _ in range(2):  # The first evaluation may have begun already.
        last = group()["lastEvaluation"]
        wait_until(lambda last=last: group()["lastEvaluation"] != last)
    assert {rule["health"] for rule in group()["rules"]} == {"ok"}
    return {alert["labels"]["alertname"] for alert in prometheus.api("alerts")["alerts"]}


def families(picker):
    """The client library's `_created` series are left out."""
    page = text_string_to_metric_families(picker.admin("/metrics")[1])
    return [family for family in page if not family.name.endswith("_created")]


def panel(run, pool, title):
    (query,) = (query for (name, _), query in dashboard_queries(*pool).items() if name == title)
    return run.prometheus.values(query)


@pytest.mark.parametrize("pool", [("prod", "chat"), ("", "bare")], ids=["replicas", "no namespace"])
def test_every_dashboard_query_returns_data(run, pool):
    queries = dashboard_queries(*pool, window="5m", priced=True)
    results = dict.fromkeys(queries)
    # On a busy machine a scrape can time out, which blanks its gauges until the next.
    for _ in range(10):
        results = {key: results[key] or run.prometheus.query(queries[key]) for key in queries}
        if all(results.values()):
            break
        time.sleep(1)

    assert [key for key, result in results.items() if not result] == []
    for (title, legend), result in results.items():
        assert all(math.isfinite(value) for _, value in result), title
        # A legend names each line, and no two alike.
        names = {legend.replace("{{", "{").replace("}}", "}").format_map(m) for m, _ in result}
        assert len(names) == len(result), title


def test_the_variables_list_the_pools(run):
    def options(variable, **chosen):
        query = Template(variable["query"]).substitute(chosen)
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        return run.prometheus.api(f"label/{label}/values", {"match[]": selector})

    for dashboard in dashboards().values():
        _, namespace, job = dashboard["templating"]["list"]
        assert options(namespace) == ["prod", "test"]
        assert options(job, namespace="prod") == ["chat"]
        assert options(job, namespace="") == ["bare"]


@pytest.mark.parametrize(("pool", "replicas"), [(("prod", "chat"), 2), (("test", "chat"), 1)])
def test_a_pod_counts_once_however_many_replicas_and_pools_see_it(run, pool, replicas):
    cache_tokens = sum(each.settings.cache_tokens for each in run.pods)
    expected = {"Replicas": [replicas], "Pods": [2], "Pool cache, in tokens": [cache_tokens]}

    wait_until(lambda: {title: panel(run, pool, title) for title in expected} == expected)


def test_the_hit_rate_shown_is_the_one_in_the_log(run):
    records = [
        r for each in run.pickers for r in each.decisions() if r["prefix"] and r["completed"]
    ]
    cached, prompt = (sum(r[key] for r in records) for key in ("cached_tokens", "prompt_tokens"))
    (shown,) = wait_until(lambda: panel(run, ("prod", "chat"), "Hit rate"))

    assert shown == pytest.approx(cached / prompt, abs=0.05)
    assert shown > 0.6


def test_the_live_estimates_shown_are_the_ones_in_the_report(run):
    live = build_report([each.log_dir for each in run.pickers], Options(replay_requests=0)).live
    expected = {"Live baseline hit rate": live.baseline_hit_rate, "Live work avoided": live.factor}

    for title, value in expected.items():
        # Prometheus extrapolates each counter a little at the ends of so short a run.
        assert panel(run, ("prod", "chat"), title) == [pytest.approx(value, abs=0.03)]
    assert live.avoided_usd == pytest.approx(live.prefill_s_avoided / 3600 * 9)
    assert live.avoided_usd > 0


def test_the_scalers_query_gives_one_number_for_two_replicas_or_none(run):
    (trigger,) = yaml.safe_load(SCALED_OBJECT.read_text())["spec"]["triggers"]
    query = (
        trigger["metadata"]["query"].replace('"default"', '"prod"').replace('"picker"', '"chat"')
    )

    assert wait_until(lambda: run.prometheus.values(query.replace("MODEL", "simulated"))) == [1]
    assert run.prometheus.values("count(picker_desired_replicas{namespace='prod'})") == [2]
    assert run.prometheus.values(query) == []


def test_the_pods_own_gpus_reach_the_snapshots_and_the_price(run):
    (path, *_) = run.pickers[0].log_dir.glob("*.fleet")
    snapshot = json.loads(path.read_text().splitlines()[0])
    (priced, *_) = wait_until(lambda: run.prometheus.query("picker_model_usd_avoided"))

    assert [(each["gpu"], each["gpus"]) for each in snapshot["pods"]] == [("NVIDIA-H200", 2)] * 2
    assert "2 × H200 (from the pods)" in priced[0]["inputs"]


def test_promtool_accepts_the_page(run):
    page = run.pickers[0].admin("/metrics")[1]

    # The linter takes the "d" of llm-d's prefix for an abbreviated unit.
    promtool("check", "metrics", stdin=page.replace("llm_d_epp_", "llmd_epp_"))


def test_the_docs_list_exactly_what_is_exported(run):
    text = (ROOT / "docs" / "reference" / "metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+)(\{[\w,]+\})?` \| (counter|gauge|histogram) \| \S", text, re.M)
    documented = [(name, kind, set(re.findall(r"\w+", labels))) for name, labels, kind in rows]
    exported = [
        (
            family.name + "_total" * (family.type == "counter"),
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in families(run.pickers[0])
    ]

    after_a_day = "picker_savings_estimate_usd_per_year", "gauge", {"kind", "model", "inputs"}
    assert sorted(documented) == sorted([*exported, after_a_day])


def test_the_alerts_read_only_metrics_that_exist(run):
    read = {name for rule in alert_rules() for name in re.findall(r"picker_\w+", str(rule))}
    exported = {sample.name for family in families(run.pickers[0]) for sample in family.samples}

    assert read
    assert read <= exported


def test_a_healthy_run_raises_no_alert(run):
    assert run.first_alerts == set()


def test_real_spills_raise_the_alert(run):
    picker, seeds = run.pickers[0], itertools.count()

    def spill_once():
        body = chat(words(f"hot {next(seeds)}", 4000))
        ask(picker, body)
        endless = body | STREAMED | {"max_tokens": 20_000}
        with contextlib.ExitStack() as streams:
            for _ in range(OVERLOAD_THRESHOLD + 1):
                streams.enter_context(send(picker.port, CHAT, endless))
        wait_until(lambda: picker.metric("picker_requests_in_flight") == 0)
        return run.prometheus.query('ALERTS{alertname="PickerSpilling", namespace="test"}')

    wait_until(spill_once, timeout_s=120)

    assert sum(panel(run, ("test", "chat"), "Spills")) > 0
    assert sum(panel(run, ("", "bare"), "Spills")) == 0


def test_a_pod_that_falls_silent_is_named_and_no_other(run, monkeypatch):
    (rule,) = (each for each in alert_rules() if each["alert"] == "PickerBlindToKvEvents")
    hurried = rule["expr"].replace("[5m]", "[4s]")
    picker, seeds, prefix = run.pickers[0], itertools.count(), words("silent", 4000)
    holder = ask(picker, chat(prefix))
    (silent,) = (each for each in run.pods if each.endpoint == holder)
    monkeypatch.setattr(silent.publisher, "publish", lambda events: None)

    def only_it_is_named():
        ask(picker, chat(prefix + words(f"silent {next(seeds)}", 200)))
        named = {labels["endpoint"] for labels, _ in run.prometheus.query(hurried)}
        return named == {holder}

    wait_until(only_it_is_named, timeout_s=120)

    assert picker.metric("picker_kv_events_connected", endpoint=holder) == 1
