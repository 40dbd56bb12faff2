"""Model rewrites and tenants' salts change one field each, and nothing else."""

import json
from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core._traffic_rules import RewriteRule, Rewrites
from picker.prompts._request import MAX_JSON_VALUES
from picker.server._edits import BodyEditor, NameRestorer

CANARY = Rewrites.of([RewriteRule(("chat",), ("v1", "v2", "off"), (9, 1, 0))])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def edit(body, rewrites=CANARY, forced=None, tenant=None, secret=b"secret"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return BodyEditor(secret, Random(0)).edit(body, rewrites, forced, tenant)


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


@given(st.lists(st.integers(0, 200)), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_the_clients_name_comes_back_however_the_response_is_cut(cuts, separators):
    event = {"model": "v2", "text": 'quoting "model":"v2"', "last": {"model": "v20"}}
    stream = b"data: %s\n\n" % json.dumps(event, separators=separators).encode() * 2
    edges = [0, *sorted(cuts), len(stream) + 200]
    restore = NameRestorer('my "chat"', "v2")
    chunks = [restore(stream[a:b], False) for a, b in pairwise(edges)]
    lines = b"".join([*chunks, restore(b"", True)]).split(b"\n\n")[:-1]

    assert [json.loads(line[6:]) for line in lines] == [event | {"model": 'my "chat"'}] * 2


def test_a_whole_event_is_never_held_back():
    assert NameRestorer("a", "b")(b'data: {"model":"b"}\n\n', False) == b'data: {"model":"a"}\n\n'


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [(b'{"a":', b"[", b"]"), (b'{"a":[NaN', b",[]", b""), (b'{"a":0', b',"b":0', b"")],
    ids=["deep", "dense", "wide"],
)
def test_a_body_too_complex_to_edit_cannot_escape_its_salt(start, item, end):
    body = start + item * (MAX_JSON_VALUES + 1) + end * (MAX_JSON_VALUES + 1) + b"}"

    assert edit(body, tenant="a").status == 400
    assert edit(body, forced="v3") is None


def test_millions_of_token_ids_get_a_salt_and_an_upload_that_is_no_json_passes():
    items = b"1," * (MAX_JSON_VALUES + 1)

    assert salt("a").encode() in edit(b'{"prompt":[%s1]}' % items, tenant="a").body
    assert edit(b"--boundary\r\n" + items, tenant="a") is None
