"""One plain sentence on why a request hit or missed. It claims only what the log shows.

The causes are the report's. Each is the step from one count of leading tokens to the next:

    hit  <=  expected there  <=  held by any pod  <=  sent before  <=  the whole prompt
       wrong index        another pod            evicted           new

Prompts are compared by their logged hashes, so "about N tokens" is within 64 tokens up to 2,048,
and within 512 after that.
"""

from typing import NamedTuple

from picker.analysis.explain.search import EarlierPrompt, nearest_earlier, snapshot_near
from picker.core import FINE_STEP_TOKENS, tokens_covered
from picker.records import CandidateRecord, DecisionRecord, FleetSnapshot, LogReader, was_diverted

_USUAL_BLOCK_TOKENS = 16
_MAIN_SHARE = 0.9  # A cause with this much of a miss is given alone.


class _Cause(NamedTuple):
    tokens: int
    words: str


def summarise(log: LogReader, record: DecisionRecord) -> str:
    if words := _without_a_hit_or_miss(record):
        return words
    try:
        return _hit_or_miss(log, record)
    except ArithmeticError:
        return "the record's figures are out of range"


def _hit_or_miss(log: LogReader, record: DecisionRecord) -> str:
    fleet = snapshot_near(log, record)
    read_tokens = record.rule.inputs.get("prompt_tokens") if record.rule else None
    total = record.prompt_tokens or int(read_tokens or 0)
    reported, predicted = record.cached_tokens, record.predicted_cached_tokens
    if not total or (reported is None and predicted is None):
        return f"the log does not say how much of it was cached{_on(record)}"
    # Text is matched in units of four bytes, and the pod may since have given the true length.
    scale = total / read_tokens if record.token_source == "text" and read_tokens else 1
    hit = min(total, round(scale * (predicted or 0)) if reported is None else reported)
    guess = "" if reported is not None else "probably "
    source = "" if reported is not None else " (predicted: the pod gave no count)"
    block = _block_tokens(fleet, record.pod)
    # An engine computes at least the last token, and with it the last block.
    if hit and total - hit <= block:
        return f"{guess}a full hit: {hit:,} of {total:,} tokens were cached{_on(record)}{source}"
    if _has_no_prefix_caching(fleet, record.pod):
        why = f"prefix caching is off{_on(record)}"
    elif (record.prompts or 1) > 1:
        why = f"it is a batch of {record.prompts} prompts, and only the first was looked up"
    elif record.reason == "unreadable" or record.prefix is None:
        why = _unread(record)
    else:
        why = _joined(_causes(log, record, fleet, total, hit, scale), total - hit)
    return f"{guess}missed {total - hit:,} tokens of {total:,}{source}: {why}"


def _without_a_hit_or_miss(record: DecisionRecord) -> str | None:
    kind = f" ({record.refusal})" if record.refusal else ""
    if record.reason == "rejected":
        return f"reached no pod: the picker answered {record.status}{kind}"
    if record.reason == "cancelled":
        return "reached no pod: the client left before one was picked"
    if record.status is None and not record.is_unwatched:
        return f"got no answer{_on(record)}: the client left first"
    if record.status not in (None, 200):
        return f"ended with status {record.status}{kind}{_on(record)}"
    if record.error and record.cached_tokens is None:
        return f"failed{_on(record)}, with the error {record.error} inside its stream"
    if record.route == "no_body":
        return f"had no prompt, and was answered{_on(record)}"
    if record.prefix is None and record.cached_tokens is None:
        return f"the log does not say how much of it was cached{_on(record)}: {_unread(record)}"
    return None


def _unread(record: DecisionRecord) -> str:
    if record.reason == "stored_response":
        return "it follows a stored response, so it went to the pod that has that"
    cause = f" ({record.token_fallback})" if record.token_fallback else ""
    return f"its prompt could not be read{cause}, so no cache was looked up"


