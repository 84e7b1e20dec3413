"""Numba kernels that search and reduce ranges of a related table's rows, which are sorted by key and then by time.

Reduction uses binary lifting, as in a sparse table of which one level is held at a time: a range is decomposed into
blocks whose lengths are powers of two, and each level of blocks is built from the previous one. So a result depends
only on the rows in its range, to the last bit, and a long range costs little more than a short one.
"""

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel

# Operations of `reduce_ranges`. Those from REDUCE_MIN on give NaN for an empty range, and the others 0.
REDUCE_SUM, REDUCE_COUNT_NON_NULL, REDUCE_COUNT_LABEL, REDUCE_MIN, REDUCE_MAX = range(5)


@jit_kernel
def search_sorted_ranges(
    timestamps: np.ndarray, start_offsets: np.ndarray, end_offsets: np.ndarray, boundaries: np.ndarray, out: np.ndarray
) -> None:
    """Binary-search each main row's range of `timestamps` for the first entry at or after each boundary.

    Args:
        timestamps: Of the related rows, ascending within each range.
        start_offsets: The start of each main row's range. Shape (row_count,).
        end_offsets: The exclusive end of each range. Shape (row_count,).
        boundaries: The times to search for. Shape (boundary_count, row_count).
        out: Receives offsets into `timestamps`, or the range's end if all are earlier. Shaped like `boundaries`.
    """
    for row in range(len(start_offsets)):
        for boundary in range(len(boundaries)):
            low = start_offsets[row]
            high = end_offsets[row]
            while low < high:
                middle = (low + high) // 2
                if timestamps[middle] < boundaries[boundary, row]:
                    low = middle + 1
                else:
                    high = middle
            out[boundary, row] = low


@jit_kernel
def reduce_ranges(
    values: np.ndarray,
    operation: int,
    label_code: float,
    start_offsets: np.ndarray,
    end_offsets: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Reduce `values[start_offsets[window, row] : end_offsets[row]]` into `out[window, row]`, skipping NaN.

    Consecutive main rows whose ranges overlap form a group that shares its blocks. If the main rows are sorted, values
    outside every range are never read.

    Args:
        values: A column of the related table.
        operation: One of the `REDUCE_` constants.
        label_code: The value that `REDUCE_COUNT_LABEL` counts.
        start_offsets: Shape (window_count, row_count).
        end_offsets: Exclusive, and shared by a row's windows. Shape (row_count,).
        scratch: A buffer as long as `values`, for one level of blocks.
        out: Shaped like `start_offsets`.
    """
    group_end = 0
    while group_end < len(end_offsets):
        # Extend the group of main rows while their ranges overlap. Together they span values[low:high].
        group_start = group_end
        low = end_offsets[group_end]
        high = end_offsets[group_end]
        max_length = 0
        while group_end < len(end_offsets):
            row_start = end_offsets[group_end]
            for window in range(len(start_offsets)):
                row_start = min(row_start, start_offsets[window, group_end])
            if group_end > group_start and row_start >= high:
                break
            low = min(low, row_start)
            high = max(high, end_offsets[group_end])
            max_length = max(max_length, end_offsets[group_end] - row_start)
            group_end += 1

        for index in range(high - low):
            scratch[index] = _map_value(operation, values[low + index], label_code)
        for window in range(len(start_offsets)):
            for row in range(group_start, group_end):
                out[window, row] = np.nan if operation >= REDUCE_MIN else 0.0

        # scratch[index] is the reduction of `block_size` values from low + index. A range takes one block for each bit
        # that is set in its length.
        block_size = 1
        while block_size <= max_length:
            for window in range(len(start_offsets)):
                for row in range(group_start, group_end):
                    length = end_offsets[row] - start_offsets[window, row]
                    if length > 0 and length & block_size:
                        block = scratch[start_offsets[window, row] - low + (length & (block_size - 1))]
                        out[window, row] = _combine_values(operation, out[window, row], block)
            for index in range(high - low - 2 * block_size + 1):
                scratch[index] = _combine_values(operation, scratch[index], scratch[index + block_size])
            block_size *= 2


@jit_inline
def _map_value(operation: int, value: float, label_code: float) -> float:
    """Return what one value contributes to the reduction."""
    if operation == REDUCE_COUNT_LABEL:
        return 1.0 if value == label_code else 0.0
    if operation == REDUCE_COUNT_NON_NULL:
        return 1.0 if value == value else 0.0
    return 0.0 if operation == REDUCE_SUM and value != value else value


@jit_inline
def _combine_values(operation: int, left: float, right: float) -> float:
    if operation == REDUCE_MIN:
        return np.fmin(left, right)
    return np.fmax(left, right) if operation == REDUCE_MAX else left + right
