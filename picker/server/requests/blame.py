"""What a request's outcome says about the health of the pods that it was sent to."""

from collections.abc import Mapping

from picker.core import Pod, Reservation, rank_name
from picker.server.health import Ejector
from picker.server.requests.result import RequestResult


def judge_outcome(ejector: Ejector, result: RequestResult, reservation: Reservation) -> None:
    """An error inside a stream counts like one before it."""
    pod = reservation.pod
    status = (result.error.status or 500) if result.error else result.status or 0
    # A sidecar passes on its prefill pod's failure as its own.
    pods = [pod, reservation.prefill.pod] if reservation.prefill else [pod]
    if pod.name != result.pod or (status == 200 and result.route == "no_body"):
        return
    if status == 200 and (result.completed or result.first_token_s is not None):
        for each in pods:
            ejector.answered(each)
    elif status == 503 and result.refusal != "pod_reset":
        for each in pods:
            ejector.may_be_unfit(each, result.origin)
    elif result.error or (status >= 500 and status != 501):
        ejector.erred(pods[-1], result.origin)
        if reservation.prefill:
            ejector.may_be_unfit(pod, result.origin)
    elif status == 404:
        ejector.not_found(pod, result.parsed.model)


def judge_fallback(
    ejector: Ejector,
    result: RequestResult,
    pods: Mapping[str, Pod],
    runners_up: tuple[str, ...],
    served_by: str,
    *,
    by_own_envoy: bool,
) -> None:
    """For when the proxy skipped the picked pod, and had the address `served_by` serve."""
    if runners_up and not by_own_envoy:
        # A gateway also skips a pod that it has not heard of yet, so only a probe can tell.
        if pod := pods.get(result.pod or ""):
            ejector.may_be_unfit(pod, result.origin)
    elif served_by in runners_up:
        skipped = runners_up[: runners_up.index(served_by)]
        for name in (result.pod, *(rank_name(each, result.rank) for each in skipped)):
            if pod := pods.get(name or ""):
                ejector.passed_over(pod, result.origin, was_served=result.status == 200)
