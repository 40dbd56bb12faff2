"""Whether our tokens equal each pod's, from its answers to the tokenizer probes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from picker.doctor.facts import Difference, Tokens
from picker.prompts import Answer, Model, PromptReader, Proof, RenderError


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
            odd = _odd_pods(model)
            for address, pod in model.pods.items():
                proof, answers = model.proof, model.answers.get(address)
                if isinstance(answers, str):
                    found[address] = Tokens("unchecked" if proof else "unavailable", cause=answers)
                elif address in odd:
                    found[address] = Tokens("odd", odd[address])
                elif answers and pod.misreads_chats and not (proof and "chat" in proof.proven):
                    found[address] = Tokens("unavailable", cause="pod_wrong")
                elif proof and answers:
                    known = earlier.get((model.name, address))
                    if not (known and known[0] is proof and known[1] is answers):
                        known = proof, answers, _compare(proof, answers)
                    self._compared[model.name, address] = known
                    found[address] = known[2]
                elif not proof and model.cause_without_proof() == "no_tokenizer":
                    found[address] = Tokens("by_pod")
        return found


def _odd_pods(model: Model) -> dict[str, Difference]:
    """The pods whose answers differ from the commonest, whatever our own tokenizer gives."""
    by_ids: defaultdict[tuple[bytes, ...], list[tuple[str, list[Answer]]]] = defaultdict(list)
    for address, answers in model.answers.items():
        if not isinstance(answers, str):
            by_ids[tuple(answer.ids for answer in answers)].append((address, answers))
    if len(by_ids) < 2:
        return {}

    def support(pods: list[tuple[str, list[Answer]]]) -> tuple[int, int]:
        """In a tie, the pods that agree with our tokenizer are the usual ones."""
        proof = model.proof
        return len(pods), sum(_ours(proof, a) == a.ids for a in pods[0][1]) if proof else 0

    usual = max(by_ids.values(), key=support)[0][1]
    odd: dict[str, Difference] = {}
    for pods in by_ids.values():
        if difference := first_difference(_side_by_side(usual, pods[0][1])):
            odd |= {address: difference for address, _ in pods}
    return odd


def _side_by_side(usual: list[Answer], other: list[Answer]) -> Iterator[tuple[str, bytes, bytes]]:
    """Pods with one template can differ in the routes and options that they refuse, but a pod
    that alone refuses a plain chat has no template."""
    ours, theirs = ({(a.kind, a.probe.json): a.ids for a in each} for each in (usual, other))
    for probe in ours | theirs:
        if probe[0] == "chat" or (probe in ours and probe in theirs):
            yield probe[0], ours.get(probe, b""), theirs.get(probe, b"")


def _compare(proof: Proof, answers: list[Answer]) -> Tokens:
    probes = [(answer.kind, _ours(proof, answer), answer.ids) for answer in answers]
    # Only proven kinds are tokenised locally, so only there does a difference cost hits.
    if difference := first_difference(probe for probe in probes if probe[0] in proof.proven):
        return Tokens("odd", difference)
    difference = first_difference(probes)
    if difference and proof.tokenizer.template is None and "completions" not in difference.kinds:
        return Tokens("by_pod", cause="no_template")  # The engine has its own, or renders in code.
    return Tokens("differ" if difference else "equal", difference)


def _ours(proof: Proof, answer: Answer) -> bytes:
    try:
        return proof.tokenizer.read(answer.probe).content
    except (RenderError, ValueError):
        return b""
