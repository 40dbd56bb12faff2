"""What it costs to use an adapter on a pod."""

from picker.core.scoring.adapters import AdapterSlots


def test_an_idle_adapter_is_free_until_others_push_it_out():
    slots = AdapterSlots()
    slots.scraped(frozenset("x"), 2)
    slots.scraped(frozenset(), 2)
    assert slots.cost_s("x") == 0 < slots.cost_s("y")

    for adapter in "yz":
        slots.start(adapter)
        slots.finish(adapter)

    assert slots.cost_s("y") == slots.cost_s("z") == 0 < slots.cost_s("x")


def test_waiting_for_a_slot_costs_more_than_loading():
    slots = AdapterSlots()
    slots.scraped(frozenset(), 1)
    load_s = slots.cost_s("y")
    slots.start("x")
    assert slots.cost_s("y") > load_s

    slots.finish("x")
    assert slots.cost_s("y") == load_s


def test_an_adapter_that_the_pod_no_longer_lists_must_be_loaded_again():
    slots = AdapterSlots()
    slots.scraped(frozenset("xy"), 4)
    slots.keep_only(frozenset("y"))

    assert slots.cost_s("y") == 0 < slots.cost_s("x")
