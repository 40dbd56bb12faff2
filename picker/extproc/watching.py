"""An exchange that only watches: it changes nothing, and makes the proxy wait for nothing."""

from picker.extproc import messages_pb2 as wire
from picker.extproc import replies
from picker.extproc.events import Event, OwnAnswer, RequestRead, Route
from picker.extproc.exchange import Exchange
from picker.extproc.fields import read_headers

_REQUEST_PHASES = ("request_headers", "request_body", "request_trailers")


class WatchingExchange(Exchange):
    """Meant for Envoy's observability mode. Attached in line, it passes everything straight on."""

    _has_emitted = False
    _wants_body = True
    _only_observing = False

    @property
    def echoes_response(self) -> bool:
        return False

    @property
    def is_timed(self) -> bool:
        return False

    @property
    def watches_response(self) -> bool:
        """Whether a response chunk needs no reply, so a transport may hand it straight on."""
        return self._has_emitted and self._only_observing

    def forward(self, route: Route) -> list[bytes]:
        self.release()
        return []

    def answer(self, answer: OwnAnswer) -> list[bytes]:
        return []

    def _handle(self, message: wire.ProxyMessage, phase: str | None) -> list[Event]:
        self._only_observing = message.observability_mode
        if phase in _REQUEST_PHASES:
            events = self._watch_request(message, phase)
        else:
            # A pod can answer before the upload has ended.
            events = self._emit_request(b"") + super()._handle(message, phase)
        if message.observability_mode:
            return [event for event in events if not isinstance(event, bytes)]
        return events

    def _watch_request(self, message: wire.ProxyMessage, phase: str) -> list[Event]:
        events: list[Event] = []
        if phase == "request_headers":
            self._read_proxy(message)
            self._headers = read_headers(message.request_headers)
            events.append(replies.unchanged(phase))
            whole = message.request_headers.end_of_stream or self._request_mode == wire.NONE
        elif phase == "request_body":
            chunk = message.request_body
            if not message.observability_mode:
                events += self._pass_on(phase, chunk, self._request_mode)
            self._body_bytes += len(chunk.body)
            if self._wants_body and self._has_room():
                self._chunks.append(chunk.body)
            else:
                self._wants_body = False
                self.release()
            whole = chunk.end_of_stream
        else:
            events.append(replies.unchanged(phase))
            whole = True
        return events + self._emit_request(b"".join(self._chunks)) if whole else events

    def _has_room(self) -> bool:
        return self._body_bytes <= self._max_body_bytes and self._reserve(self._body_bytes)

    def _emit_request(self, body: bytes) -> list[Event]:
        if self._has_emitted:
            return []
        self._has_emitted, self._wants_body = True, False
        self._chunks.clear()
        return [RequestRead(self._headers, body, None, own_route=self._own_route)]
