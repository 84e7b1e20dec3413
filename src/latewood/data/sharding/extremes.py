"""Collect the extreme rows and values of each shard of a large table.

Data checks see only a sample of such a table. Adding these rare rows to it makes them decide as they would on all rows.
"""

from collections import Counter

import numpy as np
import polars as pl

from latewood.data.sentinels import MIN_SENTINEL_ROW_COUNT, SENTINELS, detect_target_sentinels
from latewood.data.sharding.store import SORT_KEY_COLUMN
from latewood.data.target_column import CARDINALITY_SAMPLE_SIZE, MAX_CLASS_COUNT


def select_extreme_rows(frame: pl.DataFrame, target: str) -> pl.DataFrame:
    """Return the rows of `frame`, which is sorted by `SORT_KEY_COLUMN`, that a sample must include.

    They are the first and the last, the first of each class, the first with a negative `target`, and a few for each
    column whose minimum or maximum may be a sentinel value such as -999.
    """
    if frame.is_empty():
        return frame
    labels = frame[target]
    row_indices = {0, frame.height - 1}
    if labels.head(CARDINALITY_SAMPLE_SIZE).n_unique() <= MAX_CLASS_COUNT:
        row_indices.update(labels.arg_unique().head(2 * MAX_CLASS_COUNT))
    if labels.dtype.is_numeric():
        row_indices.update(labels.lt(0).arg_true().head(1))
    for column in frame.drop(SORT_KEY_COLUMN):
        if column.dtype.is_numeric():
            for value in SENTINELS & {column.min(), column.max()}:
                row_indices.update(column.eq(value).arg_true().head(MIN_SENTINEL_ROW_COUNT))
    return frame[sorted(row_indices)]


def count_tail_values(labels: pl.Series) -> Counter[float]:
    """Return the row counts of the two lowest and the two highest distinct `labels`, if they are numbers."""
    if not labels.dtype.is_numeric():
        return Counter()
    distinct_values = labels.unique()
    tail_values = (*distinct_values.bottom_k(2), *distinct_values.top_k(2))
    return Counter({value: int(labels.eq(value).sum()) for value in tail_values})


def count_target_sentinels(sample_labels: pl.Series, tail_counts: Counter[float]) -> tuple[tuple[float, int], ...]:
    """Return each sentinel value of the entire table's target, with its row count.

    Args:
        sample_labels: The target in the sample, which includes rows of each possible sentinel.
        tail_counts: The sum of every shard's `count_tail_values`.
    """
    if not tail_counts:
        return ()
    sampled_values = sample_labels.to_numpy()
    unsampled_tail_values = np.setdiff1d(list(tail_counts), sampled_values)
    sentinels = detect_target_sentinels(np.append(sampled_values, unsampled_tail_values))
    return tuple((sentinel, tail_counts[sentinel]) for sentinel in sentinels)
