"""The findings that advise admission by working set, or pacing."""

from collections.abc import Iterator

from picker.analysis.calculators import percent, seconds
from picker.analysis.report.replay import (
    ADMISSION_WAIT_S,
    AdmissionCase,
    PacingCase,
    WhatIf,
    admission_case,
    pacing_case,
)
from picker.analysis.report.schema import Finding


def levers_to_try(result: WhatIf, *, is_routed: bool) -> Iterator[Finding]:
    if result.made is None or result.peak is None:
        return
    replays = result.made.replays
    policy = "" if is_routed else " with the policy `cost`"
    if admission := admission_case(replays, result.peak):
        yield _admission(admission, policy)
    if result.sizing and (pacing := pacing_case(replays, result.peak, result.sizing)):
        yield _pacing(pacing, policy)


def _admission(case: AdmissionCase, policy: str) -> Finding:
    gain = (
        f" In a simulated replay, the same pods then serve {case.turns_gain:.1f} times the turns "
        "a second."
        if case.turns_gain
        else ""
    )
    return Finding(
        cause="conversations_outgrow_caches",
        problem=f"Long conversations together need {case.context_tokens / case.cache_tokens:.1f} "
        f"times what the pods can cache. About {case.conversations:,} go on at once, with "
        f"{case.context_tokens:,} tokens for caches of {case.cache_tokens:,}, and their turns "
        f"compute {percent(case.missed_share)} of their history again.",
        fix=f"Run `picker serve --admission-wait {ADMISSION_WAIT_S:g}`{policy}, if clients and "
        f"gateways can wait {ADMISSION_WAIT_S:g} s longer for a first token. Conversations that "
        f"fit then stay cached while the others wait.{gain}",
    )


def _pacing(case: PacingCase, policy: str) -> Finding:
    target, before, after = case.target, case.unpaced, case.paced
    return Finding(
        cause="prefills_stall_streams",
        problem="At the peak, streams miss the target per token while first tokens have time to "
        f"spare. P90 per token was {_ms(case.logged_tpot_s)} against {_ms(target.tpot_s)}, and to "
        f"the first token {seconds(case.logged_ttft_s)} against {seconds(target.ttft_s)}.",
        fix=f"Run `picker serve --ttft-slo {target.ttft_s:g} --tpot-slo {target.tpot_s:g}`"
        f"{policy}, which paces prefills. In a simulated replay, P90 per token goes from "
        f"{_ms(before.tpot_p90_s)} to {_ms(after.tpot_p90_s)}, and to the first token from "
        f"{seconds(before.ttft_p90_s or 0)} to {seconds(after.ttft_p90_s or 0)}.",
    )


def _ms(time_s: float | None) -> str:
    return f"{1000 * (time_s or 0):,.0f} ms"
