import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.profiles import PROFILES
from picker.analysis.sim.engine import Cleared, Engine, Job, Removed, Stored, TooLargeError
from picker.analysis.traces.traffic import Request, Segment, block_keys
from tests.support.full_cache import RECORDED_SEEDS, RECORDING, modelled_history

PROFILE = PROFILES["70b-4xh100"]
BLOCK = 4


def engine_of(blocks, **limits):
    return Engine(replace(PROFILE, cache_tokens=blocks * BLOCK, **limits), BLOCK)


def job_of(content, tokens, output=1, reply=None):
    request = Request(0, (Segment(content, tokens),), output, reply)
    return Job(None, tokens, output, block_keys(request, BLOCK))


def drain(engine, now_s=0.0):
    events = []
    while (now_s := engine.busy_until_s or engine.start(now_s)) is not None:
        events += engine.finish().events
    return events


def serve(engine, *jobs):
    for job in jobs:
        engine.submit(job, 0.0)
    return drain(engine)


def test_last_token_is_computed_again_and_its_block_stored_twice():
    engine = engine_of(10)
    serve(engine, job_of(1, 8))
    serve(engine, again := job_of(1, 8))
    assert again.cached_tokens == 4
    assert engine.pool.copies() == {again.keys[0]: 1, again.keys[1]: 2}


def test_blank_blocks_go_first_then_the_oldest_tail():
    engine = engine_of(6)
    serve(engine, old := job_of(1, 9))
    serve(engine, job_of(2, 9))
    assert serve(engine, job_of(3, 9))[0] == Removed([old.keys[1]])


def test_twin_in_the_same_step_hits_blocks_not_yet_announced():
    engine = engine_of(10)
    serve(engine, job_of(1, 9), twin := job_of(1, 9))
    assert twin.cached_tokens == 8


def test_output_fills_blocks_only_when_its_keys_are_given():
    engine = engine_of(10)
    assert len(serve(engine, job_of(1, 6, output=7))) == 1
    assert [e.first_block for e in serve(engine, job_of(2, 6, output=7, reply=9))] == [0, 1, 2]


def test_request_waits_for_room_and_one_that_can_never_fit_is_refused():
    engine = engine_of(4)
    serve(engine, first := job_of(1, 9, output=5), second := job_of(2, 8))
    assert second.admitted_s > first.first_token_s + 4 * PROFILE.step_s
    with pytest.raises(TooLargeError):
        engine.submit(job_of(3, 16, output=2), 0.0)


@pytest.mark.parametrize("seed", RECORDED_SEEDS)
def test_a_full_cache_is_scheduled_as_vllm_scheduled_it(seed):
    recorded = json.loads(gzip.decompress(RECORDING.read_bytes()))[str(seed)]
    assert sum(event[2] == "preempted" for event in recorded["history"]) >= 10
    assert modelled_history(seed, recorded["cache_tokens"]) == recorded["history"]


@pytest.mark.parametrize("reply", [None, 9])
def test_a_preempted_job_keeps_its_output_and_hits_what_is_left_of_it(reply):
    engine = engine_of(9)
    engine.submit(job_of(1, 4, output=14), 0.0)
    engine.submit(newest := job_of(2, 4, output=20, reply=reply), 0.0)
    while not engine.preemptions:
        engine.start(0.0)
        engine.finish()
    assert (newest.running, engine.waiting, engine.generated(newest)) == (False, 1, 13)
    first_token_s = newest.first_token_s

    stored = [event for event in drain(engine) if isinstance(event, Stored)]

    assert all(event.first_block >= 4 for event in stored)
    assert (newest.preemptions, newest.cached_tokens, newest.ended) == (1, 0, True)
    assert newest.first_token_s == first_token_s


def test_reset_fails_while_busy_and_is_announced_with_the_next_step():
    engine = engine_of(10)
    engine.submit(job_of(1, 9), 0.0)
    engine.start(0.0)
    assert not engine.reset()
    drain(engine)
    assert engine.reset()
    assert engine.start(0.0) is None
    assert isinstance(serve(engine, again := job_of(1, 9))[0], Cleared)
    assert again.cached_tokens == 0


def test_step_times_follow_the_profile():
    engine = Engine(PROFILE, 512, slowdown=2)
    engine.submit(Job(None, 8000, 2, []), 0.0)
    first_s = engine.start(0.0)
    assert first_s == pytest.approx(2 * (0.016 + 8000 * 85e-6 + 8000 * 4000 * 1.4e-9))
    engine.finish()
    assert engine.start(first_s) - first_s == pytest.approx(2 * (0.016 + 85e-6 + 8001 * 30e-9))


@pytest.mark.parametrize(
    ("name", "prefill_tokens_per_s", "decode_step_ms"),
    [
        ("70b-4xh100-bf16", 12_000, 23.4),
        ("70b-4xh100-fp8", 16_700, 19.3),
        ("8b-1xh100-bf16", 29_300, 17.9),
        ("8b-1xh100-fp8", 37_000, 15.7),
    ],
)
def test_profile_is_near_its_kernel_timings(name, prefill_tokens_per_s, decode_step_ms):
    """One prompt of 32,768 tokens, and a decode step of 32 requests with 8,192 each."""
    profile = PROFILES[name]
    serve(Engine(profile, 256), job := Job(None, 32_768, 1, []))
    assert 32_768 / job.first_token_s == pytest.approx(prefill_tokens_per_s, rel=0.07)
    step_s = profile.step_s + 32 * profile.decode_work_s(8192, 2)
    assert 1000 * step_s == pytest.approx(decode_step_ms, rel=0.07)


def play(script, max_steps):
    engine = engine_of(24, step_tokens=16, max_sequences=3)
    jobs, actions, history, held = [], [], [], Counter()
    time_s = 0.0
    for gap_ms, content, tokens, output, quoted, abort_ms in script:
        time_s += gap_ms / 1000 + 1e-7
        jobs.append(job_of(content, tokens, output, reply=99 if quoted else None))
        actions.append((time_s, engine.submit, jobs[-1]))
        if abort_ms:
            actions.append((time_s + abort_ms / 1000, engine.abort, jobs[-1]))
    for time_s, act, job in [*sorted(actions, key=lambda a: a[0]), (1e9, None, None)]:
        while (end_s := engine.busy_until_s) is not None and end_s <= time_s:
            outcome = engine.finish()
            for event in outcome.events:
                (held.update if isinstance(event, Stored) else held.subtract)(event.keys)
                history.append((end_s, event.keys))
            history += [(end_s, jobs.index(done)) for done in outcome.finished]
            assert +held == engine.pool.copies()
            engine.start(end_s, max_steps)
        if act:
            act(job, time_s)
            if engine.busy_until_s is None:
                engine.start(time_s, max_steps)
    assert all(job.ended for job in jobs)
    assert (engine.running, engine.waiting, engine.kv_usage) == (0, 0, 0)
    return history


@given(
    st.lists(
        st.tuples(
            st.integers(0, 200),
            st.integers(0, 3),
            st.integers(1, 50),
            st.integers(1, 40),
            st.booleans(),
            st.none() | st.integers(1, 400),
        ),
        min_size=5,
        max_size=25,
    )
)
def test_summed_runs_equal_single_steps_and_events_describe_the_cache(script):
    summed, stepped = play(script, None), play(script, 1)
    assert [what for _, what in summed] == [what for _, what in stepped]
    assert [when for when, _ in summed] == pytest.approx([when for when, _ in stepped])
