"""Gets a pod's answers to the probes, and makes sure that a real chat has the same ids.

A render route shares its code with a real chat. `/tokenize` does not, and on gpt-oss its ids are
wrong. So it is checked against the ids that one tiny generation used. If they differ, the chat
probes are generated too. Pods whose `/tokenize` answers are alike share the result, so a fleet
costs no more generations than one pod.
"""

import asyncio
from time import monotonic
from typing import Final

from msgspec import Struct

from picker.prompts.tokenizers.pod import PodError, PodTokenizer, RefusedError
from picker.prompts.tokenizers.probes import Answer, build_probes

_BUDGET_S: Final = 10.0
_SHARED_FOR_S: Final = 300.0
_FAILURE_SHARED_FOR_S: Final = 10.0


class Answers(Struct, frozen=True):
    """One pod's ids for the probes that it accepts."""

    answers: list[Answer]
    misreads_chats: bool = False  # Its `/tokenize` is wrong, so the chats' ids are generations'.
    is_settled: bool = True  # False if the generation failed, and may yet succeed.


class Prober:
    """Probes the pods of one model."""

    def __init__(self, model: str) -> None:
        self._probes = build_probes(model)
        self._generating = asyncio.Lock()
        # By a pod's `/tokenize` ids: when the result expires, and the result.
        self._checked: dict[tuple[bytes, ...], tuple[float, Answers]] = {}

    async def probe(self, pod: PodTokenizer) -> Answers:
        """Raises `PodError`."""
        answers = await self._tokenize_all(pod)
        if pod.renders_chats or not any(answer.kind == "chat" for answer in answers):
            return Answers(answers)
        key = tuple(answer.ids for answer in answers)
        async with self._generating:
            now_s = monotonic()
            self._checked = {k: v for k, v in self._checked.items() if now_s < v[0]}
            if key not in self._checked:
                found = await self._check(pod, answers)
                shared_s = _SHARED_FOR_S if found.is_settled else _FAILURE_SHARED_FOR_S
                self._checked[key] = monotonic() + shared_s, found
            return self._checked[key][1]

    async def _tokenize_all(self, pod: PodTokenizer) -> list[Answer]:
        answers = []
        for kind, probe in self._probes:
            try:
                answers.append(Answer(kind, probe, await pod.tokenize(probe, _BUDGET_S)))
            except RefusedError:
                continue
            except PodError as error:
                # Some releases answer 500 when the template rejects a request.
                if not answers or error.args[0] != "pod_error":
                    raise
                try:
                    await pod.tokenize(answers[0].probe, _BUDGET_S)
                except RefusedError:
                    raise error from None
        if not answers:
            raise PodError("pod_refused")
        return answers

    async def _check(self, pod: PodTokenizer, tokenized: list[Answer]) -> Answers:
        witness = min((a for a in tokenized if a.kind == "chat"), key=lambda a: len(a.ids))
        try:
            if await pod.generate(witness.probe, _BUDGET_S) == witness.ids:
                return Answers(tokenized)
        except RefusedError:  # It does not say which ids it used.
            return Answers(tokenized)
        except PodError:
            return Answers(tokenized, is_settled=False)
        answers = [answer for answer in tokenized if answer.kind == "completions"]
        for kind, probe in self._probes:
            try:
                if kind != "completions":
                    answers.append(Answer(kind, probe, await pod.generate(probe, _BUDGET_S)))
            except RefusedError:
                continue
            except PodError:
                # A kind counts as proven by the answers that it has, so it must have all or none.
                whole = [answer for answer in answers if answer.kind != kind]
                return Answers(whole, misreads_chats=True, is_settled=False)
        return Answers(answers, misreads_chats=True)
