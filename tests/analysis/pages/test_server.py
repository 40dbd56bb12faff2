import pytest
from aiohttp.test_utils import TestClient, TestServer
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.saved import parse_assumptions
from picker.analysis.pages.calculator_pages import affinity_page, budget_page
from picker.analysis.pages.rendering import render
from picker.analysis.pages.savings_page import savings_page
from picker.analysis.pages.server import build_app
from picker.analysis.report.options import Options
from tests.support.sample_report import full_report


@pytest.fixture
async def client():
    async with TestClient(TestServer(build_app(Options(), None))) as started:
        yield started


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9999", 200),
        ("127.0.0.1", 200),
        ("[::1]:80", 200),
        ("example.test", 403),
        ("localhost.example.test:80", 403),
        ("localhost:80@example.test", 403),
    ],
)
async def test_only_loopback_names_are_answered(client, host, status):
    assert (await client.get("/report", headers={"Host": host})).status == status


@pytest.mark.parametrize("path", ["/", "/affinity", "/budget", "/report", "/live.js", "/missing"])
async def test_every_answer_has_a_strict_policy(client, path):
    policy = (await client.get(path)).headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


async def test_typed_assumptions_download_as_a_file_that_the_commands_load(client):
    response = await client.get("/?gpu=a100&workload=rag&hourly=1.1&factor=12.5&download=1")
    saved = parse_assumptions(await response.read())
    assert (saved.gpu_hourly_usd["A100"], saved.workloads["rag"].factor) == (1.1, 0.125)


@pytest.mark.parametrize("page", [savings_page, affinity_page])
def test_each_preset_gives_a_result(page):
    for preset in page({}, Options(), full_report())["presets"]:
        assert not isinstance(page(preset.typed, Options(), full_report())["result"], str | None)


def test_formula_never_sizes_the_logged_traffic_and_plans_other_traffic_from_the_log():
    assert savings_page({}, Options(), full_report())["result"] is None
    plan = savings_page({"replicas": "20"}, Options(), full_report())["result"]
    assert (plan.replicas_after, plan.gpus_freed, plan.annual_savings_usd) == (12, None, None)


@pytest.mark.parametrize("typed", [{"replicas": "7"}, {"replicas": "7", "factor": "90"}])
def test_plan_advises_no_fleet_that_the_report_saw_miss_its_target(typed):
    report = full_report()
    plan = savings_page(typed, Options(), report)["result"]
    assert plan.replicas_after == report.sizing.advised_pods == 4


@pytest.mark.parametrize(
    ("typed", "users"),
    [({}, 50), ({"gpu": "142"}, 100), ({"weights": "47"}, 25), ({"logged_gpu": "49"}, 100)],
)
def test_budget_with_a_log_follows_the_memory_that_is_typed(typed, users):
    start = budget_page({}, Options(), full_report())["form"].typed
    assert budget_page(start | typed, Options(), full_report())["room"].users == users


typing = st.sampled_from(["", "0", "1", "100", "1e12", "1e-9", "-1", "nan", "<kbd>"]) | st.text()


@pytest.mark.parametrize(
    ("tab", "page"),
    [("savings", savings_page), ("affinity", affinity_page), ("budget", budget_page)],
)
@given(data=st.data())
def test_whatever_is_typed_the_page_renders_and_keeps_it_as_text(tab, page, data):
    report = data.draw(st.sampled_from([None, full_report()]))
    start = page({}, Options(), report)["form"]
    typed = data.draw(st.dictionaries(st.sampled_from(list(start.fields)), typing, max_size=3))
    values = page(start.typed | typed, Options(), report)
    html = render(f"{tab}.html", tab=tab, report=report, live=None, **values)
    assert "<h1>" in html
    assert "<kbd>" not in html
