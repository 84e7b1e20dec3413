"""Rank encoding of a feature matrix. A tree depends only on the order of each feature's values.

Each feature has a sorted array of float64 *thresholds*, and `Cuts` holds those of all features. The *code* of a value
is 1 plus the number of thresholds below it, and the code of a missing value (NaN) is 0. `rank_features` puts a
threshold between every two consecutive distinct values, up to `MAX_THRESHOLDS`, so every split remains possible.

`RankedMatrix` bit-packs the codes of each row. The rows of a tree node are scattered in memory, and the fewer cache
lines a row spans, the faster it is fetched.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from latewood.core.errors import LatewoodError
from latewood.core.executor import make_batch_slices, map_parallel
from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling, prefetch, select_branchless, to_pointers
from latewood.trees.simd import LANE_COUNT

MAX_THRESHOLDS = 2**24 - 2  # Per feature, so that a code fits in the 24-bit field of a node.
MAX_FEATURE_COUNT = 2**15 - 1  # The feature field of a node has 15 bits.
_BLOCK_ROWS = 1024  # Rows whose binary searches are interleaved.
_MAX_CACHED_THRESHOLDS = 4096  # A search through more thresholds misses the L1 cache, so it prefetches.
_TILE_ROWS = 64  # Rows per tile of a cache-blocked transpose.
_MAX_SERIAL_ELEMENTS = 50_000  # Up to this matrix size, threads cost more than they save.
_WORD_BITS = 32
ENCODE_SCRATCH_SIZE = 2 * _BLOCK_ROWS  # In float64 elements: a value and a search position for each row.


class Cuts(NamedTuple):
    """The sorted split thresholds of every feature.

    Attributes:
        values: The thresholds of all features, concatenated.
        offsets: Start of each feature in `values`, shape (feature_count + 1,).
    """

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_arrays(cls, threshold_arrays: Sequence[np.ndarray]) -> "Cuts":
        """Concatenate `threshold_arrays`, which has one sorted float64 array per feature."""
        return cls(np.concatenate(threshold_arrays), np.cumsum([0, *map(len, threshold_arrays)], dtype=np.int64))

    def get_feature_thresholds(self, feature_index: int) -> np.ndarray:
        """Return a view of the thresholds of the feature `feature_index`."""
        return self.values[self.offsets[feature_index] : self.offsets[feature_index + 1]]


class RankedMatrix(NamedTuple):
    """The codes of a feature matrix, bit-packed by row.

    Attributes:
        packed_codes: `words_per_row` int32 words for each row, followed by one SIMD vector of padding.
        words_per_row: Row stride of `packed_codes`.
        bit_offsets: Position of each feature's lowest bit within a row. No code spans two words.
        code_bitmasks: For each feature, the bitmask that extracts its code after shifting.
        row_count: Number of rows.
        feature_count: Number of features.
    """

    packed_codes: np.ndarray
    words_per_row: int
    bit_offsets: np.ndarray
    code_bitmasks: np.ndarray
    row_count: int
    feature_count: int


class StridedMatrix(NamedTuple):
    """A flat float64 matrix with strides in elements, so that one kernel reads C and Fortran order without a copy."""

    values: np.ndarray
    row_stride: int
    column_stride: int
    row_count: int
    feature_count: int

    @classmethod
    def from_array(cls, features: np.ndarray) -> "StridedMatrix":
        """Wrap `features`, of shape (row_count, feature_count). It is copied only if it is not contiguous float64."""
        row_count, feature_count = features.shape
        is_column_major = features.flags.f_contiguous
        values = np.asarray(features, np.float64, "F" if is_column_major else "C").ravel("K")
        values.setflags(write=False)  # Numba would compile separately for writable and read-only arrays.
        if is_column_major:
            return cls(values, 1, row_count, row_count, feature_count)
        return cls(values, feature_count, 1, row_count, feature_count)


def check_feature_count(feature_count: int) -> None:
    """Raise `LatewoodError` if `feature_count` exceeds `MAX_FEATURE_COUNT`."""
    if feature_count > MAX_FEATURE_COUNT:
        raise LatewoodError(
            f"{feature_count:,} features are more than a forest holds.", f"Use at most {MAX_FEATURE_COUNT:,}."
        )


def rank_features(features: np.ndarray, thread_count: int) -> tuple[RankedMatrix, Cuts]:
    """Rank-encode a matrix for fitting a random forest.

    Args:
        features: Shape (row_count, feature_count), with NaN for missing values.
        thread_count: Maximum number of threads.

    Returns:
        The packed codes, and the thresholds that define them.
    """
    row_count, feature_count = features.shape
    check_feature_count(feature_count)
    if features.size <= _MAX_SERIAL_ELEMENTS:
        thread_count = 1
    matrix = StridedMatrix.from_array(features)
    codes = np.empty((feature_count, row_count), np.int32)
    feature_slices = make_batch_slices(feature_count, min(8, math.ceil(feature_count / thread_count)))
    batches = map_parallel(partial(_rank_feature_batch, matrix, codes), feature_slices, thread_count)
    thresholds = Cuts.from_arrays([array for batch in batches for array in batch])
    ranked_matrix = _allocate_ranked_matrix(thresholds, row_count)
    row_slices = make_batch_slices(row_count, math.ceil(row_count / thread_count))
    map_parallel(
        lambda row_slice: _pack_codes(codes, row_slice.start, row_slice.stop, ranked_matrix), row_slices, thread_count
    )
    return ranked_matrix, thresholds


def _allocate_ranked_matrix(thresholds: Cuts, row_count: int) -> RankedMatrix:
    """Assign a bit field to each feature, and return a matrix with that layout whose codes are all zero."""
    bit_widths = np.array([int(count + 1).bit_length() for count in np.diff(thresholds.offsets)], dtype=np.int32)
    bit_offsets = []
    next_bit = 0
    for bit_width in bit_widths.tolist():
        if next_bit % _WORD_BITS + bit_width > _WORD_BITS:
            next_bit += -next_bit % _WORD_BITS
        bit_offsets.append(next_bit)
        next_bit += bit_width
    words_per_row = math.ceil(next_bit / _WORD_BITS)
    return RankedMatrix(
        # The padding allows a vector load that starts at the last word.
        packed_codes=np.zeros(row_count * words_per_row + LANE_COUNT, np.int32),
        words_per_row=words_per_row,
        bit_offsets=np.array(bit_offsets, np.int32),
        code_bitmasks=(1 << bit_widths) - 1,
        row_count=row_count,
        feature_count=len(bit_widths),
    )


def _rank_feature_batch(matrix: StridedMatrix, codes: np.ndarray, feature_slice: slice) -> list[np.ndarray]:
    """Write the codes of the features in `feature_slice`, and return their thresholds.

    Each feature is encoded right after it is sorted, while its thresholds are still in the CPU cache.
    """
    columns = np.empty((feature_slice.stop - feature_slice.start, matrix.row_count))
    threshold_arrays = []
    _copy_columns(matrix, feature_slice.start, columns)
    for feature_index, values in enumerate(columns, feature_slice.start):
        sorted_values = np.sort(values)
        midpoints = sorted_values[: _replace_with_midpoints(sorted_values)]
        threshold_arrays.append(midpoints[:: len(midpoints) // MAX_THRESHOLDS + 1].copy())
        encode_column(values, threshold_arrays[-1], codes[feature_index])
    return threshold_arrays


@jit_kernel
def _copy_columns(matrix: StridedMatrix, first_feature: int, columns: np.ndarray) -> None:
    """Copy `len(columns)` features, starting at `first_feature`, into the rows of `columns`."""
    for start in range(0, matrix.row_count, _TILE_ROWS):
        for column_index in range(len(columns)):
            source = cast_pointer(
                to_pointers(matrix.values), (first_feature + column_index) * matrix.column_stride, np.float64
            )
            destination = cast_pointer(to_pointers(columns), column_index * matrix.row_count, np.float64)
            for row in range(start, min(start + _TILE_ROWS, matrix.row_count)):
                destination[row] = source[row * matrix.row_stride]


@jit_inline
def compute_midpoint(lower: float, upper: float) -> float:
    """Return a threshold in [lower, upper), even if the two are adjacent floats or one is infinite."""
    midpoint = lower / 2 + upper / 2
    return midpoint if lower <= midpoint < upper else lower


@jit_kernel
def _replace_with_midpoints(sorted_values: np.ndarray) -> int:
    """Overwrite the start of `sorted_values` with the midpoints between distinct values, and return their count.

    NaNs sort last and produce no midpoint.
    """
    values = to_pointers(sorted_values)
    midpoint_count = 0
    for index in range(len(sorted_values) - 1):
        lower = values[index]
        upper = values[index + 1]
        values[midpoint_count] = compute_midpoint(lower, upper)
        midpoint_count += lower < upper
    return midpoint_count


def encode_column(values: np.ndarray, feature_thresholds: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Encode one feature, and return a view of `codes`.

    Args:
        values: The feature's values, of shape (row_count,), with NaN for missing values.
        feature_thresholds: Its sorted float64 thresholds.
        codes: Output, contiguous int32 of shape (row_count,).
    """
    matrix = StridedMatrix.from_array(values[:, None])
    thresholds = Cuts(feature_thresholds, np.array([0, len(feature_thresholds)]))
    return encode_matrix(matrix, thresholds, codes[:, None])[:, 0]


