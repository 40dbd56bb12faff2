"""Spans reach an OTLP collector, in the caller's trace."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_service

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

TRACE, UNSAMPLED, PARENT = "a1" * 16, "b2" * 16, "c3" * 8


class Collector(otlp_service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        for resource in request.resource_spans:
            self.spans += (span for scope in resource.scope_spans for span in scope.spans)
        return otlp.ExportTraceServiceResponse()


def test_each_sampled_pick_is_a_span_and_a_lost_collector_costs_no_request(
    tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    collector, server, pods = Collector(), grpc.server(ThreadPoolExecutor(1)), [pod()]
    otlp_service.add_TraceServiceServicer_to_server(collector, server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    body = chat("a private marker " + words("traced"))
    with in_background(*pods):
        flags = ["--endpoints", endpoints(pods), "--tokenizer", tokenizer, "--otlp-endpoint", url]
        with PickerProcess(tmp_path, *flags) as picker:
            parents = [f"00-{UNSAMPLED}-{PARENT}-00", "malformed", f"00-{TRACE}-{PARENT}-01"]
            records = [routed(picker, CHAT, body, {"traceparent": each})[1] for each in parents]
            wait_until(lambda: len(collector.spans) >= 2)
            server.stop(0).wait()
            assert routed(picker, CHAT, body)[1]["status"] == 200

    own, joined = collector.spans
    assert not own.parent_span_id
    assert (joined.trace_id.hex(), joined.parent_span_id.hex()) == (TRACE, PARENT)
    attributes = {each.key: each.value for each in joined.attributes}
    assert attributes["picker.id"].string_value == records[2]["id"]
    assert attributes["picker.reason"].string_value == "cache"
    assert attributes["picker.cached_tokens"].int_value == records[2]["cached_tokens"]
    start_s, end_s = joined.start_time_unix_nano / 1e9, joined.end_time_unix_nano / 1e9
    assert records[2]["time"] - 0.001 < start_s < end_s
    assert end_s < records[2]["time"] + records[2]["duration_s"]
    assert b"private marker" not in joined.SerializeToString()
