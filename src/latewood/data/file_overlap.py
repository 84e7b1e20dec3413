"""Detect rows that occur in several files of one table, as they do in exports of overlapping periods.

Rows can also be equal by chance, when the columns have few distinct values. Duplicates between files therefore count
as an overlap only if they are far more frequent than duplicates within a file, or if the files agree on entire times.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.data.value_hashing import count_previous_duplicates, mix_bits

OVERLAP_REASON = "row repeated from an earlier file"

_MIN_EXCESS_RATIO = 5  # An overlap has more than this multiple of the duplicates that are expected by chance.


class FileOverlap(NamedTuple):
    """The result of `find_file_overlap`.

    Attributes:
        is_overlapping: Shape (row_count,). Whether each row repeats a row of an earlier file.
        ambiguous_count: The number of rows that equal one of an earlier file, but may do so by chance.
    """

    is_overlapping: np.ndarray
    ambiguous_count: int


def find_file_overlap(
    row_hashes: np.ndarray, file_indices: np.ndarray, times: np.ndarray | None, are_rows_distinct: bool = False
) -> FileOverlap:
    """Find the rows that repeat those of an earlier file.

    Args:
        row_hashes: A uint64 hash of each row, its time included, shape (row_count,).
        file_indices: The index of each row's file, ascending, shape (row_count,).
        times: Each row's time, or None if the table has no time column.
        are_rows_distinct: Whether other rows of the table show that rows are rarely equal by chance.
    """
    no_rows = np.zeros(len(row_hashes), bool)
    if not len(row_hashes) or file_indices[0] == file_indices[-1]:
        return FileOverlap(no_rows, 0)

    # Copies are numbered within a file and paired one to one, so a row that one file has twice remains twice.
    copy_indices = count_previous_duplicates(row_hashes + mix_bits(file_indices.astype(np.uint64)))
    is_repeat = count_previous_duplicates(row_hashes + mix_bits(copy_indices.astype(np.uint64))) > 0
    if are_rows_distinct or not is_repeat.any():
        return FileOverlap(is_repeat, 0)

    rows = pl.DataFrame({"hash": row_hashes, "file": file_indices, "copy": copy_indices})
    rows = rows.with_columns(time=pl.lit(0.0) if times is None else pl.Series(times))
    rows = rows.with_columns(file_count=pl.col("file").n_unique().over("time"))
    rows_at_shared_times = rows.filter(pl.col("file_count") > 1)
    exceeds_chance = is_repeat.sum() > _MIN_EXCESS_RATIO * _estimate_chance_repeats(rows_at_shared_times)
    if exceeds_chance or _has_identical_times(rows_at_shared_times):
        return FileOverlap(is_repeat, 0)
    return FileOverlap(no_rows, int(is_repeat.sum()))


def _estimate_chance_repeats(rows: pl.DataFrame) -> int:
    """Estimate the number of chance duplicates between files from those within files, with add-one smoothing."""
    # Among rows that are divided at random, equal pairs are `file_count - 1` times as common between files as within.
    other_file_counts = rows["file_count"].to_numpy() - 1
    is_duplicate_within_file = rows["copy"].to_numpy() > 0
    return other_file_counts[is_duplicate_within_file].sum() + other_file_counts.max(initial=0)


def _has_identical_times(rows: pl.DataFrame) -> bool:
    """Return whether, at most times, every file with that time has the same rows, each equally often."""
    rows = rows.with_columns(is_in_every_file=pl.len().over("hash", "copy") == pl.col("file_count"))
    is_time_identical = rows.group_by("time").agg(pl.col("is_in_every_file").all())["is_in_every_file"]
    return 2 * is_time_identical.sum() > len(is_time_identical)
