"""What fades on every pod at each pick. It is kept in arrays, by slot, so that takes no loop."""

import numpy as np


class Fading:
    def __init__(self) -> None:
        self._use(np.zeros((4, 0)))

    def reset(self, slot: int) -> None:
        if (missing := slot + 1 - len(self.busy)) > 0:
            self._use(np.pad(self._rows, ((0, 0), (0, missing))))
        self._rows[:, slot] = 0

    def fade(self, kept_intake: float, kept_if_busy: float, kept_if_idle: float) -> None:
        self.intake_tokens *= kept_intake
        self._evidence *= np.where(self.busy, kept_if_busy, kept_if_idle)

    def _use(self, rows: np.ndarray) -> None:
        self._rows = rows
        self._evidence = rows[:2]
        self.prefill_s, self.prefill_tokens, self.intake_tokens, self.busy = rows
