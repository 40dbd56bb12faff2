"""The settings in force, which follow the config file while the picker runs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.discovery import parse_endpoints
from picker.errors import InputError
from picker.files import read_small_file
from picker.server.settings import Settings

_log = logging.getLogger(__name__)

RELOADED = frozenset(
    {
        *("policy", "overload_threshold", "split", "isolate_tenants", "endpoints"),
        *("priorities", "queue_budget", "queue_size", "queue_timeout"),
        *("ttft_slo", "tpot_slo", "admission_wait"),
    }
)
_POLL_S = 0.5


class ConfigFile(msgspec.Struct, frozen=True):
    path: Path
    reread: Callable[[], Settings]  # With the same flags and variables. Raises InputError.


class LiveConfig(Collector):
    def __init__(self, settings: Settings, file: ConfigFile | None = None) -> None:
        self._file = file
        self._loaded = self._content()
        self.settings = settings
        self.priorities = settings.priority_map
        self.error: str | None = None
        self.on_change: Callable[[Settings], None] = lambda _: None
        self.on_endpoints: Callable[[tuple[str, ...]], None] = lambda _: None
        self._asked = asyncio.Event()

    @property
    def has_file(self) -> bool:
        return self._file is not None

    @property
    def hash(self) -> str:
        return sha256(msgspec.json.encode(self.settings, enc_hook=str)).hexdigest()[:12]

    @property
    def policy(self) -> str:
        return "shadow" if self.settings.shadow else self.settings.policy

    def ask_to_reload(self) -> None:
        """Has `watch` read the file again at once, whether or not it has changed."""
        self._asked.set()

    async def watch(self) -> None:
        seen = self._loaded
        while self._file:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_S)
            # A file that is still being written could pass for a whole one.
            seen, before = await asyncio.to_thread(self._content), seen
            if self._asked.is_set() or seen == before != self._loaded:
                self._asked.clear()
                try:
                    await self._reload(self._file)
                except Exception:
                    self.error = "the picker faulted while reloading it; see the log"
                    raise
                self._loaded = seen

    async def _reload(self, file: ConfigFile) -> None:
        """Files are read on a thread, and all is checked before anything changes."""
        endpoints = None
        try:
            wanted = await asyncio.to_thread(file.reread)
            wanted.require_pool()
            changed = self._changes(wanted)
            waiting = [name for name in changed if not self._can_change(name, changed[name])]
            settings = replace(self.settings, **{n: changed[n] for n in changed.keys() - waiting})
            priorities = settings.priority_map
            if settings.endpoints and settings.endpoints != self.settings.endpoints:
                endpoints = parse_endpoints(settings.endpoints)
        except InputError as error:
            self.error = str(error)
            _log.error("the config in force stays, as the new one is bad: %s", error)
            return
        self.error = f"only a restart can change {_keys(waiting)}" if waiting else None
        if self.error:
            _log.warning("%s: %s", file.path, self.error)
        applied = _keys([name for name in changed if name not in waiting])
        if endpoints:
            self.on_endpoints(endpoints)
        self.settings, self.priorities = settings, priorities
        self.on_change(settings)
        outcome = f"changed {applied}" if applied else "changed nothing; flags and variables win"
        _log.info("config reloaded as %s: %s", self.hash, outcome)

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("picker_config_info", "In force.", labels=["hash", "policy"])
        info.add_metric([self.hash, self.policy], 1)
        yield info
        text = "1 while the config file is not wholly in force."
        yield GaugeMetricFamily("picker_config_stale", text, self.error is not None)

    def _changes(self, wanted: Settings) -> dict[str, object]:
        old = asdict(self.settings)
        return {name: value for name, value in asdict(wanted).items() if value != old[name]}

    def _can_change(self, name: str, value: object) -> bool:
        if name == "endpoints":
            # The list can change, but not the kind of pool.
            return bool(value and self.settings.endpoints)
        return name in RELOADED

    def _content(self) -> bytes | None:
        try:
            return read_small_file(self._file.path) if self._file else None
        except InputError:
            return None


def _keys(names: list[str]) -> str:
    return ", ".join(name.replace("_", "-") for name in names)
