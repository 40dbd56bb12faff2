"""Requests that are not one plain sequence. The expected counts are those of vLLM 0.32."""

import pytest

from picker.core.scoring.selector import Request
from picker.prompts.apis.demand import Demand
from picker.prompts.request import ParsedRequest
from picker.records.usage import Usage
from picker.server.requests.engine_work import engine_work
from picker.server.requests.result import RequestResult
from tests.support.routing import router_with, store, tokens


@pytest.mark.parametrize(
    ("demand", "usage", "predicted", "streamed", "counted"),
    [
        (Demand(samples=3), Usage(152, 6, 128), 0, False, (456, 256)),
        (Demand(samples=3), Usage(152, 6, 0), 64, True, (456, 256)),
        (Demand(samples=3), Usage(152, 6, None), 0, False, (456, None)),
        (Demand(samples=2, skips_cache=True), Usage(151, 4, 0), 0, False, (302, 0)),
        (Demand(prompts=3), Usage(456, 6, 128), 0, False, (456, 256)),
        (Demand(samples=2, is_beam_search=True), Usage(151, 8, None), 128, False, (1069, 896)),
    ],
)
def test_every_sequence_is_counted(demand, usage, predicted, streamed, counted):
    assert engine_work(demand, usage, predicted, 32, streamed=streamed) == counted


@pytest.mark.parametrize(
    ("demand", "prompt_tokens", "evidence"),
    [
        (Demand(), 500, 0),
        (Demand(skips_cache=True), 500, None),
        (Demand(may_be_cut=True), 500, 0),
        (Demand(may_be_cut=True), 400, None),
    ],
)
def test_a_miss_counts_against_the_index_only_if_our_tokens_were_looked_up(
    demand, prompt_tokens, evidence
):
    parsed = ParsedRequest(source="local", content=tokens(500), prompt_tokens=500, demand=demand)
    result = RequestResult(parsed=parsed, usage=Usage(prompt_tokens, 1, 0))
    assert result.hit_on_tokens_read == evidence


def test_load_counts_each_sequence_and_no_hit_for_a_request_that_skips_the_cache():
    router = router_with("a")
    store(router, "a", tokens(512))
    prompt = router.prompt(tokens(512))
    reservation = router.route(Request(prompt, True, sequences=3, skips_cache=True), 0)
    assert reservation.candidate.held_tokens == 0
    inputs = router.preview(Request(prompt), 0).chosen.inputs
    assert (inputs.in_flight, inputs.context_tokens) == (3, 3 * 512)
    assert inputs.queued_tokens >= 3 * 512
    router.finish(reservation, served=True)
    assert router.preview(Request(prompt), 0).chosen.inputs.in_flight == 0
