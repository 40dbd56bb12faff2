import contextlib
import datetime
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from loadgen.bench.report import VirtualLog
from picker.analysis.report.period import When, parse_when
from picker.errors import InputError
from tests.analysis.report.logs import counts_of, later, logged

NINE_UTC = datetime.datetime(2026, 3, 1, 9, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-01T09:00:00Z", "2026-03-01t09:00z", "2026-03-01T09:00", " 2026-03-01 09:00 "),
        *("2026-03-01T10:00:00+01:00", "2026-03-01 04:00:00 -0500", "2026-03-01 09:00 UTC"),
        *("20260301T090000Z", "2026-03-01T09:00:00.000000000Z", "2026-03-01T09", "1772355600"),
        "1772355600000",
    ],
)
def test_one_time_as_people_write_it(text):
    assert parse_when("--since", text) == When(NINE_UTC)


@pytest.mark.parametrize(
    "text",
    [
        *("36h", "36H", "1.5d", "1d12h", "1d 12h", "2160m", "129600s", "36 hours", "36 hours ago"),
        *("-36h", "now-36h", "PT36H", "P1DT12H"),
    ],
)
def test_one_age_as_people_write_it(text):
    assert parse_when("--since", text).at(NINE_UTC) == NINE_UTC - 36 * 3600


@pytest.mark.parametrize("text", ["", "24", "1,5h", "1mo", "P1M", "01/03/2026", "2026-13-01", "h"])
def test_what_could_mean_two_things_or_none_is_refused(text):
    with pytest.raises(InputError, match="--until takes an ISO 8601 time"):
        parse_when("--until", text)


@pytest.mark.parametrize("text", ["1M", "now-6M", "3 M ago"])
def test_grafanas_month_is_not_read_as_a_minute(text):
    with pytest.raises(InputError, match="minutes or months"):
        parse_when("--since", text)


@given(st.text() | st.text("0123456789-:.+ TZPhdm"))
def test_any_text_gives_a_time_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert abs(parse_when("--since", text).at(NINE_UTC)) < 1e18


def test_period_gives_the_report_of_a_log_cut_to_it(tmp_path):
    log = logged()
    times = sorted(each.time for each in log.decisions)
    since, until = times[100], times[300]
    parts = (log.decisions, log.snapshots)
    cut = VirtualLog(*([each for each in part if since <= each.time < until] for part in parts))
    report = counts_of(log, tmp_path / "whole", since=When(since), until=When(until))
    assert report.requests == 200
    assert report == counts_of(cut, tmp_path / "cut")


def test_age_counts_back_from_now(tmp_path):
    recent = later(logged(), time.time() - 1800 - logged().decisions[0].time).decisions[:50]
    old = [replace(each, id=f"old{each.id}", time=each.time - 3600) for each in recent[:20]]
    since = parse_when("--since", "1h")
    assert counts_of(VirtualLog(old + recent), tmp_path, since=since).requests == 50
