"""The decision log that a simulated run would have left."""

from msgspec import UNSET

from picker.analysis.sim.simulation import simulate
from picker.analysis.traces.traffic import block_keys
from picker.core.index.keys import COARSE_STEP_TOKENS, FINE_LIMIT_TOKENS, FINE_STEP_TOKENS
from picker.records.costs import candidate_records
from picker.records.schema import DecisionRecord, FleetSnapshot, PodSnapshot


def logged(workload, setup):
    """Returns its decision records and its fleet snapshots."""
    balancer = setup.balancer(workload.block_size)
    requests, decisions, tickets = [], {}, []  # By each request's number.
    route, sent = balancer.route, balancer._sent

    def keeping_requests(arrival, now_s):
        requests.append(arrival.request)
        return route(arrival, now_s)

    def keeping_decisions(number, reservation):
        decisions[number] = reservation.decision
        return sent(number, reservation)

    balancer.route, balancer._sent = keeping_requests, keeping_decisions
    if (queue := balancer._admission) is not None:
        add = queue.add
        queue.add = lambda ticket: (tickets.append(ticket), add(ticket))
    records = []
    for served in simulate(workload, setup, balancer=balancer).served:
        request, decision = requests[served.number], decisions[served.number]
        record = DecisionRecord(
            version=1,
            id=str(served.number),
            time=1.8e9 + served.arrival_s,
            policy=setup.policy,
            status=200,
            streamed=request.streamed,
            endpoint=str(served.pod),
            reason=decision.reason,
            prompt_tokens=served.prompt_tokens,
            output_tokens=served.output_tokens,
            best_cached_tokens=decision.best_cached_tokens,
            cached_tokens=served.cached_tokens,
            ttft_s=served.ttft_s if request.streamed else None,
            duration_s=served.duration_s,
            pool_size=len(workload.pods),
            candidates=candidate_records(decision),
            prefix=_hashes(request._replace(reply_id=None)),
            **(_waits(tickets[served.number]) if tickets else {}),
        )
        records.append(record)
    pod = PodSnapshot(
        endpoint="0",
        in_flight=0,
        indexed_blocks=0,
        hears_events=True,
        s_per_token=1.0,
        block_size=workload.block_size,
        cache_tokens=setup.profile.cache_tokens,
    )
    ttft_slo_s, tpot_slo_s = setup.targets or (UNSET, UNSET)
    snapshot = FleetSnapshot(
        version=1,
        time=1.8e9,
        replica="test",
        ttft_slo_s=ttft_slo_s,
        tpot_slo_s=tpot_slo_s,
        admission_wait_s=setup.admission_wait_s or UNSET,
        pods=[pod],
    )
    return records, [snapshot]


def _waits(ticket):
    return {
        "queued_s": ticket.cache_wait_s + ticket.paced_s,
        "cache_wait_s": ticket.cache_wait_s or UNSET,
        "paced_s": ticket.paced_s or UNSET,
    }


def _hashes(request):
    fine = block_keys(request, FINE_STEP_TOKENS)[: FINE_LIMIT_TOKENS // FINE_STEP_TOKENS]
    coarse = block_keys(request, COARSE_STEP_TOKENS)[FINE_LIMIT_TOKENS // COARSE_STEP_TOKENS :]
    return [f"f{key}" for key in fine] + [f"c{key}" for key in coarse]
