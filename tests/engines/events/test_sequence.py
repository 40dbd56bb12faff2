from hypothesis import given
from hypothesis import strategies as st

from picker.engines.events import stream as _stream
from picker.engines.events.stream import Sequencer


def sequencer():
    applied, lost = [], []
    return Sequencer(lambda payload: applied.append(int(payload)), lost.append), applied, lost


@given(st.lists(st.integers(0, 30)))
def test_batches_in_any_order_come_out_once_and_every_hole_is_reported(arrivals):
    order, applied, lost = sequencer()
    for number in [0, *arrivals]:
        assert not order.contradicts(number, b"%d" % number)
        order.add(number, b"%d" % number)
    order.skip_gaps()
    assert applied == sorted({0, *arrivals})
    assert len(applied) + sum(lost) == order.next


def test_repeated_number_is_a_restart_only_with_other_bytes():
    order, _, _ = sequencer()
    for number in (0, 1, 5):
        order.add_live(number, b"%d" % number)
    assert not order.is_from_new_process(1, b"1")
    assert not order.is_from_new_process(5, b"5")
    assert order.is_from_new_process(1, b"7")
    assert order.is_from_new_process(3, b"3")


def test_batches_wait_for_a_gap_only_up_to_the_bound(monkeypatch):
    monkeypatch.setattr(_stream, "MAX_HELD_BATCHES", 3)
    order, applied, lost = sequencer()
    for number in (0, 2, 3, 4, 5):
        order.add_live(number, b"%d" % number)
    assert (applied, lost, order.has_gap) == ([0, 2, 3, 4, 5], [1], False)
