"""Conversion of Arrow extension types to built-in Polars dtypes, without the library that wrote them."""

import json

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError

_MONTH_NAMES = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_WEEKDAY_NAMES = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
# Both are keyed by pandas frequency alias.
_MONTHS_PER_PERIOD = {"Y": 12, "A": 12, "Q": 3, "M": 1}
_NUMPY_UNITS = {"D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s", "S": "s", "ms": "ms", "us": "us"}


def unwrap_extension_type(column: pl.Series) -> pl.Series:
    """Return the storage values of an extension column, or the start times of a column of pandas periods.

    A column of any other dtype is returned unchanged.

    Raises:
        LatewoodError: If the periods have an unsupported frequency.
    """
    dtype = column.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return column
    storage = column.ext.storage()
    if dtype.ext_name() != "pandas.period":
        return storage
    frequency = json.loads(dtype.ext_metadata() or "")["freq"]
    return _compute_period_starts(storage, frequency)


def _compute_period_starts(ordinals: pl.Series, frequency: str) -> pl.Series:
    """Convert pandas period ordinals, which count periods from 1970, to the start time of each period.

    The anchor of a frequency, such as MAR in Q-MAR or SUN in W-SUN, is where a period ends.
    """
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    period_counts = ordinals.fill_null(0).to_numpy()
    if unit in _MONTHS_PER_PERIOD:
        month_offset = _MONTH_NAMES.index(anchor or "DEC") - 11  # Period 0 with anchor DEC starts in January 1970.
        start_times = (_MONTHS_PER_PERIOD[unit] * period_counts + month_offset).astype("M8[M]")
    elif unit == "W":
        day_offset = _WEEKDAY_NAMES.index(anchor or "SUN") - 10  # Week 0 with anchor SUN starts on 1969-12-22.
        start_times = (7 * period_counts + day_offset).astype("M8[D]")
    elif unit in _NUMPY_UNITS:
        start_times = period_counts.astype(f"M8[{_NUMPY_UNITS[unit]}]")
    else:
        raise LatewoodError(
            f'"{ordinals.name}" holds periods of frequency {frequency}, which latewood does not read.',
            "Convert them with .dt.to_timestamp() before saving.",
        )
    null_mask = ordinals.is_null().to_numpy()
    return pl.Series(ordinals.name, np.where(null_mask, np.datetime64("NaT", "us"), start_times.astype("M8[us]")))
