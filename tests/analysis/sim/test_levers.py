"""What holding requests gains on simulated pods, and that it costs nothing at light load."""

from dataclasses import replace

from picker.analysis.calculators.profiles import PROFILES
from picker.analysis.sim.results import Target
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces.traffic import ClosedLoop, PodPlan, Request, Segment, Workload
from picker.analysis.traces.workloads import generate

PROFILE, TARGET = PROFILES["70b-4xh100"], Target(2.0)
PACED = Setup().on(PROFILE, TARGET)


def test_pacing_holds_the_targets_at_a_rate_where_placement_alone_misses():
    workload = generate("unshared", rate_rps=4.15, pods=2, duration_s=400, seed=1)

    plain, paced = (simulate(workload, setup).summary for setup in (Setup(), PACED))

    assert TARGET.strain(paced) <= 1 < TARGET.strain(plain)


def test_at_half_that_rate_pacing_changes_nothing():
    workload = generate("burst", rate_rps=2.5, pods=2)

    assert simulate(workload, PACED).served == simulate(workload, Setup()).served


def turns_done(clients, wait_s, length=30):
    """Conversations of 30,000 to 60,000 tokens, on two pods of 200,000."""
    turns = [
        Request(0, (Segment(1, 30_000 + 1000 * turn),), 200, conversation=0, think_s=3)
        for turn in range(length)
    ]
    workload = Workload("agents", turns, (PodPlan(),) * 2, closed_loop=ClosedLoop(clients, 900))
    setup = Setup(profile=replace(PROFILE, cache_tokens=200_000), admission_wait_s=wait_s)
    served = simulate(workload, setup).served
    return sum(each.arrival_s + each.duration_s < 900 for each in served)


def test_admission_serves_more_turns_when_conversations_outgrow_the_caches():
    assert turns_done(18, 300) > 1.5 * turns_done(18, None)


def test_admission_loses_nothing_where_they_fit():
    assert turns_done(4, 300) >= turns_done(4, None)


def test_admission_loses_little_on_prompts_that_never_come_back():
    assert turns_done(18, 300, length=1) >= 0.95 * turns_done(18, None, length=1)
