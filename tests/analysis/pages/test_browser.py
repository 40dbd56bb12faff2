"""`picker ui` and the mailed report, in a real Chromium."""

import contextlib
import re
import subprocess
import sys

import msgspec
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from picker.analysis.pages.report_page import render_report
from tests.analysis.report.logs import logged, over_a_day
from tests.support.programs import tool
from tests.support.sample_report import full_report, write_log

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "</title></style><img src=x onerror=alert(1)><script>alert(1)</script>`<kbd>`{{7*7}}"
MONEY = re.compile(r"\$|CO₂")
PHONE = {"width": 360, "height": 740}
PATHS = ("/", "/affinity", "/budget", "/report")
UI = [sys.executable, "-m", "picker", "ui"]


@contextlib.contextmanager
def running_ui(*arguments):
    with subprocess.Popen([*UI, "--port=0", *arguments], stdout=subprocess.PIPE, text=True) as ui:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", ui.stdout.readline())[0]
        finally:
            ui.terminate()


@pytest.fixture(scope="module")
def url():
    with running_ui() as address:
        yield address


@pytest.fixture(scope="module")
def url_with_log(tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("ui") / "log", MARKUP)
    with running_ui(log, "--by=tenant") as address:
        yield address


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    chromium = tool("chromium")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium)


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """Fails a test on a script error, a breach of the content policy, or an outside request."""
    faults = []

    def note_message(message):
        if "net::ERR_" not in message.text:
            faults.append(message.text)

    def note_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:")):
            faults.append(request.url)

    opened = await browser.new_page()
    opened.on("pageerror", lambda error: faults.append(error))
    opened.on("console", note_message)
    opened.on("request", note_request)
    yield opened
    await opened.close()
    assert faults == []


async def test_saving_and_fleet_follow_the_typing(page, url):
    await page.goto(url)
    await expect(page.locator(".hero")).to_have_text("770,880 GPU-hours")
    await expect(page.locator("main")).not_to_contain_text(MONEY)
    await page.get_by_label("GPU", exact=True).select_option("H100")
    await expect(page.locator(".hero")).to_have_text("$2,698,080")
    await page.get_by_label("Peak requests a second").fill("30")
    await expect(page.locator(".hero")).to_have_text("$735,840")
    await expect(page.locator(".tile.stays")).to_have_count(7)
    await expect(page.locator(".tile.goes")).to_have_count(6)
    await page.get_by_label("GPU", exact=True).select_option("B200")
    await expect(page.get_by_label("Dollars per GPU hour")).to_have_attribute("placeholder", "6")
    await expect(page.locator("#method")).to_contain_text("24 GPUs × $6.00")


async def test_mistake_is_explained_at_its_field_and_leaves_no_stale_figure(page, url):
    await page.goto(url)
    field = page.get_by_label("Tokens per request")
    await field.fill("-5")
    await expect(field).to_have_accessible_description("This must be a number above 0, not -5.")
    await expect(field).to_have_attribute("aria-invalid", "true")
    await expect(page.locator(".hero")).to_have_count(0)
    await field.fill("1024")
    await expect(page.locator(".hero")).to_have_text("770,880 GPU-hours")


async def test_keyboard_alone_picks_a_preset_and_edits_it(page, url):
    async def tab_to(target):
        for _ in range(30):
            await page.keyboard.press("Tab")
            if await target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("Tab never got there")

    await page.goto(url)
    await tab_to(page.get_by_role("link", name="Small pilot"))
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("whole or not at all")
    await tab_to(replicas := page.get_by_label("Or replicas today"))
    await page.keyboard.type("20\n")
    await expect(page.locator("#details")).to_contain_text("20 → 13")
    await expect(replicas).to_be_focused()


async def test_affinity_and_budget_tabs_compute_and_keep_their_values(page, url):
    await page.goto(f"{url}/affinity")
    await page.get_by_label("Hit rate before").fill("25")
    await page.get_by_label("Hit rate after").fill("82%")
    await expect(page.locator("#details")).to_contain_text("76%")
    async with page.expect_navigation():
        await page.get_by_role("link", name="Budget").click()
    await page.get_by_label("KV shrinks by").fill("2")
    await expect(page.locator("#memory")).to_contain_text("15 users")
    await page.get_by_label("Weights, GB").fill("140")
    await expect(page.locator("#memory")).to_contain_text("do not fit")
    await expect(page.locator("#chain")).to_contain_text("260–1,100 ms")
    await page.get_by_role("link", name="Affinity").click()
    await expect(page.get_by_label("Hit rate before")).to_have_value("25")


async def test_form_works_without_scripts(browser, url):
    async with await browser.new_context(java_script_enabled=False) as context:
        page = await context.new_page()
        await page.goto(url)
        await page.get_by_label("Peak requests a second").fill("30")
        await page.keyboard.press("Enter")
        await expect(page.locator(".hero")).to_have_text("210,240 GPU-hours")


