"""How much work one attempt to read a prompt may take.

A request is tried on the event loop, then on the threads for ordinary prompts, then on the thread
for large ones. An attempt that would pass its limits gives up early, and the next one takes over.
So a costly prompt never holds up a cheap one, whatever the size of its body.
"""

import sys
from typing import Final

from msgspec import Struct

MAX_RENDER_S: Final = 0.5


class TooMuchWorkError(Exception):
    """The prompt needs more than this attempt's `Effort`."""


class Effort(Struct, frozen=True, kw_only=True):
    containers: int  # JSON objects and arrays in the body.
    items: int  # Messages, parts, calls and tools, each a few µs of Python.
    render_s: float  # CPU time in the chat template.
    new_chars: int  # Text to tokenise, less the stretches whose ids are known.
    pod_bytes: int  # The body, if a pod is to tokenise it. That takes it about 1 µs a byte.


FULL: Final = Effort(
    containers=sys.maxsize,
    items=sys.maxsize,
    render_s=MAX_RENDER_S,
    new_chars=sys.maxsize,
    pod_bytes=sys.maxsize,
)
ORDINARY: Final = Effort(
    containers=32_768, items=4096, render_s=0.05, new_chars=1 << 20, pod_bytes=256 << 10
)
# A hop to a thread costs more than reading a long prompt whose start was seen before.
QUICK: Final = Effort(
    containers=4096, items=256, render_s=0.003, new_chars=64 << 10, pod_bytes=ORDINARY.pod_bytes
)
