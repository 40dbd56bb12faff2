"""How a running service gives way to a new one on the same --listen address.

They meet on an abstract Unix socket that is named for the address, so it needs no file and is as
unique as the port. Each checks that the other runs as the same user.

    old: an `Offer`, with its listening sockets, this one among them
    new: one byte, once its Envoy listens too and so gets every new client (see envoy/port.py)
    old: hangs up once its Envoy's port is closed, and drains

If the new one hangs up instead, the old one carries on. A third waits until the old one has hung
up, so no more than two Envoys ever listen. Two releases speak this: add fields, and change none.

Any number of old services can be draining. Each counts in `picker_peers` until it exits, and the
new one's counters start from zero. An old HTTP/1 connection closes after its next answer. An idle
one closes when the old service exits, so a request sent at that instant fails, as at any idle
timeout. The OpenAI and Anthropic clients retry it.
"""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable

import msgspec

from picker.discovery import join_endpoint
from picker.errors import InputError
from picker.sockets import bound_socket, readable

_log = logging.getLogger(__name__)

Address = tuple[str, int]

_OFFER_S = 60.0
_SUCCESSOR_S = 180.0  # Longer than the slowest start.
_MAX_OFFER_BYTES = 64 << 10
_MAX_SOCKETS = 16


class Offer(msgspec.Struct, frozen=True):
    pid: int
    is_stopping: bool
    addresses: list[Address]  # Of the sockets that come with it, after the meeting socket.
    doors: list[str]  # Its workers', which give the new ones their index.
    secret: bytes


class Succession:
    """This service's ports: taken from a predecessor or opened, and one day offered on."""

    def __init__(self, listen: Address, *, replace: bool, can_hand_over: bool) -> None:
        self.predecessor: Offer | None = None
        self.has_successor = False  # One is starting.
        self._listen = listen
        self._inherited: dict[Address, socket.socket] = {}
        self._held: dict[Address, socket.socket] = {}
        self._link: socket.socket | None = None
        self._meeting: socket.socket | None = None
        self._name = f"\0picker {join_endpoint(*listen)}"
        if sys.platform == "linux" and can_hand_over:
            self._meet_predecessor(replace)

    def hold(self, flag: str, address: Address) -> socket.socket:
        inherited = self._inherited.pop(address, None)
        self._held[address] = inherited or bound_socket(flag, *address)
        self._held[address].listen(socket.SOMAXCONN)
        return self._held[address]

    def claim_listen_address(self) -> None:
        """Envoy would share the port with another, so it must be free or our predecessor's."""
        for unused in self._inherited.values():
            unused.close()
        if self.predecessor:
            return
        bound_socket("--listen", *self._listen).close()
        if sys.platform == "linux":
            self._meeting = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            try:
                self._meeting.bind(self._name)
            except OSError:
                address = join_endpoint(*self._listen)
                raise InputError(f"--listen: another picker is using {address}") from None
            self._meeting.listen()

    def close(self) -> None:
        for each in (self._link, self._meeting, *self._held.values()):
            if each:
                each.close()

    def dismiss_predecessor(self) -> None:
        if self._link:
            with contextlib.suppress(OSError):
                self._link.send(b".")

    async def wait_for_successor(
        self, offer: Callable[[list[Address]], Offer], give_way: Callable[[], Awaitable[None]]
    ) -> None:
        """Returns once one has taken over, and `give_way` has closed our ports."""
        if self._link:
            await readable(self._link)
            self._link.close()
            self._link = None
        if (meeting := self._meeting) is None:
            return await asyncio.Future()
        meeting.setblocking(False)
        while True:
            link, _ = await asyncio.get_running_loop().sock_accept(meeting)
            with link:
                if _is_our_user(link) and await self._court(link, meeting, offer(list(self._held))):
                    await give_way()
                    return self.close()

    async def _court(self, link: socket.socket, meeting: socket.socket, offer: Offer) -> bool:
        """Makes the offer, and says whether it was taken."""
        self.has_successor = True
        try:
            sockets = [each.fileno() for each in (meeting, *self._held.values())]
            socket.send_fds(link, [msgspec.json.encode(offer)], sockets)
            async with asyncio.timeout(_SUCCESSOR_S):
                await readable(link)
            return bool(link.recv(1))
        except OSError:
            return False
        finally:
            self.has_successor = False

    def _meet_predecessor(self, replace: bool) -> None:
        address = join_endpoint(*self._listen)
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.settimeout(_OFFER_S)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(link)
            try:
                link.connect(self._name)
                if not _is_our_user(link):
                    raise InputError(f"--listen: another user's picker is using {address}")
                data, descriptors, _, _ = socket.recv_fds(link, _MAX_OFFER_BYTES, _MAX_SOCKETS)
            except TimeoutError:
                raise InputError(f"--listen: the picker on {address} does not answer") from None
            except OSError:
                return  # There is none, or it has just exited.
            if not data:
                return
            sockets = [on_failure.enter_context(socket.socket(fileno=each)) for each in descriptors]
            offer = msgspec.json.decode(data, type=Offer)
            if not (replace or offer.is_stopping):
                raise InputError(
                    f"--listen: cannot listen on {address}: a picker (process {offer.pid}) serves "
                    "there. Add --replace to take over from it"
                )
            on_failure.pop_all()
        for each in sockets:
            each.set_inheritable(False)
        self.predecessor, self._link, self._meeting = offer, link, sockets[0]
        self._inherited = dict(zip(offer.addresses, sockets[1:], strict=True))
        _log.info("taking over from the picker in process %d", offer.pid)


def _is_our_user(link: socket.socket) -> bool:
    credentials = struct.Struct("iII")  # The process, the user and the group.
    said = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(said)[1] == os.geteuid())