def encode_matrix(matrix: StridedMatrix, thresholds: Cuts, codes: np.ndarray) -> np.ndarray:
    """Encode every value of a matrix, and return `codes`.

    Args:
        matrix: The feature values, with NaN for missing values.
        thresholds: The thresholds of each of its features.
        codes: Output, C-contiguous int32 of shape (row_count, feature_count).
    """
    _encode_all_rows(matrix, thresholds, codes, np.empty(ENCODE_SCRATCH_SIZE))
    return codes


@jit_kernel
def _encode_all_rows(matrix: StridedMatrix, thresholds: Cuts, codes: np.ndarray, scratch: np.ndarray) -> None:
    encode_row_range(
        to_pointers(matrix),
        to_pointers(thresholds),
        np.int64(0),
        matrix.row_count,
        to_pointers(codes),
        matrix.feature_count,
        to_pointers(scratch),
    )


@jit_inline
def encode_row_range(
    matrix: StridedMatrix,
    thresholds: Cuts,
    start_row: int,
    row_count: int,
    codes: Pointer,
    code_stride: int,
    scratch: Pointer,
) -> bool:
    """Encode consecutive rows by binary search, and return whether any value is missing.

    The searches of a block of rows are interleaved, which hides the latency of each search's dependent loads.

    Args:
        matrix: Feature values, as pointers.
        thresholds: Thresholds, as pointers.
        start_row: First row of `matrix` to encode.
        row_count: Number of rows to encode.
        codes: Output. Row `start_row + i` is written at `i * code_stride`.
        code_stride: Row stride of `codes`, in elements.
        scratch: At least `ENCODE_SCRATCH_SIZE` float64 elements.
    """
    values = scratch
    positions = cast_pointer(scratch, _BLOCK_ROWS, np.int64)
    has_missing = False
    for block_start in range(0, row_count, _BLOCK_ROWS):
        block_size = min(_BLOCK_ROWS, row_count - block_start)
        for feature_index in range(matrix.feature_count):
            source = cast_pointer(
                matrix.values,
                (start_row + block_start) * matrix.row_stride + feature_index * matrix.column_stride,
                np.float64,
            )
            for row in range(block_size):
                values[row] = source[row * matrix.row_stride]
                positions[row] = 0
            candidate_count = thresholds.offsets[feature_index + 1] - thresholds.offsets[feature_index] + 1
            needs_prefetch = candidate_count > _MAX_CACHED_THRESHOLDS
            while candidate_count > 1:
                half = candidate_count >> 1
                candidate_count -= half
                pivots = cast_pointer(thresholds.values, thresholds.offsets[feature_index] + half - 1, np.float64)
                if needs_prefetch:
                    for row in range(block_size):
                        disable_unrolling()
                        position = select_branchless(
                            pivots[positions[row]] < values[row], positions[row] + half, positions[row]
                        )
                        positions[row] = position
                        prefetch(pivots, position - half + (candidate_count >> 1))
                else:
                    for row in range(block_size):
                        disable_unrolling()
                        positions[row] = select_branchless(
                            pivots[positions[row]] < values[row], positions[row] + half, positions[row]
                        )
            for row in range(block_size):
                # NaN is greater than no threshold and is not equal to itself, which makes its code 0.
                codes[(block_start + row) * code_stride + feature_index] = positions[row] + (values[row] == values[row])
                has_missing |= values[row] != values[row]
    return has_missing


