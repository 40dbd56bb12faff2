"""Which LoRA adapters one pod has on its GPU, and what using another would cost."""

from collections import Counter, OrderedDict

# Estimates: copying an adapter to the GPU, and waiting for another's requests to end first.
_LOAD_S = 0.25
_SLOT_WAIT_S = 4.0
_SLOTS_IF_UNKNOWN = 64


class AdapterSlots:
    """The adapters that we believe are resident, least recently used first."""

    def __init__(self) -> None:
        self._slots = _SLOTS_IF_UNKNOWN
        # The metrics name only adapters with requests, but an idle one stays until pushed out.
        self._resident: OrderedDict[str, None] = OrderedDict()
        self._scraped: frozenset[str] = frozenset()
        self._open: Counter[str] = Counter()

    def cost_s(self, adapter: str) -> float:
        if adapter in self._resident:
            return 0.0
        in_use = self._scraped.union(self._open)
        must_wait = adapter not in in_use and len(in_use) >= self._slots
        return _LOAD_S + _SLOT_WAIT_S * must_wait

    def scraped(self, in_use: frozenset[str], slots: int | None) -> None:
        self._scraped = in_use
        self._slots = slots or _SLOTS_IF_UNKNOWN
        for adapter in sorted(in_use):
            self.touch(adapter)

    def start(self, adapter: str) -> None:
        self._open[adapter] += 1
        self.touch(adapter)

    def finish(self, adapter: str) -> None:
        self._open[adapter] -= 1
        if not self._open[adapter]:
            del self._open[adapter]

    def keep_only(self, listed: frozenset[str]) -> None:
        self._resident = OrderedDict.fromkeys(name for name in self._resident if name in listed)

    def touch(self, adapter: str) -> None:
        """Notes that an adapter has just been used, so that it is on the GPU."""
        self._resident[adapter] = None
        self._resident.move_to_end(adapter)
        while len(self._resident) > self._slots:
            self._resident.popitem(last=False)
