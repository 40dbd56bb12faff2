"""One base model: the pods that serve it, and what they have proven about our tokenizer."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Final

from picker.prompts.apis import TextPrompt
from picker.prompts.request import MAX_TOKENS, DecodedRequest, TokenSource
from picker.prompts.tokenizers.loader import TokenizerLoader, backoff_s
from picker.prompts.tokenizers.local import LocalTokenizer
from picker.prompts.tokenizers.pod import Breaker, PodError, PodTokenizer, RefusedError
from picker.prompts.tokenizers.prober import Answers, Prober
from picker.prompts.tokenizers.probes import Answer, Proof, prove
from picker.tasks import supervise

_log = logging.getLogger(__name__)

# vLLM takes some 1 µs a byte to tokenise, and several times that while it is busy.
_BUDGET_S: Final = 0.25
_BUDGET_S_PER_BYTE: Final = 8e-6
# A pod is sent no prompt that is plainly too long for it. Prose takes 4 or 5 bytes a token, and
# text in JSON escapes 6 to 12.
_MAX_BYTES_PER_TOKEN: Final = 16
_SLACK_BYTES: Final = 64 << 10
_MAX_POD_BODY_BYTES: Final = 4 << 20
_MAX_CALLS_PER_POD: Final = 32
# Across pods, so that a large pool whose pods all hang is not tried pod by pod.
_MAX_FAILURES: Final = 5

_FIRST_PROBE_RETRY_S: Final = 1.0
_LAST_PROBE_RETRY_S: Final = 30.0
# A template that prints the date matches a pod in another time zone for only part of the day.
_RECHECK_S: Final = 600.0
_FIRST_GENERATION_RETRY_S: Final = 15.0
_MAX_PROBED_AT_ONCE: Final = 16


class Model:
    """A base model's pods. It probes each, and picks one when a pod must tokenise."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Replaced whole, never changed: worker threads read it.
        self.proof: Proof | None = None
        self.pods: dict[str, PodTokenizer] = {}
        self.max_tokens = MAX_TOKENS  # The longest context of any of the pods.
        self.loaders: dict[str, TokenizerLoader] = {}
        self.pending: set[str] = set()
        # By pod, for the doctor: its answers to the probes, or the word for why it gave none.
        self.answers: dict[str, list[Answer] | str] = {}
        self._proofs: dict[str, Proof] = {}
        self._provers: dict[str, asyncio.Task[None]] = {}
        self._prober = Prober(name)
        self._probing = asyncio.Semaphore(_MAX_PROBED_AT_ONCE)
        # One proof at a time: each thread in the tokenizer at once costs megabytes that it keeps.
        self._proving = asyncio.Lock()
        self._last_match: tuple[list[Answer], Proof] | None = None
        self._breaker = Breaker(_MAX_FAILURES)
        self._last_failure = "pod_error"
        self._probe_failure_logged = False

    @property
    def source(self) -> TokenSource:
        proof = self.proof
        # Chat decides, unless the pods themselves have no chat template.
        if proof and proof.proven & {"chat", "completions"} and "chat" not in proof.differing:
            return "local"
        failing = self._breaker.is_open or all(
            pod.breaker.is_open or pod.misreads_chats for pod in self.pods.values()
        )
        return "text" if failing else "pod"

    def cause_without_proof(self) -> str:
        if any(loader.variants for loader in self.loaders.values()):
            return "unproven"
        loading = any(not loader.tried.is_set() for loader in self.loaders.values())
        return "loading" if loading else "no_tokenizer"

    def set_pod(self, pod: PodTokenizer, loader: TokenizerLoader | None) -> asyncio.Task[None]:
        """Returns the task that probes the pod. The pod's earlier proof stands until that ends."""
        if earlier := self.pods.get(pod.address):
            pod.misreads_chats = earlier.misreads_chats
        else:
            self.pending.add(pod.address)
        self._stop_probing(pod.address)
        self.pods[pod.address] = pod
        self._update_max_tokens()
        if loader is None:
            self._drop_proof(pod.address)
        else:
            self.loaders[pod.address] = loader
        task = self._provers[pod.address] = supervise(partial(self._keep_proven, pod, loader))
        return task

    def remove_pod(self, address: str) -> None:
        self._stop_probing(address)
        self.pods.pop(address, None)
        self._update_max_tokens()
        self.pending.discard(address)
        self._drop_proof(address)

    async def ask_pod(self, request: DecodedRequest, max_s: float) -> bytes:
        """Raises `PodError`, within `max_s`."""
        prompt = request.prompt
        is_text = isinstance(prompt, TextPrompt)
        # Of a batch, only the first prompt is sent.
        size = len(prompt.text.encode() if isinstance(prompt, TextPrompt) else request.json)
        if size > min(_SLACK_BYTES + _MAX_BYTES_PER_TOKEN * self.max_tokens, _MAX_POD_BODY_BYTES):
            raise PodError("too_large")
        now_s = monotonic()
        pod = self._choose_pod(request.facts.model or self.name, now_s, is_chat=not is_text)
        self._breaker.begin(now_s)
        pod.breaker.begin(now_s)
        budget_s = min(_BUDGET_S + _BUDGET_S_PER_BYTE * size, max_s)
        try:
            ids = await pod.tokenize(request, budget_s)
        except RefusedError:
            self._succeed(pod)
            raise PodError("pod_refused") from None
        except PodError as error:
            now_s = monotonic()
            # A pod that is known to be bad says nothing more about the rest of the pool.
            if not pod.breaker.is_open:
                self._breaker.fail(now_s)
            pod.breaker.fail(now_s)
            self._last_failure = error.args[0]
            raise
        self._succeed(pod)
        return ids

    def _update_max_tokens(self) -> None:
        self.max_tokens = max((pod.max_tokens for pod in self.pods.values()), default=MAX_TOKENS)

    def _choose_pod(self, name: str, now_s: float, *, is_chat: bool) -> PodTokenizer:
        """The least busy pod. The search stops at an idle one, which is usually the first."""
        pods = self.pods.values()
        if is_chat and pods and all(each.misreads_chats for each in pods):
            raise PodError("pod_wrong")
        pod = None
        for each in pods:
            is_able = name in each.names and not (is_chat and each.misreads_chats)
            if is_able and each.breaker.allows(now_s):
                pod = each if pod is None or each.in_flight < pod.in_flight else pod
                if not pod.in_flight:
                    break
        if pod is None or not self._breaker.allows(now_s):
            raise PodError(self._last_failure)
        if pod.in_flight >= _MAX_CALLS_PER_POD:
            raise PodError("pod_busy")
        # To the back of the line, so that idle pods are used round-robin.
        self.pods[pod.address] = self.pods.pop(pod.address)
        return pod

    def _succeed(self, pod: PodTokenizer) -> None:
        was_open = pod.breaker.is_open or self._breaker.is_open
        pod.breaker.succeed()
        self._breaker.succeed()
        if was_open:
            _log.info("pod %s tokenises for %s again", pod.address, self.name)

    def _drop_proof(self, address: str) -> None:
        if self._proofs.pop(address, None):
            self._adopt_commonest_proof()

    def _stop_probing(self, address: str) -> None:
        self.loaders.pop(address, None)
        self.answers.pop(address, None)
        if task := self._provers.pop(address, None):
            task.cancel()

    async def _keep_proven(self, pod: PodTokenizer, loader: TokenizerLoader | None) -> None:
        """A pod is probed even with no local tokenizer, as it then tokenises for the pool."""
        if loader and pod.address in self._proofs:
            await loader.tried.wait()
            if not loader.variants:
                # The pod may have come back with other weights under the same name.
                self._drop_proof(pod.address)
        retries_s = backoff_s(_FIRST_GENERATION_RETRY_S, _RECHECK_S)
        while True:
            found = await self._answers_from(pod)
            if found.misreads_chats or found.is_settled:
                pod.misreads_chats = found.misreads_chats
            if loader:  # Only now, as the pod tokenises for us while the files load.
                await loader.tried.wait()
            reads_clock, has_variants = False, bool(loader and loader.variants)
            if loader and has_variants:
                proof = await self._prove(loader.variants, found.answers)
                self._take_proof(pod.address, proof)
                template = proof.tokenizer.template
                reads_clock = template is not None and template.reads_clock
            self.answers[pod.address] = found.answers
            self.pending.discard(pod.address)
            recheck_s = _RECHECK_S if reads_clock else None
            if not found.is_settled:
                recheck_s = next(retries_s)
            if loader and not has_variants:
                with suppress(TimeoutError):
                    await asyncio.wait_for(loader.loaded.wait(), recheck_s)
            elif recheck_s is None:
                return
            else:
                await asyncio.sleep(recheck_s)

    async def _prove(self, variants: Sequence[LocalTokenizer], answers: list[Answer]) -> Proof:
        """Most pods answer just as the last one did, and then its proof stands for them."""
        async with self._proving:
            if self._last_match:
                matched, proof = self._last_match
                if answers == matched and proof.tokenizer in variants:
                    return proof
            proof = await asyncio.to_thread(prove, variants, answers)
            template = proof.tokenizer.template
            if not (proof.differing or (template and template.reads_clock)):
                self._last_match = answers, proof
            return proof

    def _take_proof(self, address: str, proof: Proof) -> None:
        self._proofs[address] = proof
        self._adopt_commonest_proof()
        if proof != self.proof:
            _log.warning(
                "pod %s tokenises %s unlike most of its pool, so its cache will be missed",
                address,
                self.name,
            )

    async def _answers_from(self, pod: PodTokenizer) -> Answers:
        waits_s = backoff_s(_FIRST_PROBE_RETRY_S, _LAST_PROBE_RETRY_S)
        while True:
            try:
                async with self._probing:
                    return await self._prober.probe(pod)
            except PodError as error:
                self.pending.discard(pod.address)
                self.answers[pod.address] = error.args[0]
                if not self._probe_failure_logged:
                    self._probe_failure_logged = True
                    _log.warning(
                        "pod %s does not answer the tokenizer probes for %s (%s); retrying",
                        pod.address,
                        self.name,
                        error,
                    )
            await asyncio.sleep(next(waits_s))

    def _adopt_commonest_proof(self) -> None:
        votes = Counter(self._proofs.values())
        proof = max(votes, key=lambda p: (votes[p], p == self.proof), default=None)
        if proof == self.proof:
            return
        self.proof = proof
        if proof is not None and proof.differing:
            _log.warning(
                "the local tokenizer for %s differs from the pods' on: %s. Pods will tokenise such "
                "requests; --tokenizer can name a folder with the files and template they run",
                self.name,
                ", ".join(sorted(proof.differing)),
            )
        elif proof is not None:
            _log.info("the local tokenizer for %s matches (%s)", self.name, proof.tokenizer.variant)
