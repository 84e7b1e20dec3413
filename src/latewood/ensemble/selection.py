"""Greedy ensemble selection with replacement (Caruana et al., 2004)."""

from collections.abc import Callable

import numpy as np


def count_greedy_selections(
    compute_loss: Callable[[list[int]], float], member_count: int, iteration_count: int
) -> np.ndarray:
    """Add, `iteration_count` times, the member that gives the lowest loss. Ties go to the lowest index.

    Args:
        compute_loss: Maps a list of member indices, which may repeat, to the loss of their mean prediction.
        member_count: The number of candidate members.
        iteration_count: The number of selections.

    Returns:
        How often each member was selected, of shape (member_count,). Divided by `iteration_count`, these are weights.
    """
    selected_indices: list[int] = []
    for _ in range(iteration_count):
        best_index = min(range(member_count), key=lambda index: compute_loss([*selected_indices, index]))
        selected_indices.append(best_index)
    return np.bincount(selected_indices, minlength=member_count)
