"""A span for each pick, in the caller's trace. The usual OTEL_* variables apply."""

import os
import time

from picker import __version__
from picker.errors import InputError
from picker.records import DecisionRecord
from picker.server.requests import RequestResult

_NS = 1_000_000_000
_EXPORT_TIMEOUT_S = 3
_ATTRIBUTES = (
    *("id", "request_id", "policy", "reason", "endpoint", "rank", "token_source", "prompt_tokens"),
    *("predicted_cached_tokens", "best_cached_tokens", "cached_tokens", "priority", "queued_s"),
)


class Tracer:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise InputError(
                "--otlp-endpoint needs OpenTelemetry: install the picker again with its `otel` "
                'extra, as in pip install ".[otel]"'
            ) from None
        name = os.environ.get("OTEL_SERVICE_NAME", "picker")
        resource = Resource.create({"service.name": name, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("picker", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def add(self, record: DecisionRecord, result: RequestResult) -> None:
        """Made once the request has ended, off its path, with the times of the pick."""
        if result.pick_started_s is None:
            return
        values = {f"picker.{name}": getattr(record, name) for name in _ATTRIBUTES}
        values |= {"gen_ai.request.model": record.model, "http.response.status_code": record.status}
        # The client's `tracestate` is left out: the SDK would log a malformed one.
        parent = {"traceparent": result.headers.get("traceparent", "")}
        offset_s = result.arrival_time - result.arrival_s
        span = self._tracer.start_span(
            "picker.pick",
            self._propagator.extract(parent),
            attributes={k: v for k, v in values.items() if isinstance(v, str | int | float)},
            start_time=int((offset_s + result.pick_started_s) * _NS),
        )
        span.end(int((offset_s + (result.picked_s or time.monotonic())) * _NS))

    def close(self) -> None:
        self._provider.shutdown()
