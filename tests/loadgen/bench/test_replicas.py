"""`picker-loadgen bench replicas`: its verdicts, and its parts at a small size."""

import pytest

from loadgen.bench.replicas.cli import compare
from loadgen.bench.replicas.handover import measure_handover
from loadgen.bench.replicas.trial import Arrangement, Trial, run_trial
from loadgen.bench.routing import Measurement, Plan
from loadgen.client import choose_traffic
from picker.analysis.calculators.profiles import DEFAULT_PROFILE


def trial(hit_rate=0.9, ttft_p90_s=1.0, errors=0, replaced=0):
    unknown = dict.fromkeys(Measurement.__struct_fields__)
    known = {"hit_rate": hit_rate, "ttft_p90_s": ttft_p90_s, "errors": errors}
    return Trial(Measurement(**unknown | known), replaced)


@pytest.mark.parametrize(
    ("name", "measured", "holds"),
    [
        ("three", trial(0.891, 1.09), True),
        ("three", trial(0.889), False),
        ("three", trial(ttft_p90_s=1.11), False),
        ("three_rolled", trial(0.881, 2, replaced=3), True),
        ("three_rolled", trial(0.879, replaced=3), False),
        ("three_rolled", trial(errors=1, replaced=3), False),
        ("three_rolled", trial(replaced=2), False),
        ("three_apart", trial(), None),
    ],
)
def test_verdict(name, measured, holds):
    assert compare(name, {"one": trial(), name: measured}).holds is holds


async def test_whole_index_is_handed_over():
    handover = await measure_handover(100_000, seed=0)
    assert handover.blocks_taken == handover.blocks >= 100_000


def test_rolling_every_replica_fails_no_request():
    unset = dict.fromkeys(("trace", "limit"))
    traffic = choose_traffic(
        workload="agents", rate=3, duration=12, warm_up=0, pods=2, seed=0, **unset
    )
    plan, results = Plan(traffic, DEFAULT_PROFILE, 400_000, 1.0, 0), []

    rolled = run_trial(Arrangement("", 2, linked=True, rolled=True), plan, True, results.append)

    assert rolled.measured.errors_by_cause == {}
    assert len(results) == len(traffic.requests)
