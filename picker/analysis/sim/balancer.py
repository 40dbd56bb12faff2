"""What stands in front of the simulated pods, and the live router in that role."""

from collections.abc import Iterable
from math import inf
from random import Random
from typing import NamedTuple

from picker.analysis.sim.engine import Cleared, Removed, Stored
from picker.analysis.traces import Request, block_keys
from picker.core import (
    Admission,
    BlocksRemoved,
    KeysStored,
    Limits,
    MetricsScraped,
    PodAdded,
    PodMetrics,
    PodPlaced,
    PodRemoved,
    Policy,
    Reservation,
    Router,
    Split,
    Ticket,
)
from picker.core import Request as RouterRequest

_ANY_NUMBER_OF_BLOCKS = 1 << 60


class Arrival(NamedTuple):
    number: int  # its place in the workload
    request: Request
    prompt_tokens: int
    keys: list[int]  # of the prompt's full blocks


class Balancer:
    """Chooses a pod for each request. Pods are numbered from zero, as they join."""

    scrape_interval_s: float | None = None
    reads_events = False
    wake_s = inf  # When `release` is to be called next. Any method may change it.

    def add_pod(self, now_s: float) -> None: ...

    def remove_pod(self, pod: int, now_s: float) -> None:
        raise NotImplementedError

    def route(self, arrival: Arrival, now_s: float) -> int | None:
        """The request's pod, or None to hold it until `release` gives it one."""
        raise NotImplementedError

    def release(self, now_s: float) -> list[tuple[int, int]]:
        """The number and the pod of each held request that goes now. It moves `wake_s` on."""
        raise NotImplementedError

    def prefiller(self, number: int) -> int | None:
        """The other pod that is to prefill a request just routed, if any."""

    def first_token(self, number: int, now_s: float) -> None:
        """A streamed request has shown its first token."""

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        """A request has ended. `cached_tokens` is None if the pod refused it."""

    def conversation_ended(self, conversation: int, now_s: float) -> None:
        """A client says that it has had its last answer. Only some routers can be told so."""

    def scraped(self, pod: int, metrics: PodMetrics, now_s: float) -> None: ...

    def hear(
        self, pod: int, events: Iterable[Stored[int] | Removed | Cleared], now_s: float
    ) -> None:
        """Takes a pod's KV events, as calls of `stored` and `removed`."""
        for event in events:
            if isinstance(event, Stored):
                parent = event.job.keys[event.first_block - 1] if event.first_block else None
                self.stored(pod, event.keys, parent, now_s)
            elif isinstance(event, Removed):
                self.removed(pod, event.keys, now_s)

    def stored(self, pod: int, keys: list[int], parent: int | None, now_s: float) -> None: ...

    def removed(self, pod: int, keys: list[int], now_s: float) -> None: ...


class _Prompt:
    __slots__ = ("_arrival", "_block_size", "_read_tokens", "tokens")
    exact = True

    def __init__(self, arrival: Arrival, block_size: int, max_tokens: int | None) -> None:
        self._arrival = arrival
        self._block_size = block_size
        self.tokens = arrival.prompt_tokens
        self._read_tokens = min(self.tokens, max_tokens or self.tokens)

    def keys(self, block_size: int) -> list[int]:
        arrival = self._arrival
        same_size = block_size == self._block_size
        keys = arrival.keys if same_size else block_keys(arrival.request, block_size)
        blocks = self._read_tokens // block_size
        return keys if len(keys) == blocks else keys[:blocks]


class LiveRouter(Balancer):
    """The router that `picker serve` runs, told what the server would tell it."""

    scrape_interval_s = 0.5
    reads_events = True

    def __init__(
        self,
        policy: Policy,
        rng: Random,
        *,
        block_size: int,
        overload_threshold: int | None,
        max_prefix_tokens: int | None,
        prefill_pods: int = 0,
        split: Split = "auto",
        limits: Limits | None = None,
    ) -> None:
        self._router = Router(
            rng,
            policy=policy,
            overload_threshold=overload_threshold,
            split=split,
            max_index_blocks=_ANY_NUMBER_OF_BLOCKS,
        )
        self._admission = Admission(self._router, limits) if limits and limits.can_hold else None
        self._numbers: dict[Ticket, int] = {}
        self._released: list[tuple[int, int]] = []  # and not yet collected
        self._block_size = block_size
        self._max_prefix_tokens = max_prefix_tokens
        self._prefill_pods = prefill_pods
        self._names: list[str] = []
        self._reservations: dict[int, Reservation] = {}

    def add_pod(self, now_s: float) -> None:
        pod = len(self._names)
        self._names.append(str(pod))
        self._router.observe(PodAdded(str(pod)), now_s)
        if pod < self._prefill_pods:
            self._router.observe(PodPlaced(str(pod), "prefill"), now_s)

    def remove_pod(self, pod: int, now_s: float) -> None:
        self._router.observe(PodRemoved(self._names[pod]), now_s)

    def route(self, arrival: Arrival, now_s: float) -> int | None:
        prompt = _Prompt(arrival, self._block_size, self._max_prefix_tokens)
        request = RouterRequest(prompt, arrival.request.streamed)
        if self._admission is None:
            return self._sent(arrival.number, self._router.route(request, now_s))
        ticket = Ticket(lambda: request, lambda: None, now_s, prompt.tokens)
        self._numbers[ticket] = arrival.number
        self._admission.add(ticket)
        released = self.release(now_s)
        if len(released) == 1 and released[0][0] == arrival.number:
            return released[0][1]
        if released:
            self._released, self.wake_s = released, now_s
        return None

    def release(self, now_s: float) -> list[tuple[int, int]]:
        assert self._admission is not None
        released, self._released = self._released, []
        for ticket in self._admission.advance(now_s):
            number = self._numbers.pop(ticket)
            released.append((number, self._sent(number, ticket.reservation)))
        self.wake_s = self._admission.wake_s
        return released

    def _sent(self, number: int, reservation: Reservation | None) -> int:
        assert reservation is not None, "a workload starts with a pod"
        self._reservations[number] = reservation
        return int(reservation.pod.name)

    def prefiller(self, number: int) -> int | None:
        prefill = self._reservations[number].prefill
        return int(prefill.pod.name) if prefill else None

    def first_token(self, number: int, now_s: float) -> None:
        self._router.first_token(self._reservations[number], now_s)

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        reservation = self._reservations.pop(number)
        self._router.finish(
            reservation, served=cached_tokens is not None, cached_tokens=cached_tokens, now_s=now_s
        )

    def scraped(self, pod: int, metrics: PodMetrics, now_s: float) -> None:
        self._router.observe(MetricsScraped(self._names[pod], metrics), now_s)

    def stored(self, pod: int, keys: list[int], parent: int | None, now_s: float) -> None:
        self._router.observe(KeysStored(self._names[pod], keys, self._block_size, parent), now_s)

    def removed(self, pod: int, keys: list[int], now_s: float) -> None:
        self._router.observe(BlocksRemoved(self._names[pod], keys), now_s)
