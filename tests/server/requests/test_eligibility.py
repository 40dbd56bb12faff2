"""Which pods a request may go to."""

import pytest

from picker.core.facts import ServedModel
from picker.engines.sglang.engine import SGLANG
from picker.prompts.request import ParsedRequest
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.eligibility import Eligibility
from tests.support.protocol.requests import Engines
from tests.support.routing import router_with

A, B, C = "10.0.0.1:80", "10.0.0.2:80", "10.0.0.2:81"
M, N, X = ServedModel("m"), ServedModel("n"), ServedModel("x", parent="m")


@pytest.fixture
def catalog():
    return ModelCatalog()


@pytest.fixture
def eligibility(catalog):
    return lambda router=None, **filters: Eligibility(
        router or router_with(A, B, C), catalog, None, **filters
    )


def test_a_pod_that_has_listed_nothing_gets_only_the_model_that_all_others_have(
    catalog, eligibility
):
    catalog.set_pod(A, (M, X))
    catalog.set_pod(B, (M,))
    eligible = eligibility().pods_for

    assert eligible(ParsedRequest(model="x"), None) == {A}
    assert eligible(ParsedRequest(model="m"), None) == {A, B, C}
    assert eligible(ParsedRequest(model="?"), None) == {A, B, C}


def test_an_unloaded_adapter_goes_to_any_pod_but_one_whose_base_model_left_to_none(
    catalog, eligibility
):
    catalog.set_pod(A, (M, X))
    catalog.set_pod(B, (N,))
    catalog.set_pod(A, (M,))
    chooser, adapter = eligibility(), ParsedRequest(model="x")
    assert chooser.pods_for(adapter, None) == {A, B, C}

    catalog.remove_pod(A)
    assert chooser.pods_for(adapter, None) == set()
    assert chooser.why_none(adapter).status == 503


def test_an_engine_that_takes_any_name_gets_an_unknown_one_only_as_the_lone_model(
    catalog, eligibility
):
    for pod in (A, B, C):
        catalog.set_pod(pod, (M,))
    chooser, unknown = eligibility(engines=Engines(SGLANG)), ParsedRequest(model="?")
    assert chooser.pods_for(unknown, None) == {A, B, C}
    assert chooser.safe_unpicked([A, C]) == [A, C]

    catalog.set_pod(C, (N,))
    assert chooser.pods_for(unknown, None) == set()
    assert chooser.why_none(unknown).status == 404
    assert chooser.safe_unpicked([A, C]) == []


def test_unreachable_pods_are_left_out_unless_no_other_is_left(eligibility):
    eligible = eligibility(unfit=lambda: {B, C}).pods_for

    assert eligible(ParsedRequest(), None) == {A}
    assert eligible(ParsedRequest(), ("10.0.0.2",)) == {B, C}


def test_only_a_stored_responses_own_pod_is_exempt_from_a_cordon(eligibility):
    router = router_with(A, B, C)
    router.response_stored("known", B)
    eligible = eligibility(router, cordoned=lambda: {B, C}).pods_for

    assert eligible(ParsedRequest(response_id="known"), None) == {B}
    assert eligible(ParsedRequest(response_id="unknown"), None) == {A}
    assert eligible(ParsedRequest(), (C,)) == set()
