"""Model rewrites and tenants' salts change one field each, and nothing else."""

import gzip
import json
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.admission.traffic_rules import RewriteRule, Rewrites
from picker.server.requests.edits import BodyEditor, Wanted

MANY = 2_000_000
CANARY = Rewrites.of([RewriteRule(("chat",), ("v1", "v2", "off"), (9, 1, 0))])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def edit(body, rewrites=CANARY, forced=None, tenant=None, secret=b"secret", **more):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return BodyEditor(secret, Random(0)).edit(body, Wanted(rewrites, forced, tenant, **more))


def salt(tenant, secret=b"secret", **fields):
    return json.loads(edit(fields, tenant=tenant, secret=secret).body)["cache_salt"]


def test_targets_share_by_weight():
    rng = Random(0)
    drawn = Counter(CANARY.target("chat", rng) for _ in range(5000))

    assert drawn.keys() == {"v1", "v2"}
    assert drawn["v2"] == pytest.approx(500, abs=75)


def test_an_exact_match_wins_over_a_catch_all_and_then_the_first_rule():
    rules = [((), "any"), (("a",), "first"), (("a", "b"), "second"), ((), "later")]
    rewrites = Rewrites.of(RewriteRule(matches, (target,), (1,)) for matches, target in rules)

    assert [rewrites.target(model, Random(0)) for model in "abc"] == ["first", "second", "any"]


def test_the_gateways_header_wins_over_the_rules():
    assert edit({"model": "chat"}, forced="v3").renamed == ("chat", "v3")


@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_other_fields_keep_their_values(fields):
    edited = edit(fields | {"model": "chat"})

    assert json.loads(edited.body) == fields | {"model": edited.renamed[1]}


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
def test_a_body_that_no_rule_matches_is_left_alone(body):
    assert edit(body) is None


@pytest.mark.parametrize(
    "body",
    [
        rb'{"prompt": "cut inside an emoji \ud83d"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'\xef\xbb\xbf{"prompt": "a"}',
        '{"prompt": "a"}'.encode("utf-16"),
    ],
)
def test_every_body_that_the_engine_takes_gets_its_salt(body):
    fields = json.loads(edit(body, tenant="a").body)

    assert fields.pop("cache_salt") == salt("a")
    assert repr(fields) == repr(json.loads(body))


def test_no_tenant_can_come_by_anothers_salt():
    own = [salt("a"), salt("b"), salt("a", cache_salt="mine"), salt("a", b"another secret")]

    assert len({*own, salt("b", cache_salt=salt("a"))}) == 5
    assert salt("a", cache_salt=None) == salt("a")


@given(st.dictionaries(st.text(), VALUES, max_size=4), st.sampled_from([None, 0, 2]), st.booleans())
def test_several_changes_at_once_keep_every_other_value(fields, indent, has_salt):
    given_salt = {"cache_salt": "é"} if has_salt else {}
    body = {"priority": -1} | fields | given_salt | {"model": "chat"}
    edited = edit(json.dumps(body, indent=indent).encode(), tenant="a", best_priority=0)

    changed = {"model": edited.renamed[1], "cache_salt": salt("a", **given_salt), "priority": 0}
    assert json.loads(edited.body) == body | changed


def test_of_two_salts_the_one_that_the_engine_reads_is_replaced():
    body = rb'{"cache_salt": "x", "cache\u005fsalt": "y"}'

    assert json.loads(edit(body, tenant="a").body) == {"cache_salt": salt("a", cache_salt="y")}


@pytest.mark.parametrize(
    ("given_priority", "best", "sent"),
    [(-5, 0, 0), ("-5", 0, 0), (-5.0, 0, 0), (3, 0, 3), (3, 10, 10), (-5, -9, -5), (-5, None, -5)],
)
def test_a_bodys_priority_never_outranks_the_operators(given_priority, best, sent):
    edited = edit({"priority": given_priority}, best_priority=best)

    assert (json.loads(edited.body)["priority"] if edited else given_priority) == sent


@pytest.mark.parametrize(
    "body",
    [
        b'{"kv_transfer_params": {"a": 1}}',
        b'{"vllm_xargs": {"kv_transfer_params": "a"}}',
        rb'{"sampling_params": {"extra_args": {"\u006bv_transfer_params": {}}}}',
        b" " * 100 + rb'{"a": "\ud83d", "ec_transfer_params": {"a": 1}}',
        gzip.compress(b'{"kv_transfer_params": {"a": 1}}', mtime=0),
    ],
    ids=["plain", "as an extra", "nested", "odd", "gzip"],
)
def test_transfer_params_are_refused_unless_clients_are_trusted(body):
    assert edit(body).kind == "transfer_params"
    assert edit(body, may_transfer=True) is None


def test_an_escape_among_the_extras_is_no_transfer():
    assert edit(rb'{"vllm_xargs": {"quote": "\u0060"}}') is None
    schema = {"properties": {"lora_id": {"type": "string"}}}
    assert edit({"sampling_params": {"structured_outputs": {"json": schema}}}) is None


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [(b'{"a":', b"[", b"]"), (b'{"a":[NaN', b",[]", b"")],
    ids=["deep", "dense"],
)
def test_a_body_too_complex_to_edit_escapes_no_check(start, item, end):
    body = start + item * MANY + end * MANY

    assert edit(body + b"}", tenant="a").kind == "request_too_complex"
    assert edit(body + b',"kv_transfer_params":{}}').kind == "request_too_complex"
    assert edit(body + b"}", forced="v3") is None


def test_millions_of_values_get_a_salt_and_an_upload_that_is_no_json_gets_none():
    for body in (b'{"prompt":[%s1]}' % (b"1," * MANY), b'{%s"a":0}' % (b'"b":0,' * MANY)):
        assert (
            edit(body, tenant="a").body == body[:-1] + b',"cache_salt":"%s"}' % salt("a").encode()
        )
    assert edit(b"--boundary\r\n", tenant="a").kind == "cannot_isolate"
