"""Random sampling inside kernels: bootstrap samples and subsamples of rows, and partial shuffles of features.

`rng_state` is a pointer to one uint64, the state of a linear congruential generator. A sample of rows is represented by
*in-bag weights*: one float per training row, which is 0 for a row that is out of bag.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.intrinsics import Pointer

NO_SAMPLING, WITH_REPLACEMENT, WITHOUT_REPLACEMENT = range(3)
_MIN_RELATIVE_WEIGHT = 1e-20  # Trees store weights as float32, in which a positive weight must not underflow.


class RowSampler(NamedTuple):
    """Parameters for sampling the training rows of each tree.

    Attributes:
        method: `NO_SAMPLING`, `WITH_REPLACEMENT` or `WITHOUT_REPLACEMENT`.
        sample_size: Number of draws per tree.
        is_weighted: Whether `weights` applies. If not, it is empty.
        weights: Sample weights scaled to a maximum of 1, or their cumulative sum for `WITH_REPLACEMENT`.
    """

    method: int
    sample_size: int
    is_weighted: bool
    weights: np.ndarray

    @classmethod
    def from_params(
        cls, row_count: int, sample_size: int | None, with_replacement: bool, sample_weight: np.ndarray | None
    ) -> "RowSampler":
        """Choose the sampling method and scale the weights.

        Args:
            row_count: Number of training rows.
            sample_size: Number of draws per tree. None means `row_count`.
            with_replacement: Whether to bootstrap. If not, a `sample_size` that covers all rows of positive weight
                gives `NO_SAMPLING`.
            sample_weight: Nonnegative weights of shape (row_count,), or None for equal weights. They are the rows'
                relative probabilities of being drawn or, under `NO_SAMPLING`, their weights in each tree.
        """
        if sample_size is None:
            sample_size = row_count
        is_weighted = sample_weight is not None
        if sample_weight is None:
            eligible_count = row_count
            weights = np.empty(0)
        else:
            eligible_count = int(np.count_nonzero(sample_weight))
            weights = np.array(sample_weight, dtype=np.float64)
            weights = np.where(weights > 0, np.maximum(weights / weights.max(), _MIN_RELATIVE_WEIGHT), 0.0)
        if with_replacement:
            return cls(WITH_REPLACEMENT, sample_size, is_weighted, np.cumsum(weights))
        method = WITHOUT_REPLACEMENT if sample_size < eligible_count else NO_SAMPLING
        return cls(method, min(sample_size, eligible_count), is_weighted, weights)


@jit_inline
def generate_random_bits(rng_state: Pointer) -> int:
    """Advance `rng_state` (Knuth's MMIX generator) and return its top 53 bits, of which the highest are most random."""
    rng_state[0] = rng_state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(rng_state[0] >> np.uint64(11))


@jit_inline
def generate_random_index(rng_state: Pointer, limit: int) -> int:
    """Advance `rng_state` and return a uniform random integer in [0, limit), for a `limit` below 2**31."""
    return ((generate_random_bits(rng_state) >> 21) * limit) >> 32


@jit_inline
def sample_without_replacement(rng_state: Pointer, items: Pointer, position: int, item_count: int) -> int:
    """Swap a random one of `items[position:item_count]` into `position` and return it: one Fisher-Yates step.

    Args:
        rng_state: The random state, which is advanced.
        items: The population, which is permuted in place.
        position: Number of items drawn so far, which are `items[:position]`.
        item_count: Length of `items`.
    """
    random_index = position + generate_random_index(rng_state, item_count - position)
    items[position], items[random_index] = items[random_index], items[position]
    return items[position]


@jit_inline
def sample_rows(sampler: RowSampler, row_count: int, rng_state: Pointer, in_bag_weights: Pointer) -> None:
    """Write each row's weight in one tree: the number of times it is drawn, or its weight under `NO_SAMPLING`.

    Args:
        sampler: The sampling parameters, as pointers.
        row_count: Number of training rows.
        rng_state: The random state, which is advanced.
        in_bag_weights: Output, one float64 per training row.
    """
    if sampler.method == WITH_REPLACEMENT:
        _sample_rows_with_replacement(sampler, row_count, rng_state, in_bag_weights)
    elif sampler.method == WITHOUT_REPLACEMENT:
        _sample_rows_without_replacement(sampler, row_count, rng_state, in_bag_weights)
    else:
        for row in range(row_count):
            in_bag_weights[row] = sampler.weights[row] if sampler.is_weighted else 1.0


@jit_inline
def _sample_rows_with_replacement(
    sampler: RowSampler, row_count: int, rng_state: Pointer, in_bag_weights: Pointer
) -> None:
    for row in range(row_count):
        in_bag_weights[row] = 0.0
    if not sampler.is_weighted:
        for _ in range(sampler.sample_size):
            in_bag_weights[generate_random_index(rng_state, row_count)] += 1.0
        return
    # Generate uniform order statistics in descending order, so that one pass over the cumulative weights suffices.
    row = row_count - 1
    point = sampler.weights[row_count - 1] * (1 - 2.0**-52)
    for remaining_count in range(sampler.sample_size, 0, -1):
        point *= np.exp(np.log((generate_random_bits(rng_state) + 1) * 2.0**-53) / remaining_count)
        while row > 0 and sampler.weights[row - 1] > point:
            row -= 1
        in_bag_weights[row] += 1.0


@jit_inline
def _sample_rows_without_replacement(
    sampler: RowSampler, row_count: int, rng_state: Pointer, in_bag_weights: Pointer
) -> None:
    """Select `sample_size` rows by weighted sampling with exponential keys (Efraimidis and Spirakis, 2006).

    Each row gets an exponential key whose rate is its weight, and bisection finds the cutoff for the smallest keys.
    `in_bag_weights` holds the keys until the last loop.
    """
    lower_key = 0.0
    upper_key = 0.0
    for row in range(row_count):
        weight = sampler.weights[row] if sampler.is_weighted else 1.0
        in_bag_weights[row] = -np.log((generate_random_bits(rng_state) + 0.5) * 2.0**-53) / weight
        if weight > 0:
            upper_key = max(upper_key, in_bag_weights[row])
    selected_count = row_count + 1
    while selected_count != sampler.sample_size and lower_key < (lower_key + upper_key) / 2 < upper_key:
        middle_key = (lower_key + upper_key) / 2
        selected_count = 0
        for row in range(row_count):
            selected_count += in_bag_weights[row] <= middle_key
        if selected_count < sampler.sample_size:
            lower_key = middle_key
        else:
            upper_key = middle_key
    for row in range(row_count):
        in_bag_weights[row] = in_bag_weights[row] <= upper_key
