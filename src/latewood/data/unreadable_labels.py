"""Distinguish unreadable labels, such as "#REF!", from labels that are explicitly null.

Both are parsed as null. An explicit null retracts an earlier version of its row, but an unreadable value does not.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.io.parsing.numbers import parse_number
from latewood.io.read import ParsedTable

# How R, pandas, Python and databases write a null, in lowercase.
_NULL_STRINGS = ("", "na", "n/a", "nan", "<na>", "none", "null", "\\n")


def find_unreadable_labels(table: ParsedTable, labels: pl.Series, plan: Plan) -> np.ndarray:
    """Return a mask of the rows whose target or weight was parsed as null, but is not explicitly null in the source.

    Args:
        table: Supplies the raw values.
        labels: The parsed target of each row.
        plan: Supplies the weight column, and the user's sentinel values in `missing`.
    """
    columns = [labels]
    if plan.weight:
        columns.append(table.frame[plan.weight])
    is_unreadable = np.zeros(len(labels), bool)
    for column in columns:
        if column.null_count():
            has_raw_value = _find_non_null_raw_values(table, column.name, plan.missing.get(column.name, ()))
            is_unreadable |= has_raw_value & column.is_null().to_numpy()
    return is_unreadable


def _find_non_null_raw_values(table: ParsedTable, column_name: str, sentinel_texts: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows whose raw value is neither an explicit null nor one of `sentinel_texts`."""
    null_strings = [*_NULL_STRINGS, *(text.lower() for text in sentinel_texts)]
    file_masks = []
    for raw_frame, ambiguous_row_slice in zip(table.raw_frames, table.ambiguous_null_rows, strict=True):
        raw_column = raw_frame.get_column(column_name, default=pl.repeat(None, raw_frame.height, eager=True))
        has_value = ~raw_column.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(null_strings)
        # In these rows, a raw null may come from a spreadsheet's error cell or from a truncated line.
        is_ambiguous = np.zeros(raw_frame.height, bool)
        if ambiguous_row_slice:
            is_ambiguous[ambiguous_row_slice] = True
        file_masks.append(has_value.fill_null(pl.Series(is_ambiguous)).to_numpy())
    sentinels = [number for number in map(parse_number, sentinel_texts) if number is not None]
    is_sentinel = table.frame[column_name].cast(pl.Float64, strict=False).is_in(sentinels).fill_null(False).to_numpy()
    return np.concatenate(file_masks) & ~is_sentinel