@jit_inline
def encode_row(matrix: StridedMatrix, thresholds: Cuts, row: int, codes: Pointer) -> bool:
    """Write the codes of one row to `codes`, and return whether any value is missing.

    The binary searches of all features are interleaved, for as many steps as the longest one needs.

    Args:
        matrix: Feature values, as pointers.
        thresholds: Thresholds, as pointers.
        row: Index of the row in `matrix`.
        codes: Output, one int32 per feature.
    """
    values = cast_pointer(matrix.values, row * matrix.row_stride, np.float64)
    candidate_count = np.int64(1)
    has_missing = False
    for feature_index in range(matrix.feature_count):
        candidate_count = max(
            candidate_count, thresholds.offsets[feature_index + 1] - thresholds.offsets[feature_index] + 1
        )
        codes[feature_index] = 0
    while candidate_count > 1:
        half = candidate_count >> 1
        candidate_count -= half
        for feature_index in range(matrix.feature_count):
            disable_unrolling()
            first_index = thresholds.offsets[feature_index]
            last_index = thresholds.offsets[feature_index + 1] - 1
            position = np.int64(codes[feature_index])
            pivot_index = first_index + position + half - 1
            is_above = (
                thresholds.values[max(min(pivot_index, last_index), 0)] < values[feature_index * matrix.column_stride]
            )
            codes[feature_index] = select_branchless(is_above & (pivot_index <= last_index), position + half, position)
    for feature_index in range(matrix.feature_count):
        is_missing = np.isnan(values[feature_index * matrix.column_stride])
        codes[feature_index] += not is_missing
        has_missing |= is_missing
    return has_missing


