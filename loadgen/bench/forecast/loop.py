"""The closed loop: log round robin, take the report's smaller fleet, and run it under `cost`."""

from dataclasses import replace
from shutil import copytree

import msgspec

from loadgen.client import ClientSettings, Summary, play_and_summarise
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import running_stack, scaled_pod_flags, scratch_folder
from picker.analysis.report import Options, Report, build_report
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, P99_FACTOR
from picker.analysis.traces import Workload
from picker.errors import InputError


class LiveRun(msgspec.Struct, frozen=True):
    policy: str
    pods: int
    load: float  # Times the first run's rate.
    hit_rate: float | None
    ttft_p90_s: float | None
    tpot_p90_s: float | None
    holds: bool


class Loop(msgspec.Struct, frozen=True):
    workload: str
    forecast_pods: int
    forecast_hit_rate: float
    runs: list[LiveRun]
    simulated: bool = True


def close_the_loop(traffic: Workload, time_scale: float) -> Loop:
    options = Options(
        ttft_slo_s=traffic.ttft_slo_s / time_scale, tpot_slo_s=DEFAULT_TPOT_SLO_S / time_scale
    )
    logged, report = _run(traffic, "round-robin", 1.0, time_scale, options)
    forecast = report.forecast
    if not (forecast and forecast.pods and forecast.hit_rate_on_fewest is not None):
        raise InputError(f"the report gives no fleet size. {' '.join(report.notes)}")
    smaller, counting = traffic.on_pods(forecast.pods), replace(options, replay_requests=0)
    loads = (1.0, options.assumptions.headroom)
    runs = [_run(smaller, "cost", load, time_scale, counting)[0] for load in loads]
    return Loop(traffic.name, forecast.pods, forecast.hit_rate_on_fewest, [logged, *runs])


def _run(
    traffic: Workload, policy: str, load: float, time_scale: float, options: Options
) -> tuple[LiveRun, Report]:
    pods = len(traffic.pods)
    traffic = traffic.at_rate(load * (traffic.rate_rps or 1))
    pod_flags = scaled_pod_flags(time_scale)
    client = ClientSettings(model=DEFAULT_MODEL, time_scale=time_scale)
    with scratch_folder() as folder:
        with running_stack(pods, pod_flags, [f"--policy={policy}"]) as (_, picker):
            summary = play_and_summarise(picker.url, traffic, client, f"{policy} on {pods} pods")
            log_dir = copytree(picker.log_dir, folder / "log")
        report = build_report([log_dir], options)
    latencies = summary.ttft_p90_s, summary.tpot_p90_s
    holds = _holds(summary, traffic.ttft_slo_s)
    return LiveRun(policy, pods, load, report.hit_rate.measured, *latencies, holds), report


def _holds(summary: Summary, ttft_slo_s: float) -> bool:
    limits = (
        (summary.ttft_p90_s, ttft_slo_s),
        (summary.ttft_p99_s, P99_FACTOR * ttft_slo_s),
        (summary.tpot_p90_s, DEFAULT_TPOT_SLO_S),
    )
    return not summary.errors and all(s is not None and s <= limit for s, limit in limits)
