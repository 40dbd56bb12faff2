"""The growth benchmark."""

import pytest
from click.testing import CliRunner

from loadgen.bench.growth import growth
from loadgen.bench.growth.cli import _table
from loadgen.bench.growth.verdicts import Series, judged
from tests.loadgen.bench.running import bench

SIZES = [10, 100, 1000]


def test_a_tiny_run_has_the_picker_tokenise_and_gives_every_figure():
    _, result = bench("growth", "--pods=1,3", "--tokens=1000,2000", "--rounds=1")
    for series in (result["pods"], result["tokens"]):
        assert series["tokenised_share"] > 0
        assert all(figure["values"][-1] is not None for figure in series["figures"])
    assert [len(result[name]["figures"]) for name in ("pods", "tokens")] == [6, 5]


@pytest.mark.parametrize(
    ("values", "need", "ok"),
    [
        ([1, 1.2, 1.5], "constant", True),
        ([1, 1.2, 3], "constant", False),
        ([None, 200, 180], "constant", True),
        ([1, 12, 140], "linear", True),
        ([5, 6, 105], "linear", False),  # A square, which a fixed cost hides at first.
    ],
)
def test_each_step_is_judged_against_the_jobs_need(values, need, ok):
    assert judged("CPU", SIZES, values, need).ok is ok


def test_a_value_within_the_noise_is_no_base_for_a_verdict():
    assert judged("Memory", SIZES, [-0.1, 4, 40], "linear", noise=1).ok


def test_a_picker_that_skipped_its_work_fails():
    series = Series(SIZES, [judged("CPU", SIZES, [None, 1, 1], "constant")], tokenised_share=0.5)
    assert not series.ok
    assert _table(series, "Pods", "").row_count == 1


@pytest.mark.parametrize("sizes", ["10", "10,10", "10,many", "0,10"])
def test_bad_sizes_are_refused(sizes):
    result = CliRunner().invoke(growth, ["--pods", sizes])
    assert (result.exit_code, "--pods" in result.output) == (2, True)