@jit_inline
def get_packed_code(ranked_matrix: RankedMatrix, row: int, bit_offset: int, bitmask: int) -> int:
    """Return the code of one row and one feature.

    Args:
        ranked_matrix: The packed codes, as pointers.
        row: The row index.
        bit_offset: The feature's entry of `ranked_matrix.bit_offsets`.
        bitmask: Its entry of `ranked_matrix.code_bitmasks`.
    """
    word = ranked_matrix.packed_codes[row * ranked_matrix.words_per_row + (bit_offset >> 5)]
    return (word >> (bit_offset & 31)) & bitmask


@jit_kernel
def _pack_codes(codes_array: np.ndarray, start_row: int, stop_row: int, ranked_arrays: RankedMatrix) -> None:
    """Bit-pack a range of rows from `codes_array`, which has shape (feature_count, row_count)."""
    ranked_matrix = to_pointers(ranked_arrays)
    for tile_start in range(start_row, stop_row, _TILE_ROWS):
        for feature_index in range(ranked_matrix.feature_count):
            codes = cast_pointer(to_pointers(codes_array), feature_index * ranked_matrix.row_count, np.int32)
            shift = ranked_matrix.bit_offsets[feature_index] & 31
            words = cast_pointer(ranked_matrix.packed_codes, ranked_matrix.bit_offsets[feature_index] >> 5, np.int32)
            for row in range(tile_start, min(tile_start + _TILE_ROWS, stop_row)):
                words[row * ranked_matrix.words_per_row] |= codes[row] << shift
