"""The cost of sending a prompt to a pod, in seconds. docs/routing.md explains each term.

The arithmetic has no branches, so that it also runs on arrays that hold a whole pool.
"""

from msgspec import Struct

# Written into each decision. Raise it when stored inputs would give other terms, and keep the old
# formula, so that `picker explain` can still recompute older logs.
RULE_VERSION = 1

_CONTEXT_SCALE_TOKENS = 65_536
_QUEUE = 2.0
_STALL = 0.5
_DECODE_DRAG = 0.2
_REQUEST_TOKENS = 2000  # A request slows each decode step as much as this much context does.
_FLEET_LOSS = 4.0


class RequestInputs(Struct, frozen=True):
    prompt_tokens: int
    fleet_s_per_token: float


class PodInputs(Struct, frozen=True, omit_defaults=True):
    cached_tokens: int
    in_flight: int
    context_tokens: int
    queued_tokens: float  # Weighted, and still to be prefilled.
    elapsed_s: float  # Spent on that queue already.
    s_per_token: float
    stalled_tokens: float  # Later prefill that the mean request in flight has had to sit through.
    stalled_share: float  # Of their time so far.
    turnover: float  # How fast its cache takes in new tokens; the fleet's mean is 1.
    fetched_tokens: int = 0  # Copied in from an offload tier or a prefill pod, and not computed.
    fetch_s: float = 0.0
    adapter_s: float = 0.0
    remote_prefill_s: float = 0.0  # The whole cost on the prefill pod.
    decodes: int = 1  # 0 for a prefill pod, which has no streams to slow.


class CostTerms(Struct, frozen=True, omit_defaults=True):
    queue_wait_s: float
    prefill_s: float
    stall_s: float
    decode_s: float
    fleet_loss_s: float
    eviction_s: float
    fetch_s: float = 0.0
    adapter_s: float = 0.0
    remote_prefill_s: float = 0.0

    @property
    def total_s(self) -> float:
        on_pod_s = self.queue_wait_s + self.prefill_s + self.stall_s + self.decode_s
        elsewhere_s = self.fetch_s + self.adapter_s + self.remote_prefill_s
        return on_pod_s + self.fleet_loss_s + self.eviction_s + elsewhere_s


def weighted_tokens(prompt_tokens: int, cached_tokens: int) -> float:
    """Uncached tokens, weighed up by the context that each must attend to."""
    uncached = prompt_tokens - cached_tokens
    return uncached * (1 + (prompt_tokens - uncached / 2) / _CONTEXT_SCALE_TOKENS)


def queue_s(pod: PodInputs) -> float:
    """How long the pod needs for the prefill that it has queued."""
    left_s = pod.s_per_token * pod.queued_tokens - pod.elapsed_s
    return (left_s + abs(left_s)) / 2


def cost_terms(request: RequestInputs, pod: PodInputs) -> CostTerms:
    work = weighted_tokens(request.prompt_tokens, pod.cached_tokens + pod.fetched_tokens)
    fleet_work_s = request.fleet_s_per_token * work
    # A slow pod has less to spare before its streams lag, so its speed counts twice for them.
    stream_s_per_token = pod.s_per_token * pod.s_per_token / request.fleet_s_per_token * pod.decodes
    context = pod.context_tokens + request.prompt_tokens + _REQUEST_TOKENS * (pod.in_flight + 1)
    # The stall that it puts on each stream there, and the one that it can expect in its turn.
    stall_tokens = work * pod.in_flight + pod.stalled_tokens
    return CostTerms(
        queue_wait_s=_QUEUE * queue_s(pod),
        prefill_s=pod.s_per_token * work,
        stall_s=_STALL * stream_s_per_token * stall_tokens * pod.stalled_share,
        decode_s=_DECODE_DRAG * stream_s_per_token * context,
        fleet_loss_s=_FLEET_LOSS * fleet_work_s,
        eviction_s=(fleet_work_s + request.fleet_s_per_token * pod.fetched_tokens) * pod.turnover,
        fetch_s=pod.fetch_s,
        adapter_s=pod.adapter_s,
        remote_prefill_s=pod.remote_prefill_s,
    )
