"""Judges a chaos run from what its clients saw and what its replicas logged."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from loadgen.bench._chaos_faults import REJOINED_WITHIN_S, Harm
from loadgen.bench._chaos_traffic import Sent

MAX_POINTS_LOST = 0.02
MAX_RECOVERY_S = 30.0

# A gateway retries nothing, so it goes on sending to a dead pod until the picker has noticed.
_NOTICED_WITHIN_S = 1.0
_LOGGED_WITHIN_S = 2.0
_SLOW_S = 2.0
_MAX_EXAMPLES = 10

Logged = Mapping[str, Sequence[str | None]]  # For a request's id, the pod in each of its records.


class Verdict(msgspec.Struct, frozen=True):
    holds: bool
    breaches: int
    examples: list[str]


class Aftermath(msgspec.Struct, frozen=True):
    """What was seen between one fault and the next."""

    harm: Harm
    recovery_s: float | None
    hit_rate: float
    leftovers: list[str]


class FaultResult(msgspec.Struct, frozen=True):
    fault: str
    target: str
    lasted_s: float
    failed: int
    slow: int
    recovery_s: float | None
    hit_rate: float


def judge(sent: Sequence[Sent], faults: Sequence[Aftermath], logged: Logged) -> dict[str, Verdict]:
    harms = [each.harm for each in faults]

    def told(request: Sent, what: object) -> str:
        before = [harm for harm in harms if harm.began_s <= (request.ended_s or 0)]
        when = "before any fault"
        if before:
            when = f"{request.sent_s - before[-1].began_s:+.3f} s from {before[-1].fault}"
        return f"{request.id}, sent to the {request.door.envoy} Envoy {when}: {what}"

    return {
        "no_other_failure": _verdict(
            told(each, each.error)
            for each in sent
            if each.error and not any(_was_on_killed(each, harm, logged) for harm in harms)
        ),
        "no_body_altered": _verdict(told(each, "altered") for each in sent if each.altered),
        "counts_at_zero": _verdict(
            f"after {each.harm.fault}: {count}" for each in faults for count in each.leftovers
        ),
        "one_record_each": _verdict(
            told(each, f"{records} records")
            for each in sent
            if (records := len(logged.get(each.id, ()))) != 1
            and (records or _needs_record(each, harms))
        ),
        "hit_rate_recovers": _verdict(
            f"after {each.harm.fault}: {each.hit_rate:.1%}, or a pod or replica had no share"
            for each in faults
            if each.recovery_s is None
        ),
    }


def fault_result(sent: Sequence[Sent], aftermath: Aftermath) -> FaultResult:
    harm = aftermath.harm
    met = [each for each in sent if _was_open(each, harm.began_s, harm.ended_s)]
    return FaultResult(
        harm.fault,
        harm.target,
        round(harm.ended_s - harm.began_s, 2),
        failed=sum(each.error is not None for each in met),
        slow=sum((each.ended_s or 0) - each.sent_s > _SLOW_S for each in met),
        recovery_s=aftermath.recovery_s,
        hit_rate=aftermath.hit_rate,
    )


def _was_on_killed(request: Sent, harm: Harm, logged: Logged) -> bool:
    """A stall excuses nothing: it ends before any client gives up."""
    if request.error == TimeoutError.__name__:
        return False  # Its client should have been told, and not left waiting.
    if request.door is harm.cut_door:
        return _was_open(request, harm.began_s, harm.dead_s)
    pod = request.pod or next(iter(logged.get(request.id, ())), None)
    until_s = harm.dead_s + _NOTICED_WITHIN_S * (request.door.envoy == "gateway")
    return pod is not None and pod == harm.killed_pod and _was_open(request, harm.began_s, until_s)


def _needs_record(request: Sent, harms: Sequence[Harm]) -> bool:
    if request.abort not in (None, "streaming"):
        return False  # It can have left before the picker heard of it.
    return not any(_can_lose_record(request, harm) for harm in harms)


def _can_lose_record(request: Sent, harm: Harm) -> bool:
    since_s = harm.began_s - _LOGGED_WITHIN_S * (request.door is harm.killed_picker)
    if request.door is harm.bypassed_door:
        return _was_open(request, since_s, harm.ended_s + REJOINED_WITHIN_S)
    return request.door is harm.cut_door and _was_open(request, since_s, harm.dead_s)


def _was_open(request: Sent, from_s: float, until_s: float) -> bool:
    return request.sent_s <= until_s and (request.ended_s or 0) >= from_s


def _verdict(breaches: Iterable[str]) -> Verdict:
    found = list(breaches)
    return Verdict(not found, len(found), found[:_MAX_EXAMPLES])
