"""A written pool whose host names each stand for all of their addresses, as those change."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Mapping
from concurrent import futures

from picker.discovery.endpoints import canonical_address, host_of, is_host_name, join_endpoint
from picker.discovery.pool import PoolMember
from picker.errors import InputError

LOOK_UP_S = 2.0
# A container's name resolves within seconds of its start, and a mistyped one never will.
START_UP_WAIT_S = 5.0
MAX_ADDRESSES = 1024  # Of one name.
_RETRY_S = 0.25
_POLL_S = 0.02
_THREADS = 8
_NAMES_SHOWN = 5

_Pool = Mapping[str, PoolMember]

_log = logging.getLogger(__name__)


def look_up(name: str) -> tuple[str, ...]:
    """A name's addresses, or none if the look-up fails. It blocks.

    Nothing says which IPv6 address is the same host as which IPv4 one, so only one family counts.
    That is IPv4 where there is any, as vLLM listens on nothing else by default.
    """
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ()
    found = set()
    for *_, (host, *_) in answers:
        with contextlib.suppress(InputError):
            found.add(canonical_address(str(host)))
    ipv4 = {address for address in found if ":" not in address}
    return tuple(sorted(ipv4 or found)[:MAX_ADDRESSES])


class NamedPool:
    """The entries that the user wrote, and the pods that they stand for now.

    Look-ups have threads of their own, so a resolver that hangs holds up no other work.
    """

    def __init__(self, entries: _Pool) -> None:
        self.pods: _Pool = {}
        self._entries: _Pool = {}
        self._addresses: dict[str, tuple[str, ...]] = {}  # Each name's last good answer.
        self._failing: set[str] = set()
        self._logged: set[str] = set()
        self._asked: dict[str, futures.Future[tuple[str, ...]]] = {}
        self._threads = futures.ThreadPoolExecutor(_THREADS, "look-up")
        self._rewritten = asyncio.Event()
        self._names: set[str] = set()
        self.rewrite(entries)

    @property
    def unresolved(self) -> tuple[str, ...]:
        """The first few names whose latest look-up failed."""
        return tuple(sorted(self._failing & self._names)[:_NAMES_SHOWN])

    def rewrite(self, entries: _Pool) -> None:
        """Takes new entries, which `follow` applies."""
        self._entries = entries
        self._names = set(filter(is_host_name, map(host_of, entries)))
        self._rewritten.set()

    def resolve(self, wait_s: float) -> None:
        """Finds the first pods, and blocks. Raises InputError if `wait_s` passes with none."""
        deadline_s = time.monotonic() + wait_s
        while True:
            self._ask()
            futures.wait(self._asked.values(), START_UP_WAIT_S)
            self._take_answers()
            self.pods = self._expand()
            if self.pods or not self._entries:
                return
            if time.monotonic() >= deadline_s:
                self.close()
                self.require_every_name()
            time.sleep(_RETRY_S)

    def require_every_name(self) -> None:
        if names := self.unresolved:
            shown = ", ".join(repr(name[:80]) for name in names)
            raise InputError(f"cannot resolve the host name {shown}: is it spelt right, and up?")

    async def follow(self, on_change: Callable[[_Pool], None]) -> None:
        """Reports each change to `pods`, until cancelled."""
        while True:
            self._log_failures()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_UP_S if self._names else None):
                    await self._rewritten.wait()
            await self._refresh()
            pods = self._expand()
            # Entries that stand for nothing are more likely a typo than a wish for no pods.
            if pods != self.pods and (pods or not self._entries):
                on_change(pods)
                self.pods = pods

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _refresh(self) -> None:
        """Looks every name up. An edit waits only for the names that it brings."""
        awaited, deadline_s = self._names, time.monotonic() + LOOK_UP_S
        self._ask()
        while True:
            if self._rewritten.is_set():
                self._rewritten.clear()
                self._ask()
                awaited = self._names - self._addresses.keys() - self._failing
                deadline_s = time.monotonic() + LOOK_UP_S
            if all(self._asked[name].done() for name in awaited) or time.monotonic() > deadline_s:
                return self._take_answers()
            await asyncio.sleep(_POLL_S)

    def _ask(self) -> None:
        for name in self._names - self._asked.keys():
            self._asked[name] = self._threads.submit(look_up, name)

    def _take_answers(self) -> None:
        """A look-up that is still under way is left to a later round."""
        for name, answer in list(self._asked.items()):
            if not answer.done():
                if name not in self._addresses:
                    self._failing.add(name)
            elif addresses := self._asked.pop(name).result():
                self._addresses[name] = addresses
                self._failing.discard(name)
            else:
                self._failing.add(name)
        self._failing &= self._names
        self._addresses = {n: found for n, found in self._addresses.items() if n in self._names}

    def _expand(self) -> _Pool:
        listed: dict[str, list[PoolMember]] = {}
        for entry, member in self._entries.items():
            host, port = host_of(entry), int(entry.rpartition(":")[2])
            for address in self._addresses.get(host, ()) if host in self._names else (host,):
                listed.setdefault(join_endpoint(address, port), []).append(member)
        return {endpoint: _merged(members) for endpoint, members in listed.items()}

    def _log_failures(self) -> None:
        for name in sorted(self._failing - self._logged):
            kept = "its last addresses stay" if name in self._addresses else "it has no pods yet"
            _log.warning("cannot resolve the host name %s, so %s; still trying", name, kept)
        for name in sorted((self._logged - self._failing) & self._names):
            _log.info("the host name %s resolves now", name)
        self._logged = set(self._failing)


def _merged(members: list[PoolMember]) -> PoolMember:
    """One pod that several entries stand for. It has the marks of them all."""
    roles = {member.role for member in members if member.role != "both"}
    cordoned = any(member.cordoned for member in members)
    return PoolMember(cordoned=cordoned, role=roles.pop() if len(roles) == 1 else "both")
