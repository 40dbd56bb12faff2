"""Reservations across replicas: telling peers of ours, and counting theirs.

A pick takes 8 bytes a block, and holds no prompt text or token id. It leaves about 1 ms later, so
two replicas that pick within that time do not see each other. Each replica keeps its own queue,
ejected pods and cache of token ids.
"""

import itertools
import time
from collections.abc import Collection, Iterator

from picker.core import KeyedPrompt, Prompt, Reservation, Router, pack_prompt, unpack_prompt
from picker.faults import surviving
from picker.replicas.link import Link
from picker.replicas.messages import (
    MAX_FRAME_BYTES,
    MAX_NAME_CHARACTERS,
    MAX_TOKENS,
    Finished,
    FirstToken,
    MalformedError,
    Message,
    Picked,
    ResponseStored,
    frame,
)

MAX_RESERVATIONS_PER_PEER = 50_000


class Announcer:
    """Tells peers of the router's reservations. It only queues bytes, so no request waits."""

    def __init__(self, links: Collection[Link]) -> None:
        self._links = links
        self._numbers = itertools.count()
        self._open: dict[Reservation, int] = {}
        self._prefilled: set[Reservation] = set()

    def started(self, reservation: Reservation) -> None:
        self._open[reservation] = next(self._numbers)
        frames: dict[bool, bytes] = {}
        for link in self._links:
            keyed = link.takes_keys
            if keyed not in frames:
                frames[keyed] = self._picked(reservation, keyed)
            link.send(frames[keyed])

    def first_token(self, reservation: Reservation) -> None:
        if reservation in self._open and reservation not in self._prefilled:
            self._prefilled.add(reservation)
            self._tell_all(FirstToken(self._open[reservation]))

    def finished(self, reservation: Reservation, served: bool, cached_tokens: int | None) -> None:
        self._prefilled.discard(reservation)
        if cached_tokens is not None and not 0 <= cached_tokens <= MAX_TOKENS:
            cached_tokens = None
        if (number := self._open.pop(reservation, None)) is not None:
            self._tell_all(Finished(number, served, cached_tokens))

    def response_stored(self, response_id: str, pod: str) -> None:
        if len(response_id) <= MAX_NAME_CHARACTERS:
            self._tell_all(ResponseStored(response_id, pod))

    def resend(self, link: Link) -> Iterator[None]:
        """Tells a new link of the open reservations, one for each step.

        News of one that has not been resent yet means nothing to the peer, and does no harm.
        """
        for reservation in list(self._open):
            if link.ended.is_set():
                return
            if reservation in self._open:
                prefilled = reservation in self._prefilled
                link.send(self._picked(reservation, link.takes_keys and not prefilled))
                if prefilled:
                    link.send(frame(FirstToken(self._open[reservation])))
            yield

    def _picked(self, reservation: Reservation, keyed: bool) -> bytes:
        inputs = reservation.candidate.inputs
        tokens = min(reservation.prompt.tokens, MAX_TOKENS) if reservation.prompt else None
        # Told late, a prefill would seem to have taken no time. So it is told as no work.
        cached = tokens if reservation in self._prefilled else inputs.cached_tokens
        keys = pack_prompt(reservation.pending) if keyed and reservation.pending else b""
        adapter, (count, other_tokens, skips_cache) = reservation.adapter, reservation.sequences
        return frame(
            Picked(
                reservation=self._open[reservation],
                pod=reservation.pod.name,
                streamed=reservation.streamed,
                prompt_tokens=tokens,
                cached_tokens=cached or 0,
                keys=keys if len(keys) < MAX_FRAME_BYTES // 2 else b"",
                adapter=adapter if len(adapter or "") <= MAX_NAME_CHARACTERS else None,
                split=reservation.split,
                sequences=(count, min(other_tokens, MAX_TOKENS), skips_cache),
            )
        )

    def _tell_all(self, message: Message) -> None:
        if self._links:
            data = frame(message)
            for link in self._links:
                link.send(data)


class PeerReservations:
    """The reservations that one link has told us of. They count for as long as it lasts."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._open: dict[int, Reservation] = {}

    def __len__(self) -> int:
        return len(self._open)

    def picked(self, pick: Picked) -> None:
        if pick.reservation in self._open or len(self._open) >= MAX_RESERVATIONS_PER_PEER:
            return
        reservation = self._router.adopt(
            *(pick.pod, _prompt_of(pick), pick.streamed, time.monotonic()),
            split=pick.split,
            cached_tokens=min(pick.cached_tokens, pick.prompt_tokens or 0),
            model=pick.adapter,
            sequences=pick.sequences,
        )
        if reservation is not None:
            self._open[pick.reservation] = reservation

    def first_token(self, news: FirstToken) -> None:
        if reservation := self._open.get(news.reservation):
            self._router.first_token(reservation, time.monotonic())

    def finished(self, news: Finished) -> None:
        if reservation := self._open.pop(news.reservation, None):
            # With no keys to go by, the pod's count can contradict nothing in our index.
            pending = reservation.pending
            keyed = pending is not None and len(pending.prompt.keys(pending.block_size)) > 0
            cached_tokens = news.cached_tokens if keyed else None
            self._router.finish(
                reservation, served=news.served, cached_tokens=cached_tokens, now_s=time.monotonic()
            )

    def release_all(self) -> Iterator[None]:
        """Ends the reservations, one for each step."""
        while self._open:
            with surviving("releasing a lost replica's request"):
                self._router.finish(self._open.popitem()[1], served=False)
            yield


def _prompt_of(pick: Picked) -> Prompt | None:
    if pick.prompt_tokens is None:
        return None
    if not pick.keys:
        return KeyedPrompt({}, tokens=pick.prompt_tokens, exact=False, tail_start=None)
    try:
        return unpack_prompt(pick.keys)
    except ValueError:
        raise MalformedError("a pick's keys cannot be read") from None
