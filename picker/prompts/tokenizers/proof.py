"""Which local variant matches a pod's answers to the probes, and for which kinds of prompt."""

from collections.abc import Sequence

from msgspec import Struct

from picker.prompts.request import Request
from picker.prompts.tokenizers.local import LocalTokenizer
from picker.prompts.tokenizers.template import RenderError


class Answer(Struct, frozen=True):
    kind: str
    probe: Request
    ids: bytes


class Proof(Struct, frozen=True):
    """A kind whose probes the pod refused is in neither set."""

    tokenizer: LocalTokenizer
    proven: frozenset[str]
    differing: frozenset[str]


def prove(variants: Sequence[LocalTokenizer], answers: Sequence[Answer]) -> Proof:
    kinds = frozenset(answer.kind for answer in answers)
    proofs = []
    for tokenizer in variants:
        differing = frozenset(a.kind for a in answers if not _matches(tokenizer, a))
        proofs.append(Proof(tokenizer, kinds - differing, differing))
        if not differing:
            break
    # Only the base kinds' probes hold the text that tells the pipelines apart.
    return max(proofs, key=lambda p: ("chat" in p.proven, "completions" in p.proven, len(p.proven)))


def _matches(tokenizer: LocalTokenizer, answer: Answer) -> bool:
    try:
        return tokenizer.read(answer.probe).content == answer.ids
    except (RenderError, ValueError):  # ValueError: this pipeline does not compile.
        return False
