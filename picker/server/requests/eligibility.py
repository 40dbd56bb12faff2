"""Which pods a request may go to."""

import math
import random
from collections.abc import Callable, Collection
from itertools import chain
from typing import TypeAlias

from picker.core import Decision, Pod, Router, address_of, cost_order
from picker.discovery import host_of
from picker.engines import PodEngines
from picker.extproc import ATTEMPTS, OwnAnswer, Refusal
from picker.faults import surviving
from picker.prompts import ParsedRequest
from picker.server.requests.admission_queue import refusal
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.checks import CHECK_FAILED
from picker.server.requests.destination_only import CANNOT_RANK
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.result import RequestResult

Subset: TypeAlias = tuple[str, ...] | None

_MAX_REMEMBERED = 256
_UNLISTED = "\0"  # In place of any name that no pod lists.
_RUNNERS_UP = len(ATTEMPTS) - 1
_TEXT_MARGIN = 1.25  # A length that was guessed from text can fall short.
_FEWEST_BYTES_A_TOKEN = 2  # Bounds the length of a prompt that was not read.
_SALT_IGNORED = Refusal(
    503, "cannot_isolate", "Tenants are isolated, and no pod is known to take a salt on this route."
)
_NO_SUCH_MODEL = Refusal(404, "model_not_found", "No pod serves this model. See /v1/models.")


