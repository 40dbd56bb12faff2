"""One HTTP request's ext-proc stream, as a state machine without I/O."""

import secrets
import uuid
from collections.abc import Iterable
from enum import Enum, auto

from google.protobuf.message import DecodeError

from picker.extproc import messages_pb2 as wire
from picker.extproc import names, own_envoy, replies
from picker.extproc.budget import ORDINARY_BODY_BYTES, BodyBudget
from picker.extproc.events import (
    Event,
    OwnAnswer,
    ProtocolError,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
    Route,
)
from picker.extproc.fields import addresses, attribute, integer, metadata, read_headers
from picker.extproc.model_name import NameRestorer

_ROUTING_HEADERS = frozenset(names.ROUTING_HEADERS)


class _State(Enum):
    NEW = auto()
    COLLECTING = auto()
    PICKING = auto()
    FORWARDED = auto()
    OVER = auto()


class Exchange:
    """One ext-proc stream's state: messages go in, and events and replies come out.

    It goes from NEW through COLLECTING and PICKING to FORWARDED, or to OVER if we answer the
    request ourselves. While COLLECTING we withhold the reply to the headers, unless the client will
    send no body without it: see `send_headers_ahead`.
    """

    def __init__(
        self, max_body_bytes: int, *, test_headers: bool = False, budget: BodyBudget | None = None
    ) -> None:
        self._budget = budget
        self._reserved_bytes = 0
        self._own_route: str | None = None
        self._destination_only = False
        self._headers_went_ahead = False
        self._asked_for_time = False
        self._test_headers = test_headers
        self._max_body_bytes = max_body_bytes
        self._state = _State.NEW
        # A proxy that announces no modes is taken to run full duplex, as gateways do.
        # A proxy that announces no body modes is taken to run full duplex.
        self._request_mode = self._response_mode = wire.FULL_DUPLEX_STREAMED
        self._headers: dict[str, str] = {}
        self._added_headers: dict[str, str] = {}
        self._subset: tuple[str, ...] | None = None
        self._chunks: list[bytes] = []
        self._body_bytes = 0
        self._completed_by = "request_headers"
        self._edit: NameRestorer | None = None
        self._debug_headers: dict[str, str] = {}
        # Set once our own Envoy has been given a pod. It reports the response under this key.
        self.report_key: bytes | None = None

    @property
    def echoes_response(self) -> bool:
        """Whether the reply to a response chunk is just that chunk, so a transport may send it."""
        return self._response_mode == wire.FULL_DUPLEX_STREAMED and self._edit is None

    @property
    def watches_response(self) -> bool:
        return False

    @property
    def over(self) -> bool:
        """Whether the stream is ours to end, as we have answered the request ourselves."""
        return self._state is _State.OVER

    @property
    def is_timed(self) -> bool:
        """Whether the proxy will soon go on without our answer, unless we ask for more time."""
        waits = self._state in (_State.COLLECTING, _State.PICKING)
        return waits and self._own_route is not None and not self._asked_for_time

    def ask_for_time(self, seconds: float) -> bytes:
        """Envoy grants this once."""
        self._asked_for_time = True
        return replies.more_time(min(round(seconds), own_envoy.MAX_WAIT_S))

    @property
    def awaits_continue(self) -> bool:
        """Whether the client may be keeping its body back until a pod says `100 Continue`."""
        if self._state is not _State.COLLECTING or self._chunks or self._headers_went_ahead:
            return False
        expects = self._headers.get("expect", "").lower() == "100-continue"
        return expects and self._request_mode == wire.FULL_DUPLEX_STREAMED

    def request_without_body(self) -> RequestRead:
        return RequestRead(self._headers, b"", self._subset, body_is_hidden=True)

    def send_headers_ahead(self, route: Route) -> bytes:
        """Lets the headers go to a pod. The body is still collected, and waits for `forward`."""
        self._headers_went_ahead = True
        # The body may yet be edited, and with it the answer.
        remove = ("content-length", "accept-encoding")
        return self._headers_reply(route, self._added_headers | route.headers, remove)

    def receive(self, raw: bytes) -> list[Event]:
        try:
            message = wire.ProxyMessage.FromString(raw)
        except DecodeError:
            raise ProtocolError("the message is not valid protobuf") from None
        return self._handle(message, message.WhichOneof("phase"))

    def _handle(self, message: wire.ProxyMessage, phase: str | None) -> list[Event]:
        match phase, self._state:
            case "response_body", _:
                return self._response_body(message.response_body)
            case "request_headers", _State.NEW:
                return self._request_headers(message)
            case "request_body" | "request_trailers", _State.COLLECTING:
                return self._collect(message, phase)
            case "request_body", _State.FORWARDED:
                return [*self._pass_on(phase, message.request_body, self._request_mode)]
            case "request_trailers", _State.FORWARDED:
                return [replies.unchanged(phase)]
            case "response_headers", _:
                return self._response_headers(message)
            case "response_trailers", _:
                return [ResponseEnded(), *self._rest_of_edit(), replies.unchanged(phase)]
        raise ProtocolError(f"{phase or 'an empty message'} came out of order")

    def forward(self, route: Route) -> list[bytes]:
        self._state = _State.FORWARDED
        if route.debug_headers:
            self._debug_headers = route.debug_headers | {names.DEBUG_ENDPOINT: route.endpoint}
        if self._own_route:
            self.report_key = secrets.token_hex(8).encode()
        elif route.renamed:
            self._edit = NameRestorer(*route.renamed)
        body, phase = self._chunks.pop(), self._completed_by
        self.release()
        overwrite = self._added_headers | route.headers
        # An answer that is to be edited has to come uncompressed.
        remove = ["accept-encoding"] if route.renamed else []
        if phase == "request_headers":
            return [self._headers_reply(route, overwrite, remove)]
        if route.body is not None:
            body = route.body
            overwrite["content-length"] = str(len(body))
            remove.append("content-encoding")
        if self._request_mode != wire.FULL_DUPLEX_STREAMED:
            return [self._routing_reply(phase, route, overwrite, remove, route.body)]
        if phase == "request_body":
            overwrite["content-length"] = str(len(body))
            rest = replies.echo(phase, body, ends=True)
        else:
            chunks = replies.echo("request_body", body, ends=False) if body else []
            rest = [*chunks, replies.unchanged(phase)]
        if self._headers_went_ahead:
            return rest
        return [self._headers_reply(route, overwrite, remove), *rest]

    def answer(self, answer: OwnAnswer) -> list[bytes]:
        self._state = _State.OVER
        self.release()
        if self._destination_only and names.NGINX_HEADER in self._headers:
            # NGINX takes an answer of ours for a failure, and under FailOpen serves the request.
            return [replies.changed("request_headers", destination=names.NGINX_FAILING_UPSTREAM)]
        return [replies.own_answer(answer)]

    def release(self) -> None:
        """Lets go of the request's body. The driver calls this too, however the stream ends."""
        self._chunks.clear()
        if self._budget:
            self._budget.give_back(self._reserved_bytes + self._budget.redeem(self))
        self._reserved_bytes = 0

    def _reserve(self, body_bytes: int) -> bool:
        if self._budget is None:
            return True
        self._reserved_bytes += self._budget.redeem(self)
        if body_bytes > self._reserved_bytes:
            if not self._budget.grow(self._reserved_bytes, body_bytes):
                return False
            self._reserved_bytes = body_bytes
        return True

    def _read_proxy(self, message: wire.ProxyMessage) -> None:
        """What kind of proxy this is, from a stream's first message."""
        route_name = attribute(message, names.ROUTE_NAME)
        if route_name in (names.FAIL_OPEN_ROUTE, names.FAIL_CLOSED_ROUTE):
            self._own_route = route_name
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode

    def _request_headers(self, message: wire.ProxyMessage) -> list[Event]:
        self._read_proxy(message)
        headers = self._headers = read_headers(message.request_headers)
        self._destination_only = not (
            ":method" in headers or ":path" in headers or message.HasField("protocol_config")
        )
        if not (headers.get(names.REQUEST_ID) or self._destination_only):
            headers[names.REQUEST_ID] = self._added_headers[names.REQUEST_ID] = str(uuid.uuid4())
        if self._test_headers and names.TEST_SELECTION in headers:
            self._subset = addresses([headers[names.TEST_SELECTION]])
        self._read_subset(message)
        declared_bytes = integer(headers.get("content-length")) or 0
        # NGINX reads no reply until it has sent the body.
        if declared_bytes > self._max_body_bytes and not self._destination_only:
            return self._too_large()
        if message.request_headers.end_of_stream:
            return self._complete("request_headers")
        if not self._body_comes_first():
            return self._complete("request_headers", body_is_hidden=True)
        self._state = _State.COLLECTING
        # In full duplex the reply is withheld, since it releases the request.
        if self._request_mode == wire.FULL_DUPLEX_STREAMED:
            return []
        # The body will come as one message. An ordinary one counts only once it is here, so that
        # uploads that stall cannot take its room.
        is_large = declared_bytes > ORDINARY_BODY_BYTES
        if is_large and self._budget and not self._budget.promise(self, declared_bytes):
            return self._too_large(for_now=True)
        added, self._added_headers = self._added_headers, {}
        return [self._headers_reply(None, added)]

    def _body_comes_first(self) -> bool:
        """Whether the proxy will show us the body before it needs a destination."""
        # A tunnel's client sends nothing until the pod has answered. A POST is never taken for
        # one, or an `upgrade` header would let its body past our checks.
        method = self._headers.get(":method")
        tunnel = method == "CONNECT" or (method == "GET" and "upgrade" in self._headers)
        return not tunnel and self._request_mode not in (wire.NONE, wire.STREAMED)

    def _collect(self, message: wire.ProxyMessage, phase: str) -> list[Event]:
        self._read_subset(message)
        if phase == "request_trailers":
            return self._complete(phase)
        chunk = message.request_body
        self._chunks.append(chunk.body)
        self._body_bytes += len(self._chunks[-1])
        if self._body_bytes > self._max_body_bytes:
            return self._too_large()
        if not self._reserve(self._body_bytes):
            return self._too_large(for_now=True)
        if chunk.end_of_stream or self._request_mode != wire.FULL_DUPLEX_STREAMED:
            return self._complete(phase)
        return []

    def _complete(self, phase: str, *, body_is_hidden: bool = False) -> list[Event]:
        self._state = _State.PICKING
        self._completed_by = phase
        self._chunks = [body := b"".join(self._chunks)]
        proxy = self._own_route, self._destination_only
        return [RequestRead(self._headers, body, self._subset, body_is_hidden, *proxy)]

    def _too_large(self, *, for_now: bool = False) -> list[Event]:
        self._state = _State.PICKING
        return [RequestTooLarge(self._headers, for_now, self._own_route)]

    def _headers_reply(
        self, route: Route | None, overwrite: dict[str, str], remove: Iterable[str] = ()
    ) -> bytes:
        # Setting a header replaces a client's copy, whatever order a proxy works in.
        replaced = {*overwrite, names.DESTINATION} if route else overwrite
        spoofed = sorted(_ROUTING_HEADERS.intersection(self._headers).difference(replaced))
        return self._routing_reply("request_headers", route, overwrite, [*spoofed, *remove])

    def _routing_reply(
        self,
        phase: str,
        route: Route | None,
        overwrite: dict[str, str],
        remove: list[str],
        body: bytes | None = None,
    ) -> bytes:
        key, path = self.report_key, self._headers.get(":path", "")
        return replies.changed(
            phase,
            remove=remove,
            overwrite=overwrite,
            body=body,
            destination=",".join([route.endpoint, *route.runners_up])
            if route and not key
            else None,
            for_own_envoy=own_envoy.instructions(route, path, key) if route and key else None,
        )

    def _read_subset(self, message: wire.ProxyMessage) -> None:
        value = metadata(message, names.SUBSET_NAMESPACE, names.SUBSET)
        if value is not None:
            items = value.list_value.values if value.HasField("list_value") else [value]
            self._subset = addresses([item.string_value for item in items])

    def _response_headers(self, message: wire.ProxyMessage) -> list[Event]:
        headers = read_headers(message.response_headers)
        served = metadata(message, names.LB_NAMESPACE, names.SERVED)
        served_by = (served and served.string_value) or attribute(message, names.UPSTREAM_ADDRESS)
        events: list[Event] = [ResponseStarted(integer(headers.get(":status")), headers, served_by)]
        ended, compressed = message.response_headers.end_of_stream, "content-encoding" in headers
        if ended:
            events.append(ResponseEnded())
        if ended or compressed or self._response_mode == wire.NONE:
            self._edit = None
        shown = {names.TEST_SERVED: served_by} if self._test_headers and served_by else {}
        if self._debug_headers:
            shown |= self._debug_headers | ({names.DEBUG_ENDPOINT: served_by} if served_by else {})
        remove = ["content-length"] if self._edit else []
        return [*events, replies.changed("response_headers", remove=remove, overwrite=shown)]

    def _response_body(self, chunk: wire.Chunk) -> list[Event]:
        events: list[Event] = [ResponseData(chunk.body)]
        if chunk.end_of_stream:
            events.append(ResponseEnded())
        if self._edit is None:
            events += self._pass_on("response_body", chunk, self._response_mode)
        elif self._response_mode == wire.FULL_DUPLEX_STREAMED:
            edited = self._edit(chunk.body, chunk.end_of_stream)
            events += replies.echo("response_body", edited, ends=chunk.end_of_stream)
        else:
            # A buffered body is whole, even when trailers follow it.
            last = chunk.end_of_stream or self._response_mode == wire.BUFFERED
            events.append(replies.changed("response_body", body=self._edit(chunk.body, last)))
        return events

    def _rest_of_edit(self) -> list[bytes]:
        if self._edit is None or self._response_mode != wire.FULL_DUPLEX_STREAMED:
            return []
        rest = self._edit(b"", True)
        return replies.echo("response_body", rest, ends=False) if rest else []

    @staticmethod
    def _pass_on(phase: str, chunk: wire.Chunk, mode: int) -> list[bytes]:
        if mode == wire.FULL_DUPLEX_STREAMED:
            return replies.echo(phase, chunk.body, ends=chunk.end_of_stream)
        return [replies.unchanged(phase)]
