"""The committed dashboards, on made-up series whose right answers are known."""

import re

import pytest
import yaml

from deploy.grafana.boards import BOARDS
from deploy.grafana.queries import POOL
from deploy.grafana.render import render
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


MEASURED, POD = 'kind="measured"', 'endpoint="p"'


def test_the_hit_rate_weighs_replicas_by_their_traffic(shows):
    series = [
        ("hit_rate", "busy", MEASURED, "0.8x10"),
        ("decisions_total", "busy", 'reason="cache"', "0+120x10"),
        ("decisions_total", "busy", 'reason="load"', "0+60x10"),
        ("hit_rate", "quiet", MEASURED, "0.4x10"),
        ("decisions_total", "quiet", 'reason="load"', "0+60x10"),
        ("hit_rate", "idle", MEASURED, "0x10"),
        ("decisions_total", "idle", 'reason="load"', "9x10"),
        ("decisions_total", "without the gauge", 'reason="load"', "0+600x10"),
    ]
    shows("Hit rate", series, {"{}": 0.7})


def test_an_idle_pool_shows_no_hit_rate(shows):
    series = [("hit_rate", 1, MEASURED, "0.8x10"), ("decisions_total", 1, "", "500x10")]
    shows("Hit rate", series, {})


@pytest.mark.parametrize(
    ("title", "name", "expected"),
    [("In flight", "requests_in_flight", 11), ("Running", "pod_requests_running", 6)],
)
def test_own_requests_add_up_and_scraped_ones_do_not(shows, title, name, expected):
    shows(title, [(name, 1, POD, "5x10"), (name, 2, POD, "6x10")], {f"{{{POD}}}": expected})


def test_a_restarted_replica_is_no_negative_saving(shows):
    series = [
        ("prefill_seconds_avoided", 1, "", "0+30x10"),
        ("process_start_time_seconds", 1, "", "1x10"),
        ("prefill_seconds_avoided", 2, "", "9000+30x8 0 30"),
        ("process_start_time_seconds", 2, "", "1x8 540 540"),
    ]
    shows("Pods' worth of prefill avoided", series, {"{}": 0.5})


def test_dollars_add_up_over_replicas_beside_their_inputs(shows):
    labels = 'inputs="$9.00 a replica-hour", model="m"'
    series = [("model_usd_avoided", replica, labels, "0+0.1x10") for replica in (1, 2)]
    shows("Worth of the prefill avoided, an hour", series, {f"{{{labels}}}": 12})


def test_only_the_cost_dashboard_has_money_and_none_has_a_year():
    texts = {path.stem: path.read_text().lower() for path in DASHBOARDS.iterdir()}

    assert [name for name, text in texts.items() if "usd" in text] == ["picker-cost"]
    assert not any("per_year" in text for text in texts.values())
