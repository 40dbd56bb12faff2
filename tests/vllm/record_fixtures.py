"""Records tests/fixtures/vllm from one real server: `python -m tests.vllm.record_fixtures`."""

import base64
import json
import random
import time
import urllib.error
import urllib.request
from pathlib import Path

import zmq

from tests.support.real_vllm import BLOCK_SIZE, real_vllm

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "vllm"
NAME = "smol"
QUIET_MS = 700


def post(server, path, body):
    request = urllib.request.Request(
        server.url + path, json.dumps(body).encode(), {"content-type": "application/json"}
    )
    try:
        response = urllib.request.urlopen(request, timeout=300)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, dict(response.headers), response.read().decode()


def encoded(frames):
    return [base64.b64encode(frame).decode() for frame in frames]


def event_steps():
    rng = random.Random(1)

    def fresh(count):
        return [rng.randrange(1000, 40000) for _ in range(count)]

    first, exact, seed = fresh(100), fresh(2 * BLOCK_SIZE), fresh(50)
    yield "cold", first, {}
    yield "warm", first, {}
    yield "branch", first[:64] + fresh(40), {}
    yield "shorter_than_a_block", fresh(20), {}
    for step in ("exact_multiple_cold", "exact_multiple_again", "exact_multiple_third"):
        yield step, exact, {}
    yield "salt_cold", first, {"cache_salt": "tenant-a"}
    yield "salt_warm", first, {"cache_salt": "tenant-a"}
    yield "other_salt", first, {"cache_salt": "tenant-b"}
    answer = yield "decode", seed, {"max_tokens": 50, "return_token_ids": True}
    yield "turn_after_decode", seed + answer["choices"][0]["token_ids"] + fresh(10), {}
    yield "evict_some", fresh(400), {}
    yield "duplicate_after_eviction", [*exact, *fresh(5)], {}
    yield "first_after_eviction", first, {}
    yield "evict_all_but_the_newest", fresh(500), {}
    yield "evict_a_tail", fresh(190), {}
    yield "first_after_more_eviction", first, {}
    yield "first_request_after_reset", fresh(40), {}
    yield "cold_after_reset", first, {}
    yield "warm_after_reset", first, {}


def record_events(server, subscriber):
    lines = []

    def note(step, kind, **fields):
        lines.append({"t": round(time.time(), 4), "step": step, "kind": kind, **fields})

    steps, answer = event_steps(), None
    while True:
        try:
            step, prompt, extra = steps.send(answer)
        except StopIteration:
            return lines
        if step == "first_request_after_reset":
            server.reset_cache()
        body = {"model": NAME, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        body |= {"ignore_eos": True, **extra}
        note(step, "request", path="/v1/completions", body=body)
        status, _, text = post(server, "/v1/completions", body)
        answer = json.loads(text)
        while subscriber.poll(QUIET_MS):
            frames = subscriber.recv_multipart()
            note(step, "zmq", seq=int.from_bytes(frames[1]), frames=encoded(frames))
        note(step, "response", status=status, body=answer)


def record_replay(dealer, start_seq):
    sent, received = [b"", start_seq.to_bytes(8)], []
    dealer.send_multipart(sent)
    while dealer.poll(5000):
        frames = dealer.recv_multipart()
        received.append(encoded(frames))
        if not frames[-1]:
            break
    return {"start_seq": start_seq, "socket": "DEALER", "sent": encoded(sent), "received": received}


def record_responses(server):
    text = "Größe 42: explain how a tide mill stores energy, in three steps. " * 4
    messages = [{"role": "user", "content": text}]
    with_usage = {"stream": True, "stream_options": {"include_usage": True}}
    shapes = {
        "completions": ("/v1/completions", {"prompt": text, "max_tokens": 4}),
        "chat": ("/v1/chat/completions", {"messages": messages, "max_tokens": 4}),
        "responses": ("/v1/responses", {"input": text, "max_output_tokens": 4}),
        "messages": ("/v1/messages", {"messages": messages, "max_tokens": 4}),
    }
    cases = []
    for name, (path, body) in shapes.items():
        cases.append((name, path, body))
        cases.append((f"{name}_stream", path, body | {"stream": True}))
        if name in ("completions", "chat"):
            cases.append((f"{name}_stream_usage", path, body | with_usage))
    cases.append(("unknown_model", "/v1/completions", {"model": "absent", "prompt": "Hi"}))
    cases.append(("too_long", "/v1/completions", {"prompt": [1000] * 600}))
    for name, path, body in cases:
        request = {"model": NAME, "temperature": 0, **body}
        status, headers, answer = post(server, path, request)
        yield {
            "name": name,
            "path": path,
            "request": request,
            "status": status,
            "headers": headers,
            "body": answer,
        }


def write_lines(name, lines):
    (FOLDER / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def main():
    with (
        real_vllm(blocks=25, max_tokens=512, flags=("--served-model-name", NAME)) as [server],
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
        context.socket(zmq.DEALER) as dealer,
    ):
        sources = server.get("/kv_event_sources")
        subscriber.subscribe(b"")
        subscriber.connect(json.loads(sources)["0"]["endpoint"])
        dealer.connect(json.loads(sources)["0"]["replay_endpoint"])
        time.sleep(1)
        events = record_events(server, subscriber)
        last_seq = max(line["seq"] for line in events if line["kind"] == "zmq")
        write_lines("kv_events.jsonl", events)
        starts = (0, last_seq, last_seq + 100)
        write_lines("kv_replay.jsonl", [record_replay(dealer, start) for start in starts])
        write_lines("responses.jsonl", record_responses(server))
        (FOLDER / "kv_event_sources.json").write_bytes(sources)
        (FOLDER / "models.json").write_bytes(server.get("/v1/models"))
        (FOLDER / "metrics.txt").write_bytes(server.get("/metrics"))


if __name__ == "__main__":
    main()