async def test_page_says_when_its_server_has_gone(page):
    with running_ui() as address:
        await page.goto(address)
    await page.get_by_label("Peak requests a second").fill("30")
    await expect(page.get_by_role("alert")).to_contain_text("out of date")


async def test_log_values_stand_beside_the_assumed_ones(page, url_with_log):
    await page.goto(url_with_log)
    tokens = page.get_by_label("Tokens per request")
    await expect(tokens).to_have_accessible_description("From your log: 2100")
    await expect(page.locator(".checks")).to_contain_text("Savings factor")
    await page.goto(f"{url_with_log}/budget")
    await expect(page.locator("#memory .hero")).to_have_text("47 users")


async def figures(page):
    """Every text that the page gives each marked figure."""
    pairs = await page.locator("[data-figure]").evaluate_all(
        "parts => parts.map(part => [part.dataset.figure, part.textContent])"
    )
    return {(key, " ".join(text.split())) for key, text in pairs}


async def test_open_pages_follow_a_growing_log_and_agree_on_every_figure(page, tmp_path):
    log = over_a_day(logged(pods=6, rps=9, requests=600))
    records = msgspec.json.Encoder().encode_lines
    with running_ui(tmp_path) as address:
        await page.goto(f"{address}/report")
        await expect(page.get_by_role("status")).to_contain_text("Waiting for requests")
        (tmp_path / "log.fleet").write_bytes(records(log.snapshots))
        with (tmp_path / "log.jsonl").open("ab", buffering=0) as file:
            file.write(records(log.decisions[:1]))
            await expect(page.locator(".summary")).to_contain_text("served 1 request,")
            file.write(records(log.decisions[1:]))
        await expect(page.locator(".summary")).to_contain_text(
            "served 624 requests", timeout=90_000
        )
        for path in PATHS:
            await page.goto(address + path)
            await expect(page.locator("main")).not_to_contain_text(MONEY)

        await page.goto(address)
        await page.get_by_label("GPU", exact=True).select_option("A100")
        await page.get_by_label("GPUs per replica").fill("2")
        await page.get_by_label("Dollars per GPU hour").fill("1.25")
        inputs = "$2.50 a replica-hour: 2 × A100 (given) at $1.25 an hour (given)"
        await expect(page.locator(".money")).to_contain_text(inputs)
        shown = []
        for path in PATHS:
            await page.goto(address + path)
            shown.append(await figures(page))
        await expect(page.locator(".money")).to_contain_text(inputs)
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Save this report").click()
        await (await download.value).save_as(mailed := tmp_path / "mailed.html")
    await page.goto(mailed.as_uri())
    report = await figures(page)

    assert len(dict(report)) == len(report)
    assert all(each <= report for each in shown)
    savings, affinity, budget, _ = ({key.rpartition("/")[2] for key, _ in s} for s in shown)
    assert savings >= {"advised_pods", "replicas_freed", "annual_savings_usd", "miss_cut", "worth"}
    assert affinity >= {"miss_cut", "shared_share", "requests"}
    assert budget >= {"concurrency", "peak_kv"}


async def test_printed_report_has_the_replicas_to_remove(page, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_report(full_report("10.0.0.7:8000")), encoding="utf-8")
    await page.goto(file.as_uri())
    await page.emulate_media(media="print")
    await expect(page.get_by_role("row", name="10.0.0.7:8000 90 1,200")).to_be_visible()


async def test_markup_in_a_tenant_name_stays_text(page, url_with_log):
    await page.goto(f"{url_with_log}/report")
    await expect(page.locator("bdi")).to_have_text(MARKUP)
    await expect(page.locator("main").locator("img, script, kbd")).to_have_count(0)


@pytest.mark.parametrize("path", PATHS)
async def test_pages_fit_a_phone(page, url_with_log, path):
    await page.set_viewport_size(PHONE)
    await page.goto(url_with_log + path)
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


async def test_mailed_report_is_one_styled_file_with_charts_and_no_script(page, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_report(full_report(MARKUP)), encoding="utf-8")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.set_viewport_size(PHONE)
    await page.goto(file.as_uri())
    await expect(page.locator(".summary b")).to_have_css("font-weight", "650")
    await expect(page.get_by_role("img")).to_have_count(4)
    await expect(page.locator("img, script, kbd")).to_have_count(0)
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert requests == [file.as_uri()]


async def test_port_in_use_gets_one_line(url):
    port = url.rpartition(":")[2]
    second = subprocess.run([*UI, "--port", port], capture_output=True, text=True, timeout=60)
    assert (second.returncode, second.stderr.count("\n")) == (2, 1)
    assert "--port" in second.stderr
