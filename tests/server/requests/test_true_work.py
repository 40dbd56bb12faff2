"""Through a running picker: its metrics and its report agree with a simulated pod's counters."""

import asyncio

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from picker.analysis.report.build import build_report
from tests.support.chats import CHAT, chat, pod, words
from tests.support.picker_process import PickerProcess


async def test_samples_and_scored_prompts_are_counted_as_the_engine_counts_them(tmp_path):
    warm, cold = words("warm", 500), words("cold", 500)
    bodies = [
        chat(warm),
        *[chat(warm, prompt_logprobs=0)] * 4,
        chat(warm, echo=True),
        chat(cold, n=3),
        chat(warm),
    ]
    async with pod() as engine, aiohttp.ClientSession() as http:
        picker = PickerProcess(tmp_path, "--endpoints", engine.endpoint)
        await asyncio.to_thread(picker.__enter__)
        try:
            for body in bodies:
                async with http.post(picker.url + CHAT, json=body) as response:
                    await response.read()
            last = (await asyncio.to_thread(picker.decisions, len(bodies)))[-1]
            ours = [picker.metric(f"picker_{name}_tokens_total") for name in ("prompt", "cached")]
            gauge = picker.metric("picker_hit_rate", kind="measured")
        finally:
            await asyncio.to_thread(picker.__exit__)
        async with http.get(f"{engine.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
    theirs = {sample.name[5:-6]: sample.value for each in families for sample in each.samples}
    assert last["predicted_cached_tokens"] == last["cached_tokens"] > 0
    assert ours == [theirs["prompt_tokens"], theirs["prefix_cache_hits"]]
    rate = pytest.approx(theirs["prefix_cache_hits"] / theirs["prefix_cache_queries"], abs=0.01)
    assert gauge == rate
    assert build_report([picker.log_dir]).hit_rate.measured == rate
