"""Puts the model name that a client asked for back into the answer, after a rewrite."""

import re

import msgspec

# A JSON string with how it ends (a quote, if it is whole), or a mark of JSON's structure.
_TOKEN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+("|\\?)|[{}\[\]:]')
# The streams of the Messages and Responses APIs name the model inside these.
_WRAPPERS = (b'"message"', b'"response"')
_MAX_STRING_BYTES = 2048  # A longer string is neither a key that matters nor a model's name.


class NameRestorer:
    """Edits a JSON answer or a stream of events, however it is cut into chunks.

    It follows the nesting, so that a `model` key in a tool call's input is left alone. Our own
    Envoy does the same in Lua.
    """

    def __init__(self, asked: str, served: str) -> None:
        self._asked, self._served = msgspec.json.encode(asked), msgspec.json.encode(served)
        self._depth = 0
        self._string = self._key = self._parent_key = b""
        self._open_string = b""  # The last chunk ended inside it.
        self._held_back = False  # Whether that string has yet to be sent.

    def __call__(self, chunk: bytes, is_last: bool) -> bytes:
        text = self._open_string + chunk
        sent, end = 0 if self._held_back else len(self._open_string), len(text)
        self._open_string, self._held_back = b"", False
        pieces: list[bytes] = []
        for match in _TOKEN.finditer(text):
            token, ending = match[0], match[1]
            if ending not in (None, b'"') and match.end() == len(text) and not is_last:
                is_short = len(token) <= _MAX_STRING_BYTES
                self._open_string = token if is_short else b'"?' + ending
                if is_short and self._at_model() and match.start() >= sent:
                    self._held_back, end = True, match.start()
                break
            if token == self._served and self._at_model():
                pieces += text[sent : match.start()], self._asked
                sent = match.end()
            self._follow(token)
        return b"".join([*pieces, text[sent:end]])

    def _at_model(self) -> bool:
        is_outermost = self._depth == 1 or (self._depth == 2 and self._parent_key in _WRAPPERS)
        return self._key == b'"model"' and is_outermost

    def _follow(self, token: bytes) -> None:
        if token in (b"{", b"["):
            self._depth += 1
            if self._depth == 2:
                self._parent_key = self._key
        elif token in (b"}", b"]"):
            self._depth = max(0, self._depth - 1)
        self._key = self._string if token == b":" else b""
        self._string = token
