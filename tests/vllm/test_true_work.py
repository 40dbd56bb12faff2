"""The picker's counts beside a real server's own, for requests that are not one plain sequence."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from picker.analysis.report.build import build_report
from tests.prompts.cases import CHAT, COMPLETIONS, says
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import MODEL, real_vllm
from tests.vllm.test_true_tokens import post

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

WARM = "the tide and the north signal " * 25
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COUNTERS = ("prompt_tokens", "prompt_tokens_cached", "prefix_cache_queries", "prefix_cache_hits")
REQUESTS = {
    "plain": (COMPLETIONS, {"prompt": WARM}),
    **{f"scored {n}": (COMPLETIONS, {"prompt": WARM, "prompt_logprobs": 0}) for n in range(4)},
    "echo with logprobs": (COMPLETIONS, {"prompt": WARM, "echo": True, "logprobs": 0}),
    "echo alone": (COMPLETIONS, {"prompt": WARM, "echo": True}),
    "cold samples": (COMPLETIONS, {"prompt": f"a {WARM}", "n": 3}),
    "warm samples": (COMPLETIONS, {"prompt": WARM, "n": 3}),
    "streamed samples": (COMPLETIONS, {"prompt": f"b {WARM}", "n": 3, **STREAM}),
    "scored samples": (COMPLETIONS, {"prompt": WARM, "n": 2, "prompt_logprobs": 0}),
    "batch": (COMPLETIONS, {"prompt": [f"c {WARM}{end}" for end in "xyz"]}),
    "beams": (COMPLETIONS, {"prompt": WARM, "n": 2, "use_beam_search": True, "max_tokens": 4}),
    "truncated": (COMPLETIONS, {"prompt": WARM, "truncate_prompt_tokens": 70}),
    "chat": (CHAT, {"messages": [says("user", WARM)]}),
    "chat echo": (CHAT, {"messages": [says("user", WARM)], "echo": True}),
    "chat samples": (CHAT, {"messages": [says("user", f"d {WARM}")], "n": 3}),
    "plain again": (COMPLETIONS, {"prompt": WARM}),
}


def counters(server):
    families = text_string_to_metric_families(server.get("/metrics").decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return [values[f"vllm:{name}_total"] for name in COUNTERS]


@pytest.fixture(scope="module")
def server():
    with real_vllm(blocks=128) as [server]:
        yield server


def test_logged_tokens_and_hits_equal_the_engines_counters(server, tmp_path):
    with PickerProcess(tmp_path, "--endpoints", server.endpoint) as picker:
        start = before = counters(server)
        ours, theirs = {}, {}
        for number, (name, (path, fields)) in enumerate(REQUESTS.items(), start=1):
            body = {"model": MODEL, "max_tokens": 2, "ignore_eos": True, **fields}
            post(picker.url + path, body)
            record, after = picker.decisions(at_least=number)[-1], counters(server)
            tokens = record.get("engine_prompt_tokens", record["prompt_tokens"])
            hit = record.get("engine_cached_tokens", record["cached_tokens"])
            ours[name] = [tokens, hit, 0 if record.get("skips_cache") else tokens, hit]
            theirs[name], before = [a - b for a, b in zip(after, before, strict=True)], after
        for name in REQUESTS:
            # On a slow machine the picker pings the pod, with a prompt of one token.
            assert ours[name] == pytest.approx(theirs[name], abs=2), name
        assert record["predicted_cached_tokens"] == record["cached_tokens"] > 0
        tokens, cached, queries, hits = (a - b for a, b in zip(after, start, strict=True))
        assert picker.metric("picker_prompt_tokens_total") == pytest.approx(tokens, abs=8)
        assert picker.metric("picker_cached_tokens_total") == cached
        gauge = picker.metric("picker_hit_rate", kind="measured")
        assert gauge == pytest.approx(hits / queries, abs=0.01)
    rates = build_report([picker.log_dir]).hit_rate
    assert (rates.source, rates.measured) == ("responses", pytest.approx(hits / queries, abs=0.002))
