import shutil
from types import SimpleNamespace

import pytest

from picker.analysis.pages.live_report import LiveReport
from picker.analysis.report.options import Options
from picker.errors import InputError
from tests.support.sample_report import write_log


@pytest.fixture
def following(tmp_path):
    folder, clock = write_log(tmp_path / "log"), SimpleNamespace(now_s=0)
    live = LiveReport(folder, Options(replay_requests=0), clock=lambda: clock.now_s)

    def after_a_rest():
        clock.now_s += 1000
        live.refresh().join()
        return live.report

    return SimpleNamespace(live=live, file=folder / "a.jsonl", after_a_rest=after_a_rest)


def test_log_is_read_again_only_when_it_has_changed_and_after_a_rest(following):
    first = following.live.report
    assert following.after_a_rest() is first
    following.file.with_name("b.jsonl").write_text(
        following.file.read_text().replace('"id":"', '"id":"b')
    )
    assert following.live.refresh() is None
    assert following.after_a_rest().requests == 200
    following.file.unlink()
    assert following.after_a_rest().requests == 100


def test_log_that_cannot_be_read_leaves_the_last_report_and_says_why(following):
    shutil.rmtree(following.file.parent)
    assert following.after_a_rest().requests == 100
    assert "does not exist" in following.live.problem
    write_log(following.file.parent)
    following.after_a_rest()
    assert following.live.problem is None


def test_empty_folder_is_waited_on_and_a_missing_one_is_refused(tmp_path):
    assert "holds no decision log" in LiveReport(tmp_path, Options()).problem
    with pytest.raises(InputError, match="does not exist"):
        LiveReport(tmp_path / "missing", Options())
