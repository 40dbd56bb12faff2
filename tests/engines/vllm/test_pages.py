"""Parsing a pod's metrics, models and event sources."""

import json
import math
import re
from pathlib import Path
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from picker.core.facts import PodMetrics, ServedModel
from picker.engines.engine import PageTooLargeError, Source
from picker.engines.pod_api import parse_models
from picker.engines.vllm.event_sources import parse_sources, plan_sources
from picker.engines.vllm.metrics import MAX_LABELS, MAX_SAMPLES, MetricsPage

FIXTURES = Path(__file__).parents[2] / "fixtures" / "vllm"


def scan_metrics(page):
    return MetricsPage(page).total


def test_recorded_metrics_page_fills_every_field():
    metrics = scan_metrics((FIXTURES / "metrics.txt").read_bytes())
    unset = {name for name, value in msgspec.structs.asdict(metrics).items() if value is None}
    assert unset == {"match_unit", "speculates"}
    assert (metrics.block_size, metrics.cache_tokens, metrics.prefix_caching) == (32, 768, True)
    computed = metrics.prompt_tokens_total - metrics.cache_hit_tokens_total
    assert metrics.prefill_tokens_total == computed > 0


def test_waiting_is_not_added_to_its_own_breakdown(shared_data):
    metrics = scan_metrics((shared_data / "vllm" / "metrics_load.txt").read_bytes())
    assert (metrics.running, metrics.waiting, metrics.cache_tokens) == (4, 3, 75 * 128)


def test_engines_add_up_but_their_usage_is_averaged():
    page = "".join(
        f'vllm:num_requests_waiting{{engine="{rank}"}} {waiting}\n'
        f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {usage} 1700000000\r\n'
        f'vllm:cache_config_info{{block_size="16",mamba_block_size="9",num_gpu_blocks="22"}} 1\n'
        for rank, waiting, usage in ((0, 1, 0.5), (1, 50, 1.0))
    )
    assert scan_metrics(page.encode()) == PodMetrics(
        waiting=51, kv_usage=0.75, block_size=16, cache_tokens=320
    )


@pytest.mark.parametrize("stated", ["", 'kv_cache_size_tokens="1600",'])
def test_a_rank_is_credited_with_its_own_cache_alone(stated):
    labels = f'block_size="16",{stated}num_gpu_blocks="400"'  # The blocks of all four.
    lines = (f'vllm:cache_config_info{{{labels},engine="{rank}"}} 1\n' for rank in range(4))
    page = MetricsPage("".join(lines).encode())

    assert (page.of(2).cache_tokens, page.total.cache_tokens) == (99 * 16, 4 * 99 * 16)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "many", ""])
def test_unusable_value_is_unknown(value):
    page = f"vllm:num_requests_running {value}\nprocess_start_time_seconds {value}\n"
    page += 'vllm:cache_config_info{block_size="None",num_gpu_blocks="0"} 1\n'
    assert scan_metrics(page.encode()) == PodMetrics()


@given(st.dictionaries(st.text(max_size=20), st.integers(0, 10**9), min_size=1))
def test_sum_matches_whatever_the_labels_hold(running_by_label):
    registry = CollectorRegistry()
    gauge = Gauge("vllm:num_requests_running", "Help", ["model_name"], registry=registry)
    for label, running in running_by_label.items():
        gauge.labels(label + '"} 7 ').set(running)
    assert scan_metrics(generate_latest(registry)).running == sum(running_by_label.values())


@given(st.binary(max_size=30))
def test_any_bytes_give_a_sane_value_or_none(junk):
    page = b"vllm:kv_cache_usage_perc %s\nvllm:cache_config_info{%s} 1" % (junk, junk)
    usage = scan_metrics(page).kv_usage
    assert usage is None or (math.isfinite(usage) and 0 <= usage <= 1)
    assert parse_models(junk) is None
    assert not parse_sources(junk, "10.0.0.4")


def test_old_adapter_series_hide_neither_the_newest_nor_what_follows():
    line = b'vllm:lora_requests_info{max_lora="2",running_lora_adapters="a%d"} %d\n'
    page = b"".join(line % (n, n) for n in range(MAX_SAMPLES + 1))
    parsed = MetricsPage(page + b'vllm:cache_config_info{block_size="16"} 1')
    assert (parsed.adapters, parsed.total.block_size) == (({f"a{MAX_SAMPLES}"}, 2), 16)


