"""Whether our tokens equal each pod's, from its answers to the tokenizer probes."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest

from picker.doctor.facts import Difference, Tokens
from picker.prompts import (
    Answer,
    Model,
    PodError,
    PodTokenizer,
    PromptReader,
    Proof,
    RefusedError,
    RenderError,
    build_probes,
)

_BASIC_KINDS = ("chat", "completions")


def first_difference(probes: Iterable[tuple[str, bytes, bytes]]) -> Difference | None:
    """Each probe is its kind, our ids and the pod's."""
    differing = [probe for probe in probes if probe[1] != probe[2]]
    if not differing:
        return None
    kinds = tuple(dict.fromkeys(kind for kind, _, _ in differing))
    pairs = enumerate(zip_longest(*(memoryview(ids).cast("I") for ids in differing[0][1:])))
    return next(
        Difference(kinds, at, ours, theirs) for at, (ours, theirs) in pairs if ours != theirs
    )


class TokenComparison:
    """A comparison made from the probes that the prompt reader sends anyway. It asks no pod."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader
        self._compared: dict[tuple[str, str], tuple[Proof, list[Answer], Tokens]] = {}

    def by_address(self) -> dict[str, Tokens]:
        """A pod whose probes are still under way is left out."""
        earlier, self._compared = self._compared, {}
        found: dict[str, Tokens] = {}
        for model in self._reader.models:
            for address in model.pods:
                proof, answers = model.proof, model.answers.get(address)
                if isinstance(answers, str):
                    found[address] = Tokens("unchecked" if proof else "unavailable", cause=answers)
                elif proof and answers:
                    known = earlier.get((model.name, address))
                    if not (known and known[0] is proof and known[1] is answers):
                        known = proof, answers, _compare(proof, answers)
                    self._compared[model.name, address] = known
                    found[address] = known[2]
                elif not proof and model.cause_without_proof() == "no_tokenizer":
                    found[address] = Tokens("by_pod")
        return found


def _compare(proof: Proof, answers: list[Answer]) -> Tokens:
    probes = [(answer.kind, _ours(proof, answer), answer.ids) for answer in answers]
    # Only proven kinds are tokenised locally, so only there does a difference cost hits.
    if difference := first_difference(probe for probe in probes if probe[0] in proof.proven):
        return Tokens("odd", difference)
    difference = first_difference(probes)
    return Tokens("differ" if difference else "equal", difference)


def _ours(proof: Proof, answer: Answer) -> bytes:
    try:
        return proof.tokenizer.read(answer.probe).content
    except (RenderError, ValueError):
        return b""


async def compare_among_pods(model: Model, budget_s: float) -> dict[str, Tokens]:
    """With no local tokenizer any pod tokenises for all the others, so they have to agree."""
    pods = list(model.pods.values())
    replies = await asyncio.gather(*(_ask(pod, model.name, budget_s) for pod in pods))
    votes = Counter(reply for reply in replies if not isinstance(reply, str))
    found = {}
    for pod, reply in zip(pods, replies, strict=True):
        if isinstance(reply, str):
            found[pod.address] = Tokens("unavailable", cause=reply)
            continue
        [(commonest, _)] = votes.most_common(1)
        difference = first_difference(
            (kind, ours, theirs) for (kind, ours), (_, theirs) in zip(commonest, reply, strict=True)
        )
        found[pod.address] = Tokens("odd" if difference else "by_pod", difference)
    return found


async def _ask(
    pod: PodTokenizer, model: str, budget_s: float
) -> tuple[tuple[str, bytes], ...] | str:
    """Each probe's kind and ids, or why there are none."""
    probes = [(kind, probe) for kind, probe in build_probes(model) if kind in _BASIC_KINDS]
    answers = []
    for kind, probe in probes:
        try:
            answers.append((kind, await pod.tokenize(probe, budget_s / len(probes))))
        except RefusedError:
            answers.append((kind, b""))
        except PodError as error:
            return str(error)
    return tuple(answers)
