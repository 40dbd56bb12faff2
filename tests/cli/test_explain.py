"""`picker explain` holds a logged choice to the rule that made it."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from picker.cli.explain import explain
from picker.core.scoring.selector import Request
from picker.records.costs import candidate_records, rule_record
from picker.records.schema import DecisionRecord
from tests.support.routing import router_with, store, tokens


def diverted_record():
    """Pod a is cheaper, for its hit, but its wait is over the queue's budget."""
    router, prompt = router_with("a", "b"), tokens(8000)
    store(router, "a", tokens(3200))
    router.place(Request(router.prompt(tokens(1000, 1)), streamed=True), "a", 0)
    decision = router.preview(Request(router.prompt(prompt), budget_s=0.05), 0)
    chosen, rival = candidates = candidate_records(decision)
    assert chosen.endpoint == "b"
    assert rival.cost_s < chosen.cost_s
    record = DecisionRecord(
        version=1,
        id="1",
        time=0,
        policy="cost",
        reason=decision.reason,
        rule=rule_record(decision),
        candidates=candidates,
        priority=0,
    )
    return msgspec.to_builtins(record)


def explained(record, folder):
    (folder / "decisions-20260101T000000Z-a.jsonl").write_text(json.dumps(record) + "\n")
    return CliRunner().invoke(explain, [str(folder)]).output


def test_the_output_begins_with_one_plain_sentence(tmp_path):
    record = diverted_record() | {"status": 200, "endpoint": "b", "prefix": ["first"]}
    record |= {"prompt_tokens": 3210, "cached_tokens": 0, "best_cached_tokens": 3200}

    assert explained(record, tmp_path).splitlines()[0] == (
        "missed 3,210 tokens of 3,210: its prefix was on a, whose wait was over the queue's budget"
    )


def test_a_decision_that_the_queue_diverted_matches(tmp_path):
    output = explained(diverted_record(), tmp_path)

    assert "the costs match" in output
    assert "over the queue's budget" in output


@pytest.mark.parametrize(("queue_is_on", "verdict"), [(True, "costs match"), (False, "DIFFERS")])
def test_an_older_record_may_have_been_diverted_only_with_the_queue_on(
    tmp_path, queue_is_on, verdict
):
    record = diverted_record()
    record["rule"]["inputs"].pop("diverted", None)
    if not queue_is_on:
        del record["priority"]

    assert verdict in explained(record, tmp_path)


def test_a_dearer_pod_differs_if_the_queue_did_not_divert_it(tmp_path):
    record = diverted_record()
    record["rule"]["inputs"]["diverted"] = 0

    assert "DIFFERS" in explained(record, tmp_path)


def test_each_count_of_tokens_says_where_it_came_from(tmp_path):
    record = diverted_record() | {"prompt_tokens": 3210, "token_source": "pod"}
    record |= {"cached_tokens": 0, "predicted_cached_tokens": 16, "best_cached_tokens": 3200}

    output = explained(record, tmp_path)

    assert "3210 tokens, counted by a pod" in output
    assert "0 reported, 16 predicted, 3200 on the best pod" in output


@pytest.mark.parametrize(
    ("reason", "words"),
    [("session", "its conversation"), ("answered", "answered it"), ("rejected", "refused it")],
)
def test_a_reason_is_put_in_words(tmp_path, reason, words):
    lines = explained(diverted_record() | {"reason": reason}, tmp_path).splitlines()

    assert words in next(line for line in lines if line.startswith("Reason"))
