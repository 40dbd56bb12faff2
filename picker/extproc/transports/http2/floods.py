"""Bounds the frames that cost a connection's server work and carry none."""

from picker.extproc.transports.http2.frames import Code, Violation

# Pings, settings, empty frames, and streams that are refused, broken, or reset before any data.
MAX_IDLE_FRAMES_PER_S = 10_000


class IdleFrames:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._since_s = 0.0
        self._frames = 0

    def count(self, frames: int = 1) -> None:
        if self.now_s - self._since_s >= 1:
            self._since_s, self._frames = self.now_s, 0
        self._frames += frames
        if self._frames > MAX_IDLE_FRAMES_PER_S:
            raise Violation(Code.ENHANCE_YOUR_CALM, "too many frames that carry no work")