def _causes(
    log: LogReader,
    record: DecisionRecord,
    fleet: FleetSnapshot | None,
    total: int,
    hit: int,
    scale: float,
) -> list[_Cause]:
    def at_least(floor: int, tokens: int | None) -> int:
        return max(floor, min(total, round(scale * (tokens or 0))))

    expected = at_least(hit, record.predicted_cached_tokens)
    held = seen = at_least(expected, record.best_cached_tokens)
    earlier = nearest_earlier(log, record)
    causes = [
        _Cause(expected - hit, _wrong_index(record, expected, hit)),
        _Cause(held - expected, _on_another_pod(record)),
    ]
    if earlier:
        shared = min(total - 1, at_least(0, tokens_covered(earlier.shared_hashes)))
        seen = max(held, shared - shared % _block_tokens(fleet, earlier.record.pod))
        causes.append(_Cause(seen - held, _no_longer_held(record, earlier.record, fleet)))
    return [*causes, _Cause(total - seen, _new(record, earlier, seen, scale))]


def _joined(causes: list[_Cause], missed: int) -> str:
    """The largest first. Those that only rounding could explain are left out."""
    first, *others = sorted(causes, key=lambda cause: -cause.tokens)
    others = [cause for cause in others if cause.tokens >= FINE_STEP_TOKENS]
    is_mostly_new = first is causes[-1]  # Which would hide the part that could be helped.
    if not others or (first.tokens >= _MAIN_SHARE * missed and not is_mostly_new):
        return first.words
    return "; ".join(f"{cause.tokens:,} because {cause.words}" for cause in (first, *others))


def _wrong_index(record: DecisionRecord, expected: int, hit: int) -> str:
    pod = record.prefill.endpoint if record.prefill else record.pod
    words = f"{pod} was expected to hold {expected:,}, but reported {hit:,}"
    if record.token_source == "text":
        return f"{words} (the prompt was matched as text, so that was an estimate)"
    return f"{words} (a {record.estimate} estimate)" if record.estimate else words


def _on_another_pod(record: DecisionRecord) -> str:
    rivals = [each for each in record.candidates if each.endpoint != record.pod]
    holder = max(rivals, key=_held_tokens, default=None)
    if holder is None or not _held_tokens(holder):
        return "its prefix was on another pod"
    chosen, there = record.candidates[0], f"its prefix was on {holder.endpoint}"
    if record.would_pick:
        return f"{there}, but your own balancer chose {record.pod or 'the pod'} (shadow mode)"
    if holder is chosen:
        return f"{there}, which was picked, but the proxy had {record.pod} serve it"
    if record.reason == "stored_response":
        return f"{there}, but the stored response that it follows was on {chosen.endpoint}"
    if record.spill and record.spill.endpoint == holder.endpoint:
        return f"{there}, which was at the overload threshold with {_requests(holder)}"
    if record.policy != "cost":
        return f"{there}, but the {record.policy} policy chose {chosen.endpoint}"
    if holder.cost_s < chosen.cost_s:
        if was_diverted(record):
            return f"{there}, whose wait was over the queue's budget"
        return f"{there}, which was passed over with {_requests(holder)}"
    return f"{there}, {_why_dearer(holder, chosen)}"


def _why_dearer(holder: CandidateRecord, chosen: CandidateRecord) -> str:
    """The term of the cost that counted most against the pod with the prefix."""
    excess = {name: value - chosen.terms.get(name, 0) for name, value in holder.terms.items()}
    inputs = holder.inputs
    match max(excess, key=excess.__getitem__, default=None):
        case "queue_wait_s":
            queued_s = inputs.get("s_per_token", 0) * inputs.get("queued_tokens", 0)
            left_s = queued_s - inputs.get("elapsed_s", 0)
            return f"which had {left_s:.{1 if left_s >= 1 else 3}f} s of prefill queued"
        case "stall_s" | "decode_s" if inputs.get("in_flight"):
            return f"which was busy with {_requests(holder)}"
        case "stall_s" | "decode_s" | "prefill_s":
            return "which was the slower pod"
        case "eviction_s":
            return "whose cache was under more pressure"
        case "fetch_s":
            return "which would have had to load it from an offload tier"
        case "adapter_s":
            return "which would have had to load the adapter"
    return f"which cost {holder.cost_s:.3g} s against {chosen.cost_s:.3g} s"


