"""A running picker's own checks, through real Envoy, on its page, metrics and log."""

import itertools
import json
from types import SimpleNamespace

import pytest
from playwright.async_api import async_playwright

from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import send
from tests.support.picker_process import PickerProcess
from tests.support.programs import tool
from tests.support.waiting import until, wait_until

MARKUP = '"></td></style><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}'
MARKER = "marker7f3a"

# Each pod serves a model of its own, so that a test can aim requests at it.
MODELS = [
    "fickle",
    "healthy",
    "silent",
    "lossy",
    "stale",
    "mute",
    "forgetful",
    "sick",
    "leaving",
    "mended",
    MARKUP,
]
_seeds = itertools.count()


@pytest.fixture(scope="module")
def pool(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("status")
    pods = {name: pod(model=name, adapters=(), force_usage=True) for name in MODELS}
    pods["spare"] = pod(model="sick", adapters=(), force_usage=True)
    pods["eventless"] = pod(model="eventless", adapters=(), events=False)
    file = folder / "endpoints"
    with in_background(*pods.values()) as run:
        file.write_text("\n".join(each.endpoint for each in pods.values()))

        def switch(name, **faults):
            async def on_its_loop():
                pods[name].switch(**faults)

            run(on_its_loop())

        with PickerProcess(folder, "--endpoints-file", file, "--tokenizer", tokenizer) as picker:
            yield SimpleNamespace(picker=picker, pods=pods, switch=switch, file=file, run=run)


def status(pool):
    return json.loads(pool.picker.admin("/status.json")[1])


def found(pool, name, kind="findings"):
    endpoint = pool.pods[name].endpoint if name else None
    return [each["check"] for each in status(pool)[kind] if each["endpoint"] == endpoint]


def facts(pool, name):
    rows = {each["endpoint"]: each for each in status(pool)["pods"]}
    return rows.get(pool.pods[name].endpoint, {})


def ask(pool, model, text=None, **fields):
    body = chat(text or words(f"fresh {next(_seeds)}", 400), model=model, **fields)
    with send(pool.picker.port, CHAT, body) as response:
        response.read()
        return response.status


def test_a_healthy_pod_shows_its_hit_rate_and_no_finding(pool):
    text = MARKER + words("healthy", 400)

    def hits_are_shown():
        assert ask(pool, "healthy", text, cache_salt=MARKER, stream=True) == 200
        shown = facts(pool, "healthy")
        return (shown.get("hit_rate") or 0) > 0.5 and shown["reports_cached_tokens"] and shown

    shown = wait_until(hits_are_shown)

    assert (shown["events"], shown["tokens"]["state"], shown["trust"]) == ("arriving", "equal", 1)
    wait_until(lambda: found(pool, "healthy") == found(pool, "healthy", "advice") == [])
    [model] = [each for each in status(pool)["models"] if each["model"] == "healthy"]
    assert (model["pods"], model["failed"]) == (1, 0)
    assert model["requests"] > 1
    assert model["hit_rate"] > 0.4
    assert status(pool)["picker"]["policy"] == "cost"
    pages = [pool.picker.admin(path)[1] for path in ("/status", "/status.json", "/metrics")]
    assert MARKER not in "".join([*pages, pool.picker.output()])


def test_faults_under_traffic_are_each_found(pool):
    expected = {
        "silent": "silent_events",
        "mended": "silent_events",
        "lossy": "lost_events",
        "mute": "no_cached_tokens",
        "forgetful": "low_trust",
        "fickle": "wrong_events",
        "sick": "set_aside",
    }
    wait_until(lambda: facts(pool, "lossy"))
    pool.switch("silent", events="lose")
    pool.switch("mended", events="lose")
    pool.switch("lossy", events="corrupt")
    pool.switch("mute", cached_tokens="omit")
    pool.switch("sick", requests="fail")
    repeated = words("repeated", 400)
    ask(pool, "forgetful", repeated)
    wait_until(lambda: facts(pool, "forgetful")["events"] == "arriving")
    pool.switch("forgetful", events="lose")

    def seen_under_traffic():
        for name in ("silent", "mended", "lossy", "sick"):
            ask(pool, name)
        ask(pool, "mute", repeated)
        for name in ("forgetful", "fickle"):
            send(pool.pods[name].port, "/reset_prefix_cache", b"").read()
            ask(pool, name, repeated)
        return all(check in found(pool, name) for name, check in expected.items())

    wait_until(seen_under_traffic, timeout_s=120)

    for check in expected.values():
        assert pool.picker.metric("picker_findings", check=check, severity="problem") >= 1
    assert status(pool)["ok"] is False

    # A restart repairs each of them, and no request is needed to show it.
    repaired = ["mended", "lossy", "mute", "forgetful", "sick"]
    for name in repaired:
        pool.run(pool.pods[name].restart())
    wait_until(lambda: not any(found(pool, name) for name in repaired))
    assert found(pool, "silent") == ["silent_events"]


def test_a_finding_is_logged_once_as_it_appears_and_once_as_it_clears(pool):
    picker, endpoint = pool.picker, pool.pods["stale"].endpoint

    pool.switch("stale", metrics="fail")
    wait_until(lambda: found(pool, "stale") == ["stale_metrics"])
    assert picker.metric("picker_pod_findings", endpoint=endpoint, severity="problem") == 1
    pool.switch("stale", metrics="ok")
    wait_until(lambda: found(pool, "stale") == [])

    assert picker.output().count(f"problem stale_metrics on {endpoint}") == 1
    assert picker.output().count(f"cleared stale_metrics on {endpoint}") == 1


def test_a_departed_pod_leaves_no_series_and_no_finding(pool):
    endpoint = pool.pods["leaving"].endpoint
    pool.switch("leaving", events="cut")
    wait_until(lambda: found(pool, "leaving") == ["no_events"])

    staying = [line for line in pool.file.read_text().split() if line != endpoint]
    pool.file.write_text("\n".join(staying))

    wait_until(lambda: f'"{endpoint}"' not in pool.picker.admin("/metrics")[1])
    assert f'"{endpoint}"' not in pool.picker.admin("/status.json")[1]


def test_a_token_fallback_is_named_with_its_cause(tmp_path):
    with (
        in_background(only := pod()),
        PickerProcess(tmp_path, "--endpoints", only.endpoint) as picker,
    ):
        only.switch(tokenize="refuse")
        pool = SimpleNamespace(picker=picker, pods={"only": only})

        wait_until(lambda: ask(pool, "simulated", stream=True) == 200 and found(pool, None))

        [finding] = status(pool)["findings"]
        assert (finding["check"], "pod_denied" in finding["problem"]) == ("token_fallback", True)
        assert "--pod-api-key-file" in finding["fix"]
        assert sorted(found(pool, "only", "advice")) == ["no_stream_usage", "pods_tokenise"]


def test_the_page_cannot_be_posted_to(pool):
    assert send(pool.picker.metrics_port, "/status", b"").status == 405


async def test_the_page_shows_findings_and_markup_stays_text(pool):
    chromium = tool("chromium")
    wait_until(lambda: found(pool, "eventless") == ["no_events"])
    url, faults, requests = f"http://127.0.0.1:{pool.picker.metrics_port}/status", [], []
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=chromium)).new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))
        await page.goto(f"{url}?paused")

        def row(name):
            header = page.get_by_role("rowheader", name=pool.pods[name].endpoint, exact=True)
            return page.get_by_role("row").filter(has=header)

        assert await row(MARKUP).locator(".models").text_content() == MARKUP
        assert await page.locator("img, script").count() == 0
        assert await row("eventless").locator(".bad").all_text_contents() == ["none"]
        problem = page.locator(".problem", has_text=pool.pods["eventless"].endpoint)
        assert "--kv-events-config" in await problem.text_content()
        await page.set_viewport_size({"width": 360, "height": 740})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        models = page.get_by_role("region", name="Models")
        assert await models.get_by_role("rowheader", name=MARKUP).count() == 1
        assert await page.locator("meta[http-equiv]").count() == 0
        await page.get_by_role("link", name="Resume").click()
        await until(lambda: len(requests) >= 3)
    assert (faults, requests[:3]) == ([], [f"{url}?paused", url, url])