class Eligibility:
    """The filters before the cost: subset, model, cordons, sleep, length, ejection and fullness."""

    def __init__(
        self,
        router: Router,
        catalog: ModelCatalog,
        search: PodSearch,
        cordoned: Callable[[], Collection[str]] = frozenset,
        unfit: Callable[[], Collection[str]] = frozenset,
        full: Callable[[], frozenset[str]] = frozenset,
        engines: PodEngines | None = None,
    ) -> None:
        self._router = router
        self._catalog = catalog
        self._search = search
        self._cordoned = cordoned
        self._unfit = unfit
        self._full = full
        self._engines = engines
        # Worked out once for each state of the pool, so that a pick has no loop over it.
        self._state: object = None
        self._answers: dict[tuple[str | None, Subset], list[tuple[float, frozenset[str]]]] = {}
        self._unranked: tuple[int | None, Subset] = None, None  # With its pool's version.

    async def narrow(self, subset: Subset, result: RequestResult) -> Subset | OwnAnswer:
        """Asks the pods what only they know, in the rare cases that need it."""
        if result.route == "no_body" and subset is None:  # A gateway's subset asks for a pod.
            with surviving("listing the models"):
                pods = self._fit_pods(result.parsed, subset)
                if models := await self._search.list_models(pods, result):
                    return models
        if self._engines and (able := self._engines.serving(result.path)):
            subset = tuple(_within(able, subset))
        has_body = result.route != "no_body"
        if result.destination_only and has_body and (unranked := self._without_ranks()) is not None:
            subset = tuple(_within(unranked, subset))
            if not self._fit_pods(result.parsed, subset):
                return CANNOT_RANK
        if response_id := result.parsed.response_id:
            with surviving("finding a stored response"):
                await self._search.find_stored_response(response_id, result.origin)
        if not (result.is_salted and self._router.pods):
            return subset
        with surviving("checking a request"):
            takers = await self._search.salt_takers(result.route, result.path)
            if takers is None:
                return subset
            return tuple(_within(takers, subset)) if takers else _SALT_IGNORED
        return CHECK_FAILED

    def runners_up(
        self, decision: Decision, parsed: ParsedRequest, subset: Subset
    ) -> tuple[str, ...]:
        """The addresses to retry on: the next cheapest, then any fit pod, even a full one."""
        pods = self._router.pods
        chosen = pods[decision.chosen.pod]
        fit = self._fit_pods(parsed, subset)  # The decision is older, if the request was held.
        scored = sorted(decision.candidates, key=cost_order)
        cheapest = (each.pod for each in scored if each.pod in fit)
        others: dict[str, None] = {}
        for name in chain(cheapest, fit):
            pod = pods[name]
            # A retry repeats the headers, so only a pod with the same rank will do.
            if pod is not chosen and pod.rank == chosen.rank and pod.role != "prefill":
                others[address_of(name)] = None
                if len(others) == _RUNNERS_UP:
                    break
        return tuple(others)

    def any_pod(self, eligible: Collection[str] | None, subset: Subset) -> Pod | None:
        """For after a fault. It is drawn at random, as no count shows such earlier requests."""
        names = _within(self._router.pods, subset) if eligible is None else eligible
        pods = [self._router.pods[name] for name in names]
        return (
            random.choice([pod for pod in pods if pod.role != "prefill"] or pods) if pods else None
        )

    def safe_unpicked(self, addresses: Collection[str]) -> list[str]:
        """Those that are awake, and would not answer a request for another pod's model.

        SGLang answers for any name, so in a pool of several models its pods are left out.
        """
        pods, engines = self._router.pods, self._engines
        is_mixed = self._catalog.has_several_models()
        return [
            pod
            for pod in addresses
            if not (pod in pods and pods[pod].is_asleep)
            and not self._is_unsupported(pod)
            and not (engines and is_mixed and not engines.engine_of(pod).checks_model_names)
        ]

    def why_none(self, parsed: ParsedRequest) -> Refusal:
        """The answer to a request for which no pod is eligible."""
        model, catalog = parsed.model, self._catalog
        if catalog.is_gone(model):
            cause = "the last pod that served its model has left"
        elif not self._router.pods:
            cause = "the pool is empty"
        elif all(map(self._is_unsupported, self._router.pods)):
            cause = "each is half of an SGLang prefill/decode split, which is not supported"
        elif model and not catalog.pods_of(model) and not self._serving(_UNLISTED):
            return _NO_SUCH_MODEL
        else:
            cause = "each is cordoned, asleep or outside the subset"
        return refusal("no_endpoints", 1, f"No pod can take this request: {cause}.")

    def pods_for(self, parsed: ParsedRequest, subset: Subset) -> frozenset[str]:
        """The fit pods, less those that are full unless all are."""
        pods, full = self._fit_pods(parsed, subset), self._full()
        return (pods - full or pods) if full else pods

    def is_fit(self, pod: str, parsed: ParsedRequest, subset: Subset) -> bool:
        return pod in self._fit_pods(parsed, subset)

    def _without_ranks(self) -> Subset:
        """The pods that an address alone can name. None if that is all of them."""
        router = self._router
        if self._unranked[0] != router.pool_version:
            names = tuple(name for name, pod in router.pods.items() if pod.rank is None)
            self._unranked = router.pool_version, names if len(names) < len(router.pods) else None
        return self._unranked[1]

    def _fit_pods(self, parsed: ParsedRequest, subset: Subset) -> frozenset[str]:
        pool, catalog = self._router.pods, self._catalog
        holder = self._router.pod_with_response(parsed.response_id)
        if holder is not None and holder in pool and _within([holder], subset):
            return frozenset([holder])  # Cordoned or not, no other pod can answer.
        cordoned, unfit = frozenset(self._cordoned()), frozenset(self._unfit())
        state = self._router.pool_version, catalog.version, cordoned, unfit
        if state != self._state or len(self._answers) >= _MAX_REMEMBERED:
            self._state, self._answers = state, {}
        model = parsed.model
        if model and not (catalog.pods_of(model) or catalog.is_gone(model)):
            model = _UNLISTED  # So that names which clients make up share one entry.
        if (by_length := self._answers.get((model, subset))) is None:
            pods = _within(pool, subset)
            serving = self._serving(model)
            if serving:  # A subset with no such pod still binds, so one there has to refuse it.
                serving = pods & serving or pods & self._serving(_UNLISTED)
            pods = {p for p in serving if address_of(p) not in cordoned and not pool[p].is_asleep}
            pods = {pod for pod in pods if not self._is_unsupported(pod)}
            by_length = self._answers[model, subset] = self._by_length(pods, model, unfit)
        if len(by_length) > 1:
            margin = _TEXT_MARGIN if parsed.source == "text" else 1
            longest = max(
                margin * (parsed.prompt_tokens or 0), _TEXT_MARGIN * parsed.demand.other_tokens
            )
            needed = (longest or parsed.body_bytes / _FEWEST_BYTES_A_TOKEN) + (
                parsed.max_output_tokens or 1
            )
            # If it is too long for all, the longest judges it.
            return next((pods for most, pods in by_length if most >= needed), by_length[-1][1])
        return by_length[0][1]

    def _is_unsupported(self, pod: str) -> bool:
        return self._engines is not None and self._engines.is_unsupported(pod)

    def _serving(self, model: str | None) -> set[str]:
        pool, catalog = self._router.pods, self._catalog
        silent = {pod for pod in pool if not catalog.listing(pod)}
        if model is None:
            return set(pool)
        if model == _UNLISTED:
            # The engine judges it, and may load it. One that takes any name does for a lone model.
            if not (self._engines and catalog.has_several_models()):
                return set(pool)
            return {pod for pod in pool if self._engines.engine_of(pod).checks_model_names} | silent
        # Where every pod has the same model, one that has listed nothing yet will have it too.
        return catalog.pods_of(model) | (silent if catalog.is_on_every_pod(model) else set())

    def _by_length(
        self, pods: set[str], model: str | None, unfit: frozenset[str]
    ) -> list[tuple[float, frozenset[str]]]:
        """Each pod's limit on tokens, shortest first, with the fit pods that take that many.

        A pod's health never empties a set.
        """
        limits = {pod: self._catalog.max_tokens(pod, model) or math.inf for pod in pods}
        by_length = []
        for most in sorted(set(limits.values())) or [math.inf]:
            long_enough = frozenset(pod for pod in pods if limits[pod] >= most)
            by_length.append((most, long_enough - unfit or long_enough))
        return by_length


def _within(pool: Collection[str], subset: Subset) -> set[str]:
    """A hint with a port names one endpoint, and one without names all on that address."""
    if subset is None:
        return set(pool)
    hints = {hint.lower() for hint in subset}
    hosts = {hint.strip("[]") for hint in hints}
    return {pod for pod in pool if address_of(pod) in hints or host_of(address_of(pod)) in hosts}
