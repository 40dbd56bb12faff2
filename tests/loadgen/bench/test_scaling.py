import yaml

from loadgen.bench.scaling import day
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, Setup
from picker.analysis.traces import WORKLOADS
from picker.server.scaling import Targets
from tests.loadgen.bench.running import bench
from tests.support.real_parts.prometheus import SCALED_OBJECT


def test_a_short_day_grows_and_shrinks_the_pool():
    _, found = bench("scaling", "--workload", "unshared", "--hours", "0.5", "--peak-rate", "3")

    assert found["minutes"] == 30
    assert found["held_share"] > 0.85
    assert found["fewest_pods"] < found["most_pods"]
    assert 0 < found["hindsight_replica_hours"] < found["replica_hours"]


def test_a_peak_has_more_conversations_and_not_quicker_ones():
    last_s, gaps_s = {}, set()
    for request in day.make_day("agents", 1, 0.5, Setup()).requests:
        if request.conversation in last_s:
            gaps_s.add(round(request.arrival_s - last_s[request.conversation], 3))
        last_s[request.conversation] = request.arrival_s

    assert len(gaps_s) == 1


def test_it_scales_as_the_shipped_example_does():
    advanced = yaml.safe_load(SCALED_OBJECT.read_text())["spec"]["advanced"]
    down = advanced["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]

    assert down["stabilizationWindowSeconds"] == day.SCALE_DOWN_WINDOW_S
    assert {each["periodSeconds"] for each in down["policies"]} == {day.SCALE_DOWN_PERIOD_S}
    assert down["policies"][0]["value"] == 100 * day.SCALE_DOWN_SHARE


def test_the_default_targets_are_the_simulators():
    assert Targets() == (WORKLOADS["zipf"].ttft_slo_s, DEFAULT_TPOT_SLO_S)
