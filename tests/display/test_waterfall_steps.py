"""Tests of the waterfall steps that the HTML and Matplotlib charts share.

A `WaterfallStep` is one bar: its label, amount, start value and formatted amount. The scale "units" shows plain
numbers.
"""

from latewood.display.waterfall_steps import WaterfallStep, build_waterfall_steps, combine_smallest_amounts

LABELED_AMOUNTS = [("a", 1.0), ("b", 5.0), ("c", 2.0), ("d", -9.0)]


def test_combine_smallest_amounts_keeps_largest_in_order_and_sums_rest():
    assert combine_smallest_amounts(LABELED_AMOUNTS, 2) == [("b", 5.0), ("d", -9.0), ("2 others", 3.0)]


def test_combine_smallest_amounts_keeps_single_remaining_amount():
    assert combine_smallest_amounts(LABELED_AMOUNTS, 3) == LABELED_AMOUNTS


def test_build_waterfall_steps_starts_each_step_at_previous_end():
    steps = build_waterfall_steps([("sales", 24.0), ("rent", -9.0)], 100.0, "units")
    assert steps == [WaterfallStep("sales", 24.0, 100.0, "+24"), WaterfallStep("rent", -9.0, 124.0, "−9")]
