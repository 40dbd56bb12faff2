"""Our Envoy as the service sees it: its child under --listen, or a sidecar that shares a folder."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from picker.discovery import PoolMember
from picker.envoy.admin import EnvoyAdmin
from picker.envoy.config import render_envoy_config
from picker.envoy.folder import EnvoyFolder, private_folder, takers
from picker.envoy.process import EnvoyProcess
from picker.envoy.routes import check_api_keys
from picker.envoy.settings import EnvoySettings
from picker.tasks import supervise


class ManagedEnvoy:
    """Keeps Envoy's files up to date and, given an address to listen on, runs it too."""

    def __init__(
        self,
        settings: Callable[[], EnvoySettings],
        listen: tuple[str, int] | None,
        shared: Path | None,
        pool: Mapping[str, PoolMember],
        cleanup: AsyncExitStack,
    ) -> None:
        self._settings = settings
        self._cleanup = cleanup
        check_api_keys(settings())
        # The chart's sidecar has its admin socket in the shared folder. A child's is kept private.
        home = shared if shared and not listen else cleanup.enter_context(private_folder())
        self._admin = EnvoyAdmin(home)
        self.folder = EnvoyFolder(shared or home, settings())
        self._child = None
        if listen:
            config = render_envoy_config(settings(), listen, takers(pool), self.folder)
            self._child = EnvoyProcess(config, home)

    @property
    def is_down(self) -> bool:
        return self._child is not None and not self._child.listening

    async def start(self, on_exit: Callable[[], None]) -> None:
        self._cleanup.callback(supervise(partial(self.folder.follow, self._settings)).cancel)
        if self._child:
            self._cleanup.push_async_callback(self._child.stop)
            await self._child.start()
            self._cleanup.callback(supervise(partial(self._child.supervise, on_exit)).cancel)

    async def refuse_new_clients(self) -> bool:
        """False if Envoy is not ours to close."""
        if self._child:
            await self._child.refuse_new_clients()
        return self._child is not None

    async def open_answers(self) -> int | None:
        """How many answers our exit would cut. None if a child that runs does not say."""
        if self._child and not self._child.is_running:
            return 0
        count = await self._admin.open_answers()
        return count if self._child else count or 0
