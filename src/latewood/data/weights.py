"""Parse and validate a column of sample weights."""

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.io.parsing.type_inference import is_missing_value

_MAX_LISTED_VALUES = 3


def parse_sample_weight(frame: pl.DataFrame, column_name: str) -> np.ndarray:
    """Return the column `column_name` of `frame` as float64 weights. A missing value is 0, and booleans are 0 and 1.

    Raises:
        LatewoodError: If the column is absent, or has a value that is not a finite number of 0 or more.
    """
    if column_name not in frame.columns:
        raise LatewoodError(f'the rows lack "{column_name}", which holds their weights.', "Add that column.")
    column = frame[column_name]
    if column.dtype == pl.String:
        column = column.replace({"true": "1", "false": "0"})
    weights = column.cast(pl.Float64, strict=False).fill_nan(None)

    unparsed_values = column.filter(weights.is_null()).drop_nulls().unique().sort()
    invalid_values = [value for value in unparsed_values if not is_missing_value(str(value))]
    is_invalid = weights.lt(0) | weights.is_infinite() | column.dtype.is_temporal()
    invalid_values += column.filter(is_invalid).head(_MAX_LISTED_VALUES).to_list()
    if invalid_values:
        listing = format_quoted_names(invalid_values, _MAX_LISTED_VALUES)
        raise LatewoodError(
            f'"{column_name}" holds {listing}, and a weight is a number of 0 or more.',
            f"Correct those values, or name another column in {format_argument('weight')}.",
        )
    return weights.fill_null(0).to_numpy()