def _no_longer_held(
    record: DecisionRecord, earlier: DecisionRecord, fleet: FleetSnapshot | None
) -> str:
    name = earlier.prefill.endpoint if earlier.prefill else earlier.pod
    ago = f"{_duration(record.time - earlier.time)} earlier"
    if name is None:
        return f"its prefix was sent {ago}, but no pod was known to hold it"
    sent = f"its prefix was sent to {name} {ago}"
    pod = next((each for each in fleet.pods if each.endpoint == name), None) if fleet else None
    was_scored = any(each.endpoint == name for each in record.candidates)
    if fleet and fleet.time > earlier.time and pod is None and not was_scored:
        return f"{sent}, and that pod had left the pool"
    if pod and earlier.time < (pod.process_start_time or 0) < record.time:
        return f"{sent}, and that pod had since restarted"
    if pod and pod.prefix_caching is False:
        return f"{sent}, and prefix caching is off there"
    if not (was_scored or earlier.prefill):
        if pod and pod.cordoned:
            return f"{sent}, and that pod was cordoned"
        if record.pool_size == len(record.candidates):
            return f"{sent}, and that pod was not eligible for this request"
        # Only a few of a large pool's pods are in the record.
        if fleet is None or (record.pool_size or 0) < len(fleet.pods):
            return f"{sent}, and that pod had evicted it or was not eligible"
    if record.time < earlier.time + (earlier.ttft_s or earlier.duration_s or 0):
        return f"{sent}, and was not known to be cached there yet"
    if pod is None:
        return f"{sent}, and the log does not say why it was gone"
    if not pod.hears_events or record.token_source == "text":
        return f"{sent}, and the picker no longer counted on it, with no KV events to go by"
    if record.estimate == "hybrid":
        return f"{sent}, and that pod had evicted it or the state needed to resume it"
    return f"its prefix had been evicted from {name}, which served it {ago}"


def _new(record: DecisionRecord, earlier: EarlierPrompt | None, seen: int, scale: float) -> str:
    hashes = len(record.prefix or ())
    if not hashes:
        return f"the log cannot compare a prompt of under {FINE_STEP_TOKENS} tokens with others"
    if earlier is None:
        if seen >= FINE_STEP_TOKENS:
            return "no pod was known to hold more, and the log has no earlier prompt like it"
        how = ", matched as text," if record.token_source == "text" else ""
        return f"no earlier prompt in the log{how} begins as this one does"
    shared = max(seen, round(scale * tokens_covered(earlier.shared_hashes)))
    if earlier.shared_hashes == hashes:
        return f"it matches an earlier prompt for the {shared:,} tokens that the log can compare"
    if earlier.shared_hashes == len(earlier.record.prefix or ()):
        return f"it goes on from an earlier prompt, and is new after about {shared:,} tokens"
    return f"it differs from the nearest earlier prompt after about {shared:,} tokens"


def _held_tokens(candidate: CandidateRecord) -> float:
    is_split = candidate.inputs.get("remote_prefill_s")  # Then it fetches what it does not hold.
    fetched = 0 if is_split else candidate.inputs.get("fetched_tokens", 0)
    return candidate.inputs.get("cached_tokens", 0) + fetched


def _block_tokens(fleet: FleetSnapshot | None, name: str | None) -> int:
    sizes = [pod.block_size for pod in fleet.pods if pod.endpoint == name] if fleet else []
    return next(filter(None, sizes), _USUAL_BLOCK_TOKENS)


def _has_no_prefix_caching(fleet: FleetSnapshot | None, name: str | None) -> bool:
    pods = fleet.pods if fleet else []
    return any(pod.endpoint == name and pod.prefix_caching is False for pod in pods)


def _on(record: DecisionRecord) -> str:
    return f" on {record.pod}" if record.pod else ""


def _requests(candidate: CandidateRecord) -> str:
    count = candidate.inputs.get("in_flight", 0)
    return f"{count:.0f} request{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
