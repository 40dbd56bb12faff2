"""Restoring a rewritten model's name changes that name, and nothing else."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from picker.extproc.model_name import NameRestorer
from tests.support.protocol.renamed_answers import ANSWERS, ASKED, SERVED


def restored(answer, cuts):
    restore = NameRestorer(ASKED, SERVED)
    edges = [0, *sorted(cuts), len(answer)]
    return b"".join(restore(answer[a:b], False) for a, b in pairwise(edges)) + restore(b"", True)


def test_only_the_answers_own_model_is_restored_whole_or_byte_by_byte():
    for answer, wanted in ANSWERS:
        assert restored(answer, ()) == restored(answer, range(len(answer))) == wanted


@given(st.binary() | st.text('"\\{}[]:\nmodel').map(str.encode), st.data())
def test_bytes_that_name_no_model_pass_as_they_are_however_they_are_cut(answer, data):
    assert restored(answer, data.draw(st.lists(st.integers(0, len(answer))))) == answer


def test_a_whole_event_is_never_held_back():
    assert NameRestorer("a", "b")(b'data: {"model":"b"}\n\n', False) == b'data: {"model":"a"}\n\n'
