"""Judges a chaos run from what its clients saw and what its replicas logged."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import ceil

import msgspec

from loadgen.bench.chaos.faults import REJOINED_WITHIN_S, Harm
from loadgen.bench.chaos.traffic import STREAM_ERROR, Sent

MAX_POINTS_LOST = 0.02
MAX_RECOVERY_S = 30.0
MAX_FIRST_BYTE_S = 2.0

# A gateway retries nothing, so it goes on sending to a dead pod until the picker has noticed.
_NOTICED_WITHIN_S = 1.0
# Only a failed stream shows that a pod fails its streams, and each replica must see that itself.
_EJECTED_WITHIN_S = 2.0
# Nor does a full pod show before it answers 503. This is a share of the gateway's requests.
_MAX_503_SHARE = 0.1
_LOGGED_WITHIN_S = 2.0
_SLOW_S = 2.0
_MAX_EXAMPLES = 10


class Record(msgspec.Struct, frozen=True):
    """What the verdicts need of a decision record."""

    pod: str | None
    completed: bool | None = True
    has_error: bool = False


Logged = Mapping[str, Sequence[Record]]  # By request id.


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

    told = partial(_told, harms)
    turned_away = {each for harm in harms for each in _excused_503s(sent, harm, logged)}

    return {
        "no_other_failure": _verdict(
            told(each, each.error)
            for each in sent
            if each.error and each not in turned_away and not _may_fail(each, harms, logged)
        ),
        "no_body_altered": _verdict(told(each, "altered") for each in sent if each.altered),
        "counts_at_zero": _verdict(
            f"after {each.harm.fault}: {count}" for each in faults for count in each.leftovers
        ),
        "one_record_each": _verdict(
            told(each, flaw)
            for each in sent
            if (flaw := _flaw_in_records(each, harms, logged.get(each.id, ())))
        ),
        "hit_rate_recovers": _verdict(
            f"after {each.harm.fault}: {each.hit_rate:.1%}, or a pod or replica had no share"
            for each in faults
            if each.recovery_s is None
        ),
    }


def check(sent: Sequence[Sent], faults: Sequence[Aftermath], logged: Logged) -> dict[str, Verdict]:
    """What single faults must show, besides the verdicts that hold for all."""
    harms = [each.harm for each in faults]
    throttled = [
        each
        for harm in harms
        for each in sent
        if each.door is harm.throttled_door and _was_open(each, harm.began_s, harm.ended_s)
    ]
    return {
        "no_healthy_pod_ejected": _verdict(
            f"during {harm.fault}: {line}"
            for harm in harms
            for line in sorted(harm.wrong_ejections)
        ),
        "no_wait_for_slow_picker": _verdict(
            _told(harms, each, f"first byte after {wait_s:.1f} s")
            for each in throttled
            if each.door.envoy != "gateway" and each.first_byte_s and not each.is_long_plain
            if (wait_s := each.first_byte_s - each.sent_s) > MAX_FIRST_BYTE_S
        ),
        "none_logged_as_cut": _verdict(
            _told(harms, each, "finished, but logged as cut")
            for each in throttled
            if not (each.error or each.abort)
            and any(record.completed is False for record in logged.get(each.id, ()))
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


def _told(harms: Sequence[Harm], request: Sent, what: object) -> str:
    before = [harm for harm in harms if harm.began_s <= (request.ended_s or 0)]
    when = "before any fault"
    if before:
        when = f"{request.sent_s - before[-1].began_s:+.3f} s from {before[-1].fault}"
    return f"{request.id}, sent to the {request.door.envoy} Envoy {when}: {what}"


def _may_fail(request: Sent, harms: Sequence[Harm], logged: Logged) -> bool:
    if request.is_bad:  # It must get the pod's own error, and no other.
        is_500 = (request.error or "").startswith("HTTP 500")
        return request.pod is not None and (is_500 or request.error == STREAM_ERROR)
    if request.error == STREAM_ERROR:
        return any(
            request.pod == harm.erring_pod
            and _was_open(request, harm.began_s, harm.began_s + _EJECTED_WITHIN_S)
            for harm in harms
            if harm.erring_pod
        )
    return any(_was_on_killed(request, harm, logged) for harm in harms)


def _excused_503s(sent: Sequence[Sent], harm: Harm, logged: Logged) -> list[Sent]:
    """The first few that a full pod turned away behind the gateway. Our Envoy must try another."""
    if not harm.full_pod:
        return []
    met = [
        each
        for each in sent
        if each.door.envoy == "gateway" and _was_open(each, harm.began_s, harm.ended_s)
    ]
    refused = [
        each
        for each in met
        if (each.error or "").startswith("HTTP 503") and _pod_of(each, logged) == harm.full_pod
    ]
    return refused[: ceil(_MAX_503_SHARE * len(met))]


def _pod_of(request: Sent, logged: Logged) -> str | None:
    return request.pod or next((record.pod for record in logged.get(request.id, ())), None)


def _was_on_killed(request: Sent, harm: Harm, logged: Logged) -> bool:
    """A stall excuses nothing: it ends before any client gives up."""
    if request.error == TimeoutError.__name__:
        return False  # Its client should have been told, and not left waiting.
    if request.door is harm.cut_door:
        return _was_open(request, harm.began_s, harm.dead_s)
    pod = _pod_of(request, logged)
    until_s = harm.dead_s + _NOTICED_WITHIN_S * (request.door.envoy == "gateway")
    return pod is not None and pod == harm.killed_pod and _was_open(request, harm.began_s, until_s)


def _flaw_in_records(request: Sent, harms: Sequence[Harm], records: Sequence[Record]) -> str | None:
    if len(records) > 1 or (not records and _needs_record(request, harms)):
        return f"{len(records)} records"
    if request.error == STREAM_ERROR and records and not records[0].has_error:
        return "its stream held an error, and its record has none"
    return None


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
