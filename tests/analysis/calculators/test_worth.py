from pathlib import Path

import pytest

from picker.analysis.calculators.assumptions import DEFAULTS, edited
from picker.analysis.calculators.saved import dump_assumptions, parse_assumptions
from picker.analysis.calculators.worth import Hardware, covers_a_day, replica_cost
from picker.errors import InputError

RELEASED = Path(__file__).parents[2] / "fixtures" / "release-1" / "assumptions.yaml"


def year(given, assumptions=DEFAULTS, **pods):
    worth = replica_cost(given, assumptions, **pods).of_year(22)
    return worth.gpu_hours, worth.usd, worth.kwh, worth.co2_tonnes


@pytest.mark.parametrize(
    ("given", "pods", "expected"),
    [
        ({}, {}, (None, None, None, None)),
        ({"gpu": "H100"}, {}, (None, None, None, None)),
        ({"model_size": "70B"}, {}, (770_880, None, None, None)),
        ({"gpu": "h100", "model_size": "70b"}, {}, (770_880, 2_698_080, 539_616, 246.4)),
        ({"hourly_usd": 2, "gpus_per_replica": 4}, {}, (770_880, 1_541_760, None, None)),
        ({"replica_hourly_usd": 0.5}, {}, (None, 96_360, None, None)),
        ({}, {"pod_gpu": "nvidia-l4", "pod_gpus": 1}, (192_720, None, 13_875.84, None)),
        (
            {"model_size": "8B"},
            {"pod_gpu": "NVIDIA-H100-80GB-HBM3", "pod_gpus": 4},
            (770_880, 2_698_080, 539_616, 246.4),
        ),
    ],
)
def test_each_figure_is_unknown_until_its_inputs_are_known(given, pods, expected):
    assert year(Hardware(**given), **pods) == expected


@pytest.mark.parametrize(
    ("label", "hourly_usd", "watts"),
    [
        ("NVIDIA-H100-PCIe", 3.5, 350),
        ("nvidia-tesla-a100", 2.5, 400),
        ("AMD_Instinct_MI300X_OAM", 4, 750),
        ("NVIDIA-GH200-480GB", None, None),
        ("NVIDIA-A10", None, None),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", None, None),
        ("NVIDIA-H100-80GB-HBM3-SHARED", None, None),
    ],
)
def test_label_gets_the_price_and_power_of_that_gpu_and_of_no_similar_one(label, hourly_usd, watts):
    cost = replica_cost(Hardware(), pod_gpu=label, pod_gpus=1)
    assert (cost.hourly_usd, cost.gpu_watts) == (hourly_usd, watts)


def test_price_names_its_inputs_and_their_sources():
    cost = replica_cost(Hardware(), pod_gpu="NVIDIA-H200", pod_gpus=2)
    assert cost.price_inputs == (
        "$9.00 a replica-hour: 2 × H200 (from the pods) at $4.50 an hour (list price)"
    )


def test_misspelt_gpu_is_refused_unless_it_comes_with_a_price():
    with pytest.raises(InputError, match="B200, H200"):
        replica_cost(Hardware(gpu="H1000"))
    assert replica_cost(Hardware(gpu="H1000", hourly_usd=9)).hourly_usd == 9


def test_defaults_in_a_written_out_file_are_not_the_users_own():
    released = parse_assumptions(RELEASED.read_bytes())
    assert "headroom" in released.stated
    assert "target_ms" not in released.stated
    assert parse_assumptions(dump_assumptions(DEFAULTS).encode()).stated == set()
    assert parse_assumptions(b"Target-MS: 2000").stated == {"target_ms"}


def test_the_one_price_that_the_user_set_says_which_gpu_they_run():
    ours = edited(DEFAULTS, {"gpu_hourly_usd.a100": "1"})
    assert year(Hardware(gpus_per_replica=1), ours)[1] == 22 * 8760
    both = edited(ours, {"gpu_hourly_usd.H100": "2"})
    assert year(Hardware(gpus_per_replica=1), both)[1] is None


def test_only_a_whole_day_may_be_scaled_to_a_year():
    assert [covers_a_day(s) for s in (52, 23 * 3600, 86_340)] == [False, False, True]
