"""Snapshots of the index for a new replica: each pod's cache, and its place in the pod's events.

The newcomer asks for one part at a time. So neither loop is held for longer than a part takes, and
picks never queue behind more than one part.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from picker.core import CacheRestorer, Router, export_cache
from picker.engines import Fleet
from picker.replicas.link import Link
from picker.replicas.messages import (
    MAX_NAME_CHARACTERS,
    CacheWanted,
    End,
    Message,
    NextWanted,
    Part,
    ResponsesWanted,
    StoredPart,
    frame,
)

ANSWER_S = 5.0  # For each part.
_RESPONSES_PER_PART = 500


class SnapshotSender:
    """Sends snapshots over one link, a part for each question."""

    def __init__(
        self, router: Router, fleet: Fleet, link: Link, gone_models: dict[str, str]
    ) -> None:
        self._gone_models = gone_models
        self._router = router
        self._fleet = fleet
        self._link = link
        self._answers: Iterator[Message] = iter(())

    def answer(self, question: CacheWanted | ResponsesWanted | NextWanted, ready: bool) -> None:
        if isinstance(question, CacheWanted):
            self._answers = self._cache(question.pod) if ready else iter(())
        elif isinstance(question, ResponsesWanted):
            self._answers = self._responses() if ready else iter(())
        answer = next(self._answers, End(given=False))
        if isinstance(answer, End):
            self._answers = iter(())
        self._link.send(frame(answer))

    def _cache(self, name: str) -> Iterator[Message]:
        # Both are taken in this one step, so the position is exactly that of the cache.
        pod, position = self._router.pods.get(name), self._fleet.event_position(name)
        if pod is None or position is None or not self._link.shares_keys:
            return iter(())
        parts = map(Part, export_cache(pod.cache))
        return itertools.chain(parts, [End(given=True, position=position)])

    def _responses(self) -> Iterator[Message]:
        ids = list(self._router.stored_responses)
        for start in range(0, len(ids), _RESPONSES_PER_PART):
            yield StoredPart(
                {
                    each: pod
                    for each in ids[start : start + _RESPONSES_PER_PART]
                    if len(each) <= MAX_NAME_CHARACTERS
                    and (pod := self._router.pod_with_response(each))
                }
            )
        gone = self._gone_models.items()
        if short := {name: base for name, base in gone if len(name + base) <= MAX_NAME_CHARACTERS}:
            yield StoredPart({}, dict(itertools.islice(short.items(), _RESPONSES_PER_PART)))
        yield End(given=True)


class SnapshotReceiver:
    """Fetches snapshots over one link. Its methods raise OSError once the link is of no use."""

    def __init__(self, router: Router, link: Link, gone_models: dict[str, str]) -> None:
        self._gone_models = gone_models
        self._router = router
        self._link = link
        self._awaited: asyncio.Future[Message | None] | None = None

    def answered(self, answer: Message | None) -> None:
        """None when the link has ended."""
        if self._awaited and not self._awaited.done():
            self._awaited.set_result(answer)

    async def fetch_cache(self, name: str) -> bytes | None:
        """Fills a pod's cache, whose events are held, and returns where they must resume."""
        answer = await self._ask(CacheWanted(name))
        pod, position = self._router.pods.get(name), None
        if pod is None or (isinstance(answer, End) and not answer.given):
            return None
        try:
            with contextlib.closing(CacheRestorer(pod.cache)) as restorer:
                while isinstance(answer, Part):
                    restorer.add(answer.data)
                    answer = await self._ask(NextWanted())
                    # A pod that has left may have passed its slot in the index to another.
                    if self._router.pods.get(name) is not pod:
                        return None
            position = answer.position if isinstance(answer, End) else None
        except ValueError:
            pass
        finally:
            # With no position to go with them, a replay would count its blocks twice.
            if position is None and self._router.pods.get(name) is pod:
                pod.cache.clear()
        return position

    async def fetch_responses(self) -> bool:
        answer = await self._ask(ResponsesWanted())
        while isinstance(answer, StoredPart):
            for response_id, pod in answer.pod_of.items():
                self._router.response_stored(response_id, pod, adopted=True)
            self._gone_models |= answer.gone_models
            answer = await self._ask(NextWanted())
        return isinstance(answer, End) and answer.given

    async def _ask(self, question: Message) -> Message:
        answer = None
        if not self._link.ended.is_set():
            self._awaited = asyncio.get_running_loop().create_future()
            self._link.send(frame(question))
            async with asyncio.timeout(ANSWER_S):
                answer = await self._awaited
        if answer is None:
            raise ConnectionError
        return answer
