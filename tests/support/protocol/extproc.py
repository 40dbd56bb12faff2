"""Messages as a proxy would send them."""

from picker.extproc import messages_pb2 as wire


def headers(fields, *, phase="request_headers", end=False, mode=None, subset=None, served=None):
    message = wire.ProxyMessage()
    target = getattr(message, phase)
    target.end_of_stream = end
    for name, value in fields.items():
        raw = value if isinstance(value, bytes) else value.encode()
        target.headers.headers.add(key=name.encode(), raw_value=raw)
    if mode is not None:
        message.protocol_config.request_body_mode = mode
        message.protocol_config.response_body_mode = mode
    if served:
        metadata = message.metadata_context.filter_metadata["envoy.lb"]
        metadata["x-gateway-destination-endpoint-served"] = served
    return _with_subset(message, subset)


def post(path="/v1/completions", extra=None, **options):
    return headers({":method": "POST", ":path": path, **(extra or {})}, **options)


def response(status=200, kind="application/json", **options):
    fields = {":status": str(status), "content-type": kind}
    return headers(fields, phase="response_headers", **options)


def body(data, *, phase="request_body", end=True, subset=None):
    message = wire.ProxyMessage(**{phase: wire.Chunk(body=data, end_of_stream=end)})
    return _with_subset(message, subset)


def trailers(phase):
    return wire.ProxyMessage(**{phase: wire.Trailers()}).SerializeToString()


def parse(raw):
    return wire.Reply.FromString(raw)


def phase_of(reply):
    return reply.WhichOneof("phase")


def set_headers(reply):
    changes = getattr(reply, phase_of(reply)).response.header_mutation
    return {
        each.header.key.decode(): each.header.raw_value.decode() for each in changes.set_headers
    }


def echoed(reply):
    return getattr(reply, phase_of(reply)).response.body_mutation.streamed_response


def destination(reply):
    return reply.dynamic_metadata["envoy.lb"]["x-gateway-destination-endpoint"]


def _with_subset(message, subset):
    if subset is not None:
        hint = message.metadata_context.filter_metadata["envoy.lb.subset_hint"]
        hint["x-gateway-destination-endpoint-subset"] = subset
    return message.SerializeToString()
