"""What a pod's answer says about that pod: its health, and its cache hit."""

from msgspec.structs import replace

from picker.core import Pod, Reservation
from picker.records import Usage
from picker.server.health import Ejector, is_server_fault
from picker.server.requests.result import RequestResult


def judge_health(ejector: Ejector, reservation: Reservation, outcome: RequestResult) -> None:
    """Once the response has ended. An error inside a stream counts like one before it."""
    status = (outcome.error.status or 500) if outcome.error else outcome.status or 0
    # A sidecar passes on its prefill pod's failure as its own.
    pods = [reservation.pod, reservation.prefill.pod] if reservation.prefill else [reservation.pod]
    if status == 200:
        has_worked = outcome.completed or outcome.first_token_s is not None
        for pod in pods if has_worked and outcome.route != "no_body" else ():
            ejector.answered(pod)
    elif (
        outcome.refusal == "pod_reset"
        or is_server_fault(status)
        or (outcome.error and status != 503)
    ):
        ejector.erred(pods[-1], outcome.origin)
        if reservation.prefill:
            ejector.may_be_unfit(reservation.pod, outcome.origin)
    elif status == 503:
        for pod in pods:
            ejector.may_be_unfit(pod, outcome.origin)
    elif status == 404:
        ejector.not_found(reservation.pod, outcome.reading.model)


def true_usage(
    usage: Usage, pod: Pod | None, reservation: Reservation | None, outcome: RequestResult
) -> Usage:
    """Older vLLM leaves the cached count out when it is zero, even if set to report it."""
    if pod is None or outcome.prompt is None or usage.prompt_tokens is None:
        return usage
    if reservation and reservation.prefill:
        return _from_prefiller(usage, reservation.prefill.pod, outcome.route)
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
