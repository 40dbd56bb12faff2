"""Small logs from the real router and recorder, and ways to spoil them."""

from dataclasses import replace as replace_fields
from functools import cache
from itertools import accumulate, count
from random import Random

from msgspec.structs import replace

from loadgen.bench.report import VirtualLog, virtual_log
from picker.analysis.calculators.profiles import PROFILES
from picker.analysis.report.build import build_report
from picker.analysis.report.options import Options
from picker.analysis.sim.setup import Setup
from picker.analysis.traces.traffic import PodPlan, Request, Segment, Workload

PROFILE = replace_fields(PROFILES["70b-4xh100"], cache_tokens=40_000)


def traffic(
    *, prefixes=24, shared=3000, tail=100, output=40, requests=400, rps=4, pods=4, header=0, seed=0
):
    """With a `header`, a few unique tokens follow that many common ones, as a timestamp would."""
    rng, fresh = Random(seed), count(1 << 20)

    def request(time_s):
        top = (Segment(-1, header), Segment(next(fresh), 8)) if header else ()
        prefix = Segment(rng.randrange(prefixes) if prefixes else next(fresh), shared)
        segments = (*top, prefix, Segment(next(fresh), rng.randint(tail // 2, tail * 3 // 2)))
        return Request(time_s, segments, rng.randint(output // 2, output * 3 // 2))

    times_s = list(accumulate(rng.expovariate(rps) for _ in range(requests)))
    return Workload("test", list(map(request, times_s)), (PodPlan(),) * pods, block_size=64)


@cache
def logged(policy="cost", *, cache_tokens=40_000, threshold=256, tenants=(), secret=b"s", **shape):
    profile = replace_fields(PROFILE, cache_tokens=cache_tokens)
    setup = Setup(policy=policy, profile=profile, overload_threshold=threshold)
    return virtual_log(traffic(**shape), setup, tenants=tenants, secret=secret)[0]


def hit_rate(log):
    return sum(each.cached_tokens for each in log.decisions) / sum(
        each.prompt_tokens for each in log.decisions
    )


def changed(log, decision=lambda each: {}, pod=lambda each, number: {}):
    """Each function gives the fields to change. `number` counts the snapshots."""
    return VirtualLog(
        [replace(each, **decision(each)) for each in log.decisions],
        [
            replace(snapshot, pods=[replace(each, **pod(each, number)) for each in snapshot.pods])
            for number, snapshot in enumerate(log.snapshots)
        ],
    )


def later(log, shift_s):
    return VirtualLog(
        [replace(each, time=each.time + shift_s) for each in log.decisions],
        [replace(each, time=each.time + shift_s) for each in log.snapshots],
    )


def over_a_day(log):
    """The log, and then one of its requests again every hour."""
    last, snapshot = log.decisions[-1], log.snapshots[-1]
    times = [last.time + 3590 * hour for hour in range(1, 25)]
    return VirtualLog(
        log.decisions + [replace(last, id=f"{time}", time=time) for time in times],
        log.snapshots + [replace(snapshot, time=time) for time in times],
    )


def of_model(log, name, **pod_fields):
    """The log as that of a model with pods of its own."""

    def moved(endpoint):
        return endpoint.replace("127.0.0.1", name)

    return changed(
        log,
        lambda each: {
            "id": f"{name}{each.id}",
            "model": name,
            "endpoint": moved(each.endpoint),
            "candidates": [replace(c, endpoint=moved(c.endpoint)) for c in each.candidates],
        },
        lambda pod, _: {"endpoint": moved(pod.endpoint), "models": (name,), **pod_fields},
    )


def pooled(first, second):
    """Two models' logs as one picker writes them, with both models' pods in its snapshots."""
    others = {each.time: each.pods for each in second.snapshots}
    snapshots = [replace(s, pods=s.pods + others.pop(s.time, [])) for s in first.snapshots]
    snapshots += [each for each in second.snapshots if each.time in others]
    return VirtualLog(sorted(first.decisions + second.decisions, key=lambda d: d.time), snapshots)


def report_on(log, folder, **options):
    return build_report([log.write(folder)], Options(**options))


def counts_of(log, folder, **options):
    return report_on(log, folder, replay_requests=0, **options)


def causes(report):
    return {finding.cause for finding in report.findings}


def check(report, name):
    return next(each for each in report.checks if each.name == name)
