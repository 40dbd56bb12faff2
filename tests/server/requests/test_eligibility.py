from picker.core.facts import ModelsListed, ServedModel
from picker.prompts.request import ParsedRequest
from picker.server.requests.eligibility import Eligibility
from tests.support.routing import router_with

A, B, C = "10.0.0.1:80", "10.0.0.2:80", "10.0.0.2:81"


def test_a_pod_that_has_listed_nothing_gets_only_the_model_that_all_others_have():
    router = router_with(A, B, C)
    router.observe(ModelsListed(A, (ServedModel("m"), ServedModel("x", parent="m"))), 0)
    router.observe(ModelsListed(B, (ServedModel("m"),)), 0)
    eligible = Eligibility(router, None).pods_for

    assert eligible(ParsedRequest(model="x"), None) == {A}
    assert (
        eligible(ParsedRequest(model="m"), None)
        == eligible(ParsedRequest(model="?"), None)
        == {A, B, C}
    )


def test_unreachable_pods_are_left_out_unless_no_other_is_left():
    eligible = Eligibility(router_with(A, B, C), None, unfit=lambda: {B, C}).pods_for

    assert eligible(ParsedRequest(), None) == {A}
    assert eligible(ParsedRequest(), ("10.0.0.2",)) == {B, C}


def test_only_a_stored_responses_own_pod_is_exempt_from_a_cordon():
    router = router_with(A, B, C)
    router.response_stored("known", B)
    eligible = Eligibility(router, None, cordoned=lambda: {B, C}).pods_for

    assert eligible(ParsedRequest(response_id="known"), None) == {B}
    assert eligible(ParsedRequest(response_id="unknown"), None) == {A}
    assert eligible(ParsedRequest(), (C,)) == set()
