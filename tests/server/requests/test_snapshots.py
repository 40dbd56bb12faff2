"""Fleet snapshots of large pools, from the recorder to the disk and back to their readers."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from picker.analysis.report import Options, build_report
from picker.analysis.traces.decision_log import log_trace
from picker.core.facts import MetricsScraped, PodMetrics
from picker.records import SNAPSHOT_TICK_S, Fingerprinter, LogReader, LogWriter, SnapshotPace
from picker.server.config import LiveConfig
from picker.server.metrics import Metrics
from picker.server.requests import recorder as recorder_module
from picker.server.settings import Settings
from tests.support.routing import router_with
from tests.support.sample_report import START, write_log


def busy(tick, started):
    """The metrics of a pod that has been under load for days."""
    requests = 1_234_567 + 100 * tick
    return PodMetrics(
        **{"running": 48, "waiting": 2, "kv_usage": 0.7312745098039216, "prefix_caching": True},
        **{"block_size": 16, "cache_tokens": 412_304, "process_start_time": started},
        **dict.fromkeys(("prompt_tokens_total", "cache_query_tokens_total"), requests * 8000),
        **{"cache_hit_tokens_total": requests * 6000 + tick**2, "prefill_s_total": requests / 7},
        **{"prefill_requests_total": requests, "prefill_tokens_total": requests * 2000},
        **{"output_tokens_total": requests * 300, "preemptions_total": 12},
    )


@pytest.fixture
def record(monkeypatch):
    def into(folder, pods, ticks, paced=True, restarts=False):
        names = [f"10.128.{number // 250}.{number % 250}:8000" for number in range(pods)]
        router, pace = router_with(*names), SnapshotPace()
        config = LiveConfig(Settings(endpoints="127.0.0.1:8000"))
        clock = SimpleNamespace(time=lambda: START + now_s, process_time=lambda: 1.0)
        monkeypatch.setattr(recorder_module, "time", clock)
        with closing(LogWriter(folder, 1 << 32)) as log:
            recorder = recorder_module.Recorder(config, Fingerprinter(b"secret"), Metrics(), log)
            for tick in range(ticks):
                now_s = tick * SNAPSHOT_TICK_S
                for number, name in enumerate(names):
                    started = START - 0.12 + (now_s if restarts and number == 0 else 0)
                    router.observe(MetricsScraped(name, busy(tick, started)), now_s)
                is_last = tick == ticks - 1  # The one at shutdown.
                if not paced or recorder.wants_snapshot(pace, router, ()) or is_last:
                    recorder.snapshot(router, now_s, {})
        return folder

    return into


@pytest.mark.parametrize("restarts", [False, True])
def test_a_day_of_1000_pods_takes_a_sixteenth_of_the_default_cap(record, tmp_path, restarts):
    folder = record(tmp_path, 1000, ticks=40, restarts=restarts)

    snapshots = list(LogReader(folder).snapshots())
    size = sum(path.stat().st_size for path in folder.iterdir()) / len(snapshots)
    *_, earlier, later, _ = snapshots
    assert len(later.pods) == 1000
    assert size * 86_400 / (later.time - earlier.time) < (4 << 30) / 16
    assert (snapshots[1].time == START + SNAPSHOT_TICK_S) == restarts


def test_readers_get_the_same_from_fewer_snapshots(record, tmp_path):
    def figures(paced):
        folder = write_log(tmp_path / str(paced))
        (folder / "a.fleet").unlink()
        log = LogReader(record(folder, 200, ticks=10, paced=paced))
        report = build_report([folder], Options(replay_requests=0))
        assert report.hit_rate.engine == pytest.approx(0.75, abs=0.001)
        snapshots = list(log.snapshots())
        trace = log_trace(list(log.decisions()), snapshots)
        return len(snapshots), report.hit_rate, report.fleet.pods, trace

    (few, *paced), (many, *unpaced) = figures(True), figures(False)
    assert (few, many) == (4, 10)
    assert paced == unpaced
