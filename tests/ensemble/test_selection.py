"""Greedy ensemble selection.

Each iteration adds, with replacement, the member that gives the lowest loss. The result is each member's selection
count. Here a member is one signed error, and the loss is the square of the mean error.
"""

import numpy as np

from latewood.ensemble.selection import count_greedy_selections


def count_selections(member_errors, iteration_count):
    errors = np.array(member_errors)
    return count_greedy_selections(lambda indices: errors[indices].mean() ** 2, len(errors), iteration_count).tolist()


def test_count_greedy_selections_cancels_opposite_errors():
    # Three parts of +1 cancel one part of -3, and the third member only adds error.
    assert count_selections([1.0, -3.0, 20.0], 8) == [6, 2, 0]


def test_count_greedy_selections_breaks_ties_toward_lowest_index():
    assert count_selections([2.0, 1.0, 1.0], 3) == [0, 3, 0]
