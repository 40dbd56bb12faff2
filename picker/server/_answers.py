"""What a pod's answer says about that pod: its health, and its cache hit."""

from msgspec.structs import replace

from picker.core._pod import Flight, Pod
from picker.extproc._events import ResponseStarted
from picker.records._usage import Usage
from picker.server._outcome import Outcome
from picker.server._sick_pods import SickPods, is_server_fault


def judge_health(
    sick_pods: SickPods, flight: Flight, outcome: Outcome, response: ResponseStarted
) -> None:
    if response.status is None:
        return
    # A sidecar passes on its prefill pod's failure as its own.
    suspect = (flight.prefill or flight).pod
    if response.failure == "pod_unreachable":
        sick_pods.unreachable(flight.pod)
    elif response.failure:
        sick_pods.erred(flight.pod)
    elif is_server_fault(response.status):
        sick_pods.erred(suspect)
        if flight.prefill:
            sick_pods.may_have_erred(flight.pod)
    elif response.status == 404:
        sick_pods.not_found(flight.pod, outcome.reading.model)
    elif response.status == 200 and outcome.route != "no_body":
        flight.pod.health.answered()
        suspect.health.answered()


def true_usage(usage: Usage, pod: Pod | None, flight: Flight | None, outcome: Outcome) -> Usage:
    """Older vLLM leaves the cached count out when it is zero, even if set to report it."""
    if pod is None or outcome.prompt is None or usage.prompt_tokens is None:
        return usage
    if flight and flight.prefill:
        return _from_prefiller(usage, flight.prefill.pod, outcome.route)
    if usage.cached_tokens is not None:
        pod.reports_hits.add(outcome.route)
    elif outcome.route in pod.reports_hits:
        return replace(usage, cached_tokens=0)
    return usage


def _from_prefiller(usage: Usage, pod: Pod, route: str) -> Usage:
    """A sidecar writes in the prefill pod's count, and zero if that pod gives none."""
    if usage.cached_tokens:
        pod.reports_hits.add(route)
    return usage if route in pod.reports_hits else replace(usage, cached_tokens=None)
