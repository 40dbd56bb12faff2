import pytest
from aiohttp.test_utils import TestClient, TestServer
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.assumptions import DEFAULTS
from picker.analysis.calculators.saved import parse_assumptions
from picker.analysis.pages.calculator_pages import affinity_page, budget_page, savings_page
from picker.analysis.pages.rendering import render
from picker.analysis.pages.server import build_app
from picker.analysis.report.calculator_inputs import Measured
from tests.support.sample_report import full_report


@pytest.fixture
async def client():
    async with TestClient(TestServer(build_app(DEFAULTS, full_report()))) as started:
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


def test_each_preset_gives_a_result():
    log = Measured(full_report())
    for page in (savings_page, affinity_page):
        for preset in page({}, DEFAULTS, log)["presets"]:
            typed = {name: str(value) for name, value in preset.values.items()}
            assert not isinstance(page(typed, DEFAULTS, log)["result"], str)


def test_log_preset_comes_back_to_the_replicas_that_the_log_needed():
    needed_by_seven = 5.337 * 1.3 * 5100 / 1024 / 7
    log = Measured(full_report())
    log.peak_rps, log.replica_rps = 5.337, needed_by_seven
    assert savings_page({}, DEFAULTS, log)["result"].replicas_before == 7


typing = st.sampled_from(["", "0", "1", "100", "1e12", "1e-9", "-1", "nan", "<kbd>"]) | st.text()


@pytest.mark.parametrize(
    ("tab", "page"),
    [("savings", savings_page), ("affinity", affinity_page), ("budget", budget_page)],
)
@given(data=st.data())
def test_whatever_is_typed_the_page_renders_and_keeps_it_as_text(tab, page, data):
    start = page({}, DEFAULTS, None)["form"]
    typed = data.draw(st.dictionaries(st.sampled_from(list(start.fields)), typing, max_size=3))
    html = render(f"{tab}.html", tab=tab, report=None, **page(start.typed | typed, DEFAULTS, None))
    assert "<h1>" in html
    assert "<kbd>" not in html
