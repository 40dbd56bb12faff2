"""Records tests/fixtures/sglang from real servers: `python -m tests.sglang.record_fixtures`."""

import base64
import json
import re
from pathlib import Path
from random import Random

import zmq

from tests.sglang.servers import MODEL, call, real_sglang

FOLDER = Path(__file__).parents[1] / "fixtures" / "sglang"
KEY = {"authorization": "Bearer pod-key"}
FLAGS = ("--api-key", "pod-key", "--enable-response-store", "--max-queued-requests", 4)

_SETTINGS_KEPT = ("version", "kv_events", "disable_radix_cache", "disaggregation_mode", "page_size")
_SERIES_KEPT = re.compile(
    r"sglang:(num_r|num_q|token_usage|page_size|max_total|prefill_eff|realtime_tok|cached_tok"
    r"|prompt_tokens_total|per_stage_req_latency_seconds_(sum|count))"
)


def prompts():
    """Each step's name and fields. The last ones overflow the cache."""
    rng = Random(0)

    def ids(count):
        return [rng.randrange(100, 40_000) for _ in range(count)]

    first = ids(50)
    yield "cold", {"input_ids": first}
    yield "warm", {"input_ids": first}
    yield "branch", {"input_ids": first[:37] + ids(20)}
    yield "prefix", {"input_ids": first[:32]}
    yield "salted", {"input_ids": (salted := ids(40)), "cache_salt": "a"}
    yield "unsalted", {"input_ids": salted}
    yield "salted_again", {"input_ids": salted + ids(9), "cache_salt": "a"}
    for _ in range(2):
        yield "filler", {"input_ids": ids(450)}
    yield "evicted", {"input_ids": first}
    yield "salted_last", {"input_ids": salted, "cache_salt": "a"}


def record_events(server, name):
    info = json.loads(call(f"{server.url}/server_info", None, KEY)[1])
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(f"tcp://127.0.0.1:{info['kv_events']['endpoint_port_base']}")
        socket.poll(1000)

        def batches():
            while socket.poll(1000):
                yield [base64.b64encode(frame).decode() for frame in socket.recv_multipart()]

        call(f"{server.url}/flush_cache", {}, KEY)
        steps = [{"step": "flush", "batches": list(batches())}]
        for step, fields in prompts():
            body = {**fields, "sampling_params": {"max_new_tokens": 2, "temperature": 0}}
            counts = json.loads(call(f"{server.url}/generate", body, KEY)[1])["meta_info"]
            cached = {"cached_tokens": counts["cached_tokens"]}
            steps.append({"step": step, **fields, **cached, "batches": list(batches())})
    _write_lines(name, steps)
    return {key: info[key] for key in _SETTINGS_KEPT}


def record_responses(server):
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "Name a tide."}]}
    asks = {
        "/generate": {"text": "The tide " * 12, "sampling_params": {"max_new_tokens": 2}},
        "/v1/chat/completions": {**chat, "max_tokens": 2},
        "/v1/messages": {**chat, "max_tokens": 2},
        "/v1/responses": {"model": MODEL, "input": "Name a tide.", "max_output_tokens": 2},
    }
    usage = {"/v1/chat/completions": {"stream_options": {"include_usage": True}}}
    lines = []
    for path, body in asks.items():
        call(server.url + path, body, KEY)  # So that both that follow hit alike.
        for fields in ({}, {"stream": True, **usage.get(path, {})}):
            answer = call(server.url + path, body | fields, KEY)[1].decode()
            lines.append({"path": path, "stream": bool(fields), "body": answer})
    _write_lines("responses.jsonl", lines)


def record(tokens_server, pages_server):
    record_events(tokens_server, "kv_events_1.jsonl")
    settings = record_events(pages_server, "kv_events_16.jsonl")
    (FOLDER / "server_info.json").write_text(json.dumps(settings))
    record_responses(pages_server)
    (FOLDER / "models.json").write_bytes(call(f"{pages_server.url}/v1/models", None, KEY)[1])
    page = call(f"{pages_server.url}/metrics")[1].decode().splitlines(keepends=True)
    (FOLDER / "metrics.txt").write_text("".join(filter(_SERIES_KEPT.match, page)))


def _write_lines(name, values):
    lines = (json.dumps(value, separators=(",", ":")) + "\n" for value in values)
    (FOLDER / name).write_text("".join(lines))


if __name__ == "__main__":
    with real_sglang(1, 16, flags=FLAGS) as servers:
        record(*servers)
