"""Tables with one column for each period, which must be unpivoted before they can be forecast."""

import re
from collections.abc import Sequence

from latewood.core.arguments import format_argument
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.io.parsing.dates import MONTH_BY_NAME

_MIN_PERIOD_COLUMNS = 4  # Fewer columns that are named for dates are likely to be features.
_MIN_NUMBERED_COLUMNS = 12  # Names such as "day_1" are weaker evidence, since lag features have them too.
_YEAR = r"(?:19|20)\d\d"
# Matches 2020, 202001, 1/31/20, jan-20 or q1 2020, after casefolding and with a month's name replaced by "#".
_DATE_PATTERN = re.compile(
    rf"(?<!\d)(?:{_YEAR}(?:[01]\d(?:[0-3]\d)?)?(?!\d)|\d\d?[-/.]\d\d?[-/.]\d\d)|#\W?\d\d|\d\W?#|^#$|q[1-4]\W?\d\d"
)
_NUMBERED_PERIOD_PATTERN = re.compile(r"(?:d|day|w|wk|week|month|period)\W?_?\d+")


def describe_wide_layout(numeric_columns: Sequence[str], columns: Sequence[str]) -> Finding | None:
    """Return a finding if most of a table's `columns` are `numeric_columns` that are named for periods."""
    dated_columns = [name for name in numeric_columns if _contains_date(name)]
    numbered_columns = [name for name in numeric_columns if _NUMBERED_PERIOD_PATTERN.fullmatch(name.casefold())]
    periods = numbered_columns if len(numbered_columns) >= _MIN_NUMBERED_COLUMNS else dated_columns
    if len(periods) < _MIN_PERIOD_COLUMNS or 2 * len(periods) < len(columns):
        return None
    index_columns = [name for name in columns if name not in periods]
    message = (
        f"{len(periods):,} columns are named for periods ({format_quoted_names(periods[:1])} to "
        f"{format_quoted_names(periods[-1:])}), so the table is in wide format. "
        "To forecast, unpivot it to one row for each series and period, in Polars with "
        f'frame.unpivot(index={index_columns!r}, variable_name="period"). '
        f'Reduce "period" to its date or number, and train with {format_argument("time", "period")}.'
    )
    return Finding("wide-layout", "warning", message, tuple(periods))


def _contains_date(name: str) -> bool:
    text = re.sub(r"[^\W\d_]+", lambda word: "#" if word[0] in MONTH_BY_NAME else word[0], name.casefold().strip())
    return _DATE_PATTERN.search(text) is not None