@pytest.mark.parametrize(
    ("page", "limit", "cause"),
    [
        (lambda n: b"vllm:num_requests_running 1\n" * n, MAX_SAMPLES, "20000 samples"),
        (lambda n: b"vllm:num_requests_running{%s} 1" % (b'a="b",' * n), MAX_LABELS, "256 labels"),
        (lambda n: b'vllm:num_requests_running{a="%s"} 1' % (b"b" * n), (64 << 10) - 6, "64 KiB"),
    ],
)
def test_page_past_a_limit_is_refused_and_not_read_in_part(page, limit, cause):
    assert scan_metrics(page(limit)).running
    with pytest.raises(PageTooLargeError, match=cause):
        MetricsPage(page(limit + 1))


def test_damaged_page_gives_sane_values():
    whole, rng = (FIXTURES / "metrics.txt").read_bytes(), Random(0)
    places = [match.start() for match in re.finditer(rb"(?m)^vllm:(num_req|kv_|cache_)", whole)]
    junk = [b'"', b"\\", b"}", b"\n", b"\xff", b" 1e999 ", b" -1 ", b',engine="999999"', b""]
    for _ in range(300):
        page = bytearray(whole)
        for place in rng.sample(places, 4):
            at = place + rng.randrange(120)
            page[at : at + rng.randrange(4)] = rng.choice(junk)
        parsed = MetricsPage(bytes(page))
        for engine in (None, *parsed.dp_ranks):
            values = msgspec.structs.astuple(parsed.of(engine))
            assert all(value is None or 0 <= value < math.inf for value in values)


def test_recorded_models_and_sources():
    models = parse_models((FIXTURES / "models.json").read_bytes())
    assert models == (ServedModel("smol", "HuggingFaceTB/SmolLM2-135M-Instruct", None, 512),)
    page = (FIXTURES / "kv_event_sources.json").read_bytes()
    source, listed = parse_sources(page, "127.0.0.1")[0], json.loads(page)["0"]
    assert listed["endpoint"].endswith(f":{source.port}")
    assert listed["replay_endpoint"].endswith(f":{source.replay_port}")


@given(st.lists(st.builds(ServedModel, st.text(), st.none() | st.text(), st.none() | st.text())))
def test_models_survive_the_round_trip(models):
    data = [{"id": each.name, "root": each.root, "parent": each.parent, "x": 1} for each in models]
    assert parse_models(json.dumps({"data": data}).encode()) == tuple(models)


def sources_of(endpoint, **fields):
    return parse_sources(json.dumps({0: {"endpoint": endpoint, **fields}}).encode(), "10.0.0.4")


@pytest.mark.parametrize(
    ("endpoint", "port"),
    [
        ("tcp://*:5557", 5557),
        ("tcp://[::]:5557", 5557),
        ("tcp://10.0.0.4:6000", 6000),
        ("tcp://10.0.0.5:5557", None),
        ("tcp://localhost:5557", None),
        ("tcp://picker.svc:5557", None),
        ("ipc:///run/events", None),
        ("tcp://*:70000", None),
    ],
)
def test_only_a_port_on_the_pod_itself_is_taken(endpoint, port):
    assert sources_of(endpoint) == {0: Source(port, None)}


@given(st.text(max_size=12), st.text("0123456789²-", max_size=7))
def test_any_advertised_address_gives_a_valid_port_or_none(host, port):
    for named in (host, "*"):
        found = sources_of(f"tcp://{named}:{port}")[0].port
        assert found is None or 0 < found < 65536


def test_pod_with_events_off_is_not_dialled_even_with_the_flag():
    assert plan_sources(sources_of("tcp://*:5557", enable_kv_cache_events=False), 5557) == {}


def test_flag_port_rises_with_the_rank_and_never_overflows():
    plan = plan_sources({0: Source(1, 2), 1: Source(3, 4)}, 65535)
    assert [(source.port, source.replay_port) for source in plan.values()] == [
        (65535, 2),
        (None, 4),
    ]
