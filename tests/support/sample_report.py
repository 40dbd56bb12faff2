"""A made-up report and a made-up log, for testing what shows them."""

import msgspec

from picker.analysis.calculators import Hardware
from picker.analysis.report import schema as m
from picker.analysis.report.conclusions import conclude
from picker.analysis.report.options import Options
from picker.records.schema import DecisionRecord, FleetSnapshot, PodSnapshot

START = 1_790_000_000
PRICED = Options(hardware=Hardware(gpu="H100", model_size="70B"), workload="chat")


def hit_rate(measured=0.84):
    return m.HitRate(
        measured=measured,
        predicted=0.85,
        baseline=0.31,
        ceiling=0.9,
        available=0.86,
        source="responses",
        coverage=1,
    )


def spread(p50, p95, p99):
    return m.Percentiles(samples=900, p50=p50, p90=p95, p95=p95, p99=p99, max=p99)


def full_report(name="acme", **changes):
    """`name` goes in every place where a log's text can reach the page."""
    misses = m.Misses(
        new_content=500_000, evicted=200_000, load_tradeoff=90_000, wrong_index=10_000
    )
    stop = m.SharingStop(from_token=64, to_token=128, request_share=0.2, unshared_tokens=9000)
    waits = {"round-robin": {4: 30, 6: 4, 7: 1.8, 8: 1.1}, "cost": {3: 9, 4: 1.5, 6: 0.6, 8: 0.4}}
    report = m.Report(
        model=name,
        requests=1000,
        skipped_lines=1,
        start=START,
        end=START + 86_400,
        covered_s=86_400,
        policy="cost",
        baseline="round-robin",
        router_replicas=1,
        outcomes=m.Outcomes(served=990, failed=4, cancelled=6, rejected=0),
        hit_rate=hit_rate(),
        misses=misses,
        sharing=m.Sharing(
            stop=stop,
            stops=[stop],
            mean_shared_tokens=4500,
            mean_unique_tokens=500,
            blind_share=0.01,
            text_share=0,
        ),
        findings=[m.Finding(cause="events_off", problem=f"{name} sends no events", fix=name)],
        savings=m.Savings(
            factor=0.45,
            prefill_factor=0.76,
            prefill_s_avoided=230,
            replicas_freed=3,
            replicas_freed_low=2,
            replicas_freed_high=4,
            replicas_removed=0,
        ),
        forecast=None,
        sizing=m.Sizing(
            pods=8,
            peak_start=START,
            peak_rps=6,
            headroom=1.3,
            ttft_slo_s=2,
            tpot_slo_s=0.1,
            target_source="given",
            baseline=m.Need(policy="round-robin", pods=7, low=7, high=8, hit_rate=0.3),
            routed=m.Need(policy="cost", pods=4, low=4, high=5, hit_rate=0.78),
            advised_pods=4,
            spare_replicas=1,
            trials=[
                m.Trial(
                    policy=policy,
                    pods=pods,
                    hit_rate=0.5,
                    ttft_p90_s=s,
                    tpot_p90_s=0.05,
                    holds=s < 2,
                )
                for policy, by_size in waits.items()
                for pods, s in by_size.items()
            ],
            cheapest_to_lose=[m.Retiree(endpoint=name, requests=90, sole_hit_tokens=1200)],
        ),
        replay=m.Replay(
            requests=990,
            windows=1,
            whole_log=True,
            method="replay",
            profile=name,
            hit_rate=0.83,
            logged_hit_rate=0.84,
        ),
        checks=[
            m.Check(
                name="savings_factor",
                title="Savings factor",
                unit="share",
                measured=0.45,
                low=0.42,
                high=0.48,
                basis="simulated",
                detail=name,
            ),
            m.Check(
                name="prefill_speedup",
                title="Prefill speed-up",
                unit="×",
                measured=None,
                detail="No request missed.",
            ),
        ],
        traffic=m.Traffic(
            prompt_tokens=5_000_000,
            output_tokens=99_000,
            mean_rps=0.3,
            peak_rps=6,
            mean_tokens=5100,
            kv_tokens=spread(5000, 7000, 8000),
            ttft_s=spread(0.2, 0.6, 1),
            tpot_s=None,
            duration_s=spread(0.3, 0.5, 0.9),
        ),
        fleet=m.Fleet(pods_at_start=8, pods_at_end=8, cache_tokens=400_000, pods=[]),
        by="tenant",
        groups=[
            m.Group(
                name=each,
                requests=500,
                prompt_tokens=2_500_000,
                hit_rate=hit_rate(),
                misses=misses,
                factor=0.4,
                ttft_p50_s=0.2,
                ttft_p90_s=0.5,
            )
            for each in (name, None)
        ],
        series=[
            m.Moment(
                time=START + 120 * n,
                rps=3 + n % 4,
                measured=None if n == 9 else min(0.85, n / 8),
                predicted=0.85,
                ceiling=0.9,
                ttft_p50_s=0.2,
                ttft_p90_s=0.5 + n % 3 / 10,
                pods=8,
            )
            for n in range(30)
        ],
        notes=[f"A note on {name}."],
    )
    return conclude(msgspec.structs.replace(report, **changes), PRICED)


def write_log(folder, name="acme"):
    """Two pods of 100,000 tokens. Prompts of 2,000 share their first 1,024; answers take 0.8 s."""
    pods = ["10.0.0.1:8000", "10.0.0.2:8000"]
    decisions = [
        DecisionRecord(
            version=1,
            id=str(n),
            time=START + n,
            replica="a",
            tenant=name,
            model=name,
            policy="cost",
            status=200,
            completed=True,
            streamed=True,
            endpoint=pods[n % 2],
            reason="cache",
            token_source="local",
            prompt_tokens=2000,
            output_tokens=100,
            best_cached_tokens=1024 * (n > 0),
            predicted_cached_tokens=1024 * (n > 1),
            cached_tokens=1024 * (n > 1),
            ttft_s=0.1,
            duration_s=0.8,
            pool_size=2,
            key_id="k",
            prefix=[f"{0 if step < 16 else n + 1:04x}{step:03x}" for step in range(31)],
        )
        for n in range(100)
    ]
    idle = {"in_flight": 0, "indexed_blocks": 0, "hears_events": True, "s_per_token": 1e-4}
    members = [
        PodSnapshot(endpoint=pod, block_size=16, cache_tokens=100_000, **idle) for pod in pods
    ]
    snapshots = [FleetSnapshot(version=1, time=START, replica="a", pods=members)]
    folder.mkdir()
    for file, records in (("a.jsonl", decisions), ("a.fleet", snapshots)):
        (folder / file).write_bytes(msgspec.json.Encoder().encode_lines(records))
    return folder
