"""The index equals the pod model, whatever is stored, evicted, cancelled or restarted."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.profiles import PROFILES
from picker.analysis.sim.engine import Engine, Job, Removed, Stored
from picker.core.facts import BlocksRemoved, CacheCleared, TokensStored
from picker.core.index.keys import chain_keys
from picker.core.scoring.selector import Request
from tests.support.routing import expected_hit, router_with, tokens

BLOCK_SIZES = {"a": 4, "b": 4, "c": 8}
PROFILE = replace(PROFILES["8b-1xh100"], cache_tokens=96, step_tokens=12, max_sequences=3)

# Few pieces, so that prompts often share a prefix, repeat, or end on a block's edge.
prompts = st.lists(st.sampled_from([tokens(n, seed=n) for n in (3, 4, 8)]), min_size=1, max_size=5)
pods = st.sampled_from(sorted(BLOCK_SIZES))
actions = st.one_of(
    st.tuples(st.just("send"), prompts.map(b"".join), st.integers(1, 9)),
    st.tuples(st.just("send"), prompts.map(b"".join), st.just(1)),
    st.tuples(st.just("run"), pods, st.integers(1, 6)),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("restart"), pods),
)


class World:
    def __init__(self):
        self.router = router_with(*BLOCK_SIZES)
        self.engines = {pod: Engine(PROFILE, size) for pod, size in BLOCK_SIZES.items()}
        self.seeds = {pod: index << 32 for index, pod in enumerate(BLOCK_SIZES)}
        self.open = {}
        self.seen = set()
        for pod, size in BLOCK_SIZES.items():  # a first event tells the block size
            self.router.observe(TokensStored(pod, [0], None, tokens(size, "x"), size), 0)
            self.router.observe(BlocksRemoved(pod, [0]), 0)

    def send(self, prompt, output_tokens):
        reservation = self.router.route(Request(self.router.prompt(prompt), streamed=True), 0)
        pod = reservation.decision.chosen.pod
        whole = prompt + tokens(output_tokens, "output")
        job = Job(whole, len(prompt) // 4, output_tokens, self.engine_keys(pod, whole))
        self.engines[pod].submit(job, 0)
        self.open[job] = reservation
        self.seen.add(whole)

    def run(self, pod, runs):
        engine = self.engines[pod]
        for _ in range(runs):
            if engine.start(0) is None:
                return
            outcome = engine.finish()
            for event in outcome.events:
                self.router.observe(self.observation(pod, event), 0)
            for job in outcome.first_tokens:
                self.router.first_token(self.open[job], 0)
            for job in outcome.finished:
                self.router.finish(self.open.pop(job), served=True)

    def cancel(self, index):
        if index < len(self.open):
            job = list(self.open)[index]
            reservation = self.open.pop(job)
            self.engines[reservation.pod.name].abort(job, 0)
            self.router.finish(reservation, served=False)

    def restart(self, pod):
        for job in [job for job, reservation in self.open.items() if reservation.pod.name == pod]:
            self.router.finish(self.open.pop(job), served=False)
        self.engines[pod] = Engine(PROFILE, BLOCK_SIZES[pod])
        self.seeds[pod] += 1
        self.router.observe(CacheCleared(pod), 0)

    def engine_keys(self, pod, content):
        return chain_keys(self.seeds[pod], content, BLOCK_SIZES[pod])

    def observation(self, pod, event):
        if isinstance(event, Removed):
            return BlocksRemoved(pod, event.keys)
        assert isinstance(event, Stored)
        size, first = BLOCK_SIZES[pod], event.first_block
        run = event.job.tag[first * size * 4 : (first + len(event.keys)) * size * 4]
        return TokensStored(
            pod, event.keys, event.job.keys[first - 1] if first else None, run, size
        )

    def assert_agreement(self, pod):
        size = BLOCK_SIZES[pod]
        for content in self.seen:
            held = self.engines[pod].pool.match(self.engine_keys(pod, content))
            assert expected_hit(self.router, pod, content + tokens(1)) == len(held) * size


@given(st.lists(actions, min_size=10, max_size=80))
def test_the_index_equals_the_pod_model(script):
    world = World()
    for name, *arguments in script:
        getattr(world, name)(*arguments)
        busy = {reservation.pod.name for reservation in world.open.values()}
        if name != "send":
            for pod in BLOCK_SIZES.keys() - busy:
                world.assert_agreement(pod)

    for pod in BLOCK_SIZES:
        world.run(pod, 10_000)
        world.assert_agreement(pod)
        assert world.router.pods[pod].in_flight == 0
        world.restart(pod)
    assert len(world.router.index) == 0
