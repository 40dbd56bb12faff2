"""The LoRA adapters that a pod can serve."""

from itertools import count

from loadgen.pod.settings import PodSettings

MAX_ADAPTERS = 1024


class Adapters:
    def __init__(self, settings: PodSettings) -> None:
        self.slots = settings.max_loras or len(settings.adapters)  # none: LoRA is off
        self._numbers = count(settings.hash_seed + 1)  # so that one name's id differs by pod
        self.ids: dict[str, int] = {}
        for name in settings.adapters:
            self.load(name)

    def load(self, name: str) -> None:
        self.ids[name] = next(self._numbers)

    def unload(self, name: str) -> None:
        del self.ids[name]
