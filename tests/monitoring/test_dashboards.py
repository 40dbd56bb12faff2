"""The committed dashboards, on made-up series whose right answers are known."""

import re

import pytest
import yaml

from deploy.grafana.boards import BOARDS
from deploy.grafana.queries import POOL
from deploy.grafana.render import render
from loadgen.bench.report.log import _Server
from picker.analysis.calculators import DEFAULTS, Hardware
from picker.analysis.pages import render_report
from picker.analysis.report import Options, build_report, conclude, live_statement, render_csv
from picker.analysis.sim import Setup, simulate
from picker.analysis.traces import generate
from picker.server import LiveConfig, Settings
from picker.server.savings import LiveSavings
from tests.support.real_parts.prometheus import DASHBOARDS, dashboard_queries, dashboards, promtool


@pytest.fixture
def shows(tmp_path):
    """Checks a panel after ten minutes. Each series is a name, a replica, labels and samples."""

    def check(title, series, expected):
        queries = dashboard_queries("prod", "chat", window="4m", priced=True)
        (query,) = (query for (name, _), query in queries.items() if name == title)
        pool = 'namespace="prod", job="chat"'
        case = {
            "interval": "1m",
            "input_series": [
                {"series": f'picker_{name}{{{pool}, instance="{n}", {labels}}}', "values": values}
                for name, n, labels, values in series
            ],
            "promql_expr_test": [
                {
                    # promtool compares exactly.
                    "expr": f"round(({query}) * 1000) / 1000",
                    "eval_time": "10m",
                    "exp_samples": [{"labels": k, "value": v} for k, v in expected.items()],
                }
            ],
        }
        path = tmp_path / "case.yaml"
        path.write_text(yaml.safe_dump({"tests": [case]}))
        promtool("test", "rules", path)

    return check


def test_the_committed_json_is_current():
    committed = {path.name: path.read_text() for path in DASHBOARDS.iterdir()}

    generated = {f"picker-{board.name}.json": render(board) for board in BOARDS}
    assert committed == generated, "run python -m deploy.grafana"


def test_panels_tile_the_grid():
    for dashboard in dashboards().values():
        cells = [
            (x, y)
            for box in (panel["gridPos"] for panel in dashboard["panels"])
            for x in range(box["x"], box["x"] + box["w"])
            for y in range(box["y"], box["y"] + box["h"])
        ]
        assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_every_series_is_held_to_the_chosen_pool():
    for query in dashboard_queries("$namespace", "$job", priced=True).values():
        assert len(re.findall(r"picker_\w+", query)) == query.count("{" + POOL) > 0, query


def test_no_fact_about_a_pod_is_summed_over_replicas():
    about_pods = r"picker_(pod_|pods|index_|kv_event)"
    for query in dashboard_queries("prod", "chat").values():
        assert not re.search(rf"sum( by \([^)]*\) )?\((rate\(|increase\()?{about_pods}", query)


POD = 'endpoint="p"'


def live(unit, replica, **kinds):
    labelled = ((f'model="m", kind="{kind}"', samples) for kind, samples in kinds.items())
    return [(f"live_{unit}_total", replica, *each) for each in labelled]


def test_a_ratio_gauge_weighs_replicas_by_their_traffic(shows):
    series = [
        ("prediction_error_ratio", "busy", "", "0.8x10"),
        ("decisions_total", "busy", 'reason="cache"', "0+120x10"),
        ("decisions_total", "busy", 'reason="load"', "0+60x10"),
        ("prediction_error_ratio", "quiet", "", "0.4x10"),
        ("decisions_total", "quiet", 'reason="load"', "0+60x10"),
        ("prediction_error_ratio", "idle", "", "0x10"),
        ("decisions_total", "idle", 'reason="load"', "9x10"),
        ("decisions_total", "without the gauge", 'reason="load"', "0+600x10"),
    ]
    shows("Prediction error", series, {"{}": 0.7})


def test_an_idle_pool_shows_no_hit_rate(shows):
    shows("Hit rate", live("tokens", 1, looked_up="9x10", reported_of="9x10", reported="5x10"), {})


@pytest.mark.parametrize(("reported_of", "expected"), [("0+100x10", 0.2), ("0+50x10", 0.7)])
def test_the_pods_counters_give_the_hit_rate_where_responses_do_not(shows, reported_of, expected):
    responses = {"looked_up": "0+100x10", "reported_of": reported_of, "reported": "0+20x10"}
    series = live("tokens", 1, **responses, pod_queries="0+100x10", pod_hits="0+70x10")
    shows("Hit rate", series, {"{}": expected})


@pytest.mark.parametrize(
    ("title", "name", "expected"),
    [("In flight", "requests_in_flight", 11), ("Running", "pod_requests_running", 6)],
)
def test_own_requests_add_up_and_scraped_ones_do_not(shows, title, name, expected):
    shows(title, [(name, 1, POD, "5x10"), (name, 2, POD, "6x10")], {f"{{{POD}}}": expected})


def test_a_restarted_replica_keeps_its_saving(shows):
    series = live("seconds", 1, gained="0+30x8 30 60", lost="0x10")
    shows("Live prefill time avoided", series, {"{}": 300})


def test_the_dashboards_and_the_report_show_the_same_figures_for_one_run(shows, tmp_path):
    workload, setup = generate("long-prefix", duration_s=120, rate_rps=3), Setup()
    server = _Server(workload, setup, (), b"secret")
    config = LiveConfig(Settings(gpu="H100", model_size="70B"))
    savings = LiveSavings(server._router, config, DEFAULTS, dict, lambda: server.last_end_s)
    server._recorder.estimate = savings.count
    simulate(workload, setup, balancer=server)
    series = [
        (
            sample.name.removeprefix("picker_"),
            1,
            ", ".join(f'{name}="{value}"' for name, value in sample.labels.items()),
            f"{0 if family.type == 'counter' else sample.value}x4 {sample.value}x5",
        )
        for family in savings.collect()
        for sample in family.samples
    ]
    options = Options(hardware=Hardware(gpu="H100", model_size="70B"), replay_requests=0)
    report = build_report([server.log.write(tmp_path)], options)
    lines, unpriced = live_statement(report), conclude(report, Options())
    labels = {
        "live_gpu_hours_avoided": '{model="other"}',
        "live_avoided_usd": f'{{model="other", inputs="{report.pricing.price_inputs}"}}',
    }

    headlines = [panel.title for board in BOARDS[:2] for panel in board.headlines]
    assert headlines == ["Hit rate", *(line.label for line in lines)]
    assert report.live.factor > 0.1
    shows("Hit rate", series, {"{}": round(report.hit_rate.measured, 3)})
    for line in lines:
        value = getattr(report.live, line.key.removeprefix("live_"))
        shows(line.label, series, {labels.get(line.key, "{}"): round(value, 3)})
        assert line.label in render_report(report)
    assert str(round(report.live.avoided_usd, 6)) in render_csv(report)
    assert unpriced.live.avoided_usd is unpriced.live.gpu_hours_avoided is None


def test_only_the_cost_dashboard_has_money_and_none_has_a_year():
    texts = {path.stem: path.read_text().lower() for path in DASHBOARDS.iterdir()}

    assert [name for name, text in texts.items() if "usd" in text] == ["picker-cost"]
    assert not any("per_year" in text for text in texts.values())
