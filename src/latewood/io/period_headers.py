"""Detection of the header of a wide table, whose column names are dates or period numbers and so look like data."""

from collections.abc import Sequence

import numpy as np

from latewood.io.parsing.dates import NUMERIC_DATE_PARSERS, parse_utc_timestamp
from latewood.io.parsing.numbers import parse_number

_CALENDAR_NOTATIONS = ("yyyymm", "yyyymmdd", "yyyy.mm", "mm.yyyy")
# Shorter sequences occur in data rows by chance.
_MIN_CALENDAR_CODE_COUNT = 3
_MIN_PERIOD_NUMBER_COUNT = 6
# Inclusive ranges of the difference between consecutive period numbers, or between spreadsheet serial dates that are
# a day, a week, a month or a quarter apart.
_STEP_RANGES = ((1, 1), (7, 7), (28, 31), (89, 92))
_MIN_REGULAR_STEP_FRACTION = 0.9


def is_period_header(first_row: Sequence[str], body_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `first_row` is a row of period labels while most of the rows below it are not.

    Args:
        first_row: The fields of the candidate header that are above columns of numbers or dates.
        body_rows: The same columns of the following rows.
    """
    is_mostly_dates = 2 * sum(map(_is_date, first_row)) > len(first_row)
    if not is_mostly_dates and not _is_period_sequence(first_row):
        return False
    non_empty_rows = [[field for field in row if field] for row in body_rows if any(row)]
    period_like_count = sum(any(map(_is_date, row)) or _is_period_sequence(row) for row in non_empty_rows)
    return 2 * period_like_count < len(non_empty_rows)


def _is_date(field: str) -> bool:
    """Return whether `field` parses as a date and not as a number."""
    if parse_number(field) is not None:
        return False
    return any(parse_utc_timestamp(field, date_order) is not None for date_order in ("dmy", "mdy"))


def _is_period_sequence(fields: Sequence[str]) -> bool:
    """Return whether `fields` are distinct calendar codes (202401, 202402) or evenly spaced numbers (weeks 1 to 52)."""
    numbers = [number for number in map(parse_number, fields) if number is not None]
    if len(numbers) < max(_MIN_CALENDAR_CODE_COUNT, len(fields)):
        return False
    for notation in _CALENDAR_NOTATIONS:
        timestamps = [NUMERIC_DATE_PARSERS[notation](number) for number in numbers]
        if None not in timestamps and len(set(timestamps)) == len(timestamps):
            return True
    if len(numbers) < _MIN_PERIOD_NUMBER_COUNT:
        return False
    steps = np.diff(numbers) * np.sign(numbers[-1] - numbers[0])  # Positive for a descending sequence too.
    return any(
        np.mean((min_step <= steps) & (steps <= max_step)) >= _MIN_REGULAR_STEP_FRACTION
        for min_step, max_step in _STEP_RANGES
    )
