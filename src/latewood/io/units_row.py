"""Detection of a row of measurement units, such as "kg, m/s, EUR", directly below a table's header."""

import re
from collections.abc import Callable, Sequence

from latewood.io.parsing.numbers import NUMERIC_NA_STRINGS

# Regular expressions. A term is a symbol or a word with an optional scale and exponent. A unit is a product or quotient
# of terms, any bracketed text, or a date template such as yyyy-mm-dd.
_SYMBOL_PATTERN = (
    r"[kMGTmµμucdhn]?(?:m|g|s|l|L|Wh?|VA?|Ah?|J|Nm?|Pa|Hz|B|bit|bar|mol|cal|Ω)|[hdtKCF]|[°º] ?[CFKNE]?|[%‰°#$€£¥₹]"
    r"|[kM][$€£]|[kM]?(?:USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|SEK|NOK|DKK|PLN)|mmHg|dBA?|PS|UTC"
)
_WORD_PATTERN = (
    r"(?i:(?:sec|second|min|minute|hr|hour|day|week|month|yr|year|deg|degree|met(?:er|re)|mile|inch|lb|pound|ton|tonne"
    r"|lit(?:er|re)|gallon|acre|knot|dollar|euro|cent|unit|piece|item|count|person|point|thousand|million|volt|watt"
    r"|amp|gram|kilo\w+|milli\w+)(?:e?s)?|in|ft|feet|yd|mi|oz|gal|ha|sqft|sqm|mph|kph|kmh|mpg|rpm|bpm|hp|psi|pp[mb]"
    r"|pcs|pct|percent|qty|kwh?|kg|km|usd|eur|gbp|celsius|fahrenheit|kelvin|deg_?[CF]|date|datetime|time|timestamp"
    r"|text|string|number|numeric|integer|int|float|ratio|index)"
)
_TERM_PATTERN = rf"(?:(?:10+|sq\.?|cu\.?) ?)?(?:{_SYMBOL_PATTERN}|{_WORD_PATTERN})\.?(?:\^?-?[123]|[²³])?"
_UNIT_PATTERN = re.compile(
    rf"\[.*\]|\(.*\)|(?:1/|per )?{_TERM_PATTERN}(?:(?: ?[/·*] ?| per | ){_TERM_PATTERN})*"
    r"|(?i:(?:yy|mm|dd|hh|tt|jj)[ymdhstj:./ -]*)"
)
_MAX_UNIT_LENGTH = 30  # Characters.
_TYPE_SAMPLE_SIZE = 9  # Values that decide whether a column is typed.


def is_units_row(
    first_row: Sequence[str], body_rows: Sequence[Sequence[str]], is_number_or_date: Callable[[str], bool]
) -> bool:
    """Return whether `first_row` holds units and not data.

    A units row has no number or date, repeats no value of its columns, and has units above the *typed* columns: those
    that are mostly numbers or dates. The test is conservative, because dropping a data row is worse than keeping a
    units row.

    Args:
        first_row: The row directly below the header.
        body_rows: The rows that follow it.
        is_number_or_date: Tests one field.
    """
    if any(map(is_number_or_date, first_row)):
        return False
    typed_column_fields: list[str] = []
    text_column_fields: list[str] = []
    for index, field in enumerate(first_row):
        if field.casefold() in NUMERIC_NA_STRINGS:
            continue
        values = [
            row[index] for row in body_rows if index < len(row) and row[index].casefold() not in NUMERIC_NA_STRINGS
        ]
        if field in values:
            return False
        sample = values[:_TYPE_SAMPLE_SIZE]
        if 2 * sum(map(is_number_or_date, sample)) > len(sample):
            typed_column_fields.append(field)
        elif values or not _is_unit(field):
            text_column_fields.append(field)
    unit_count = sum(map(_is_unit, typed_column_fields))
    if not all(map(_is_unit, text_column_fields)):  # Such a field may be data, so more evidence is required.
        return unit_count >= 2
    if typed_column_fields and 2 * unit_count >= len(typed_column_fields):
        return True
    # Three different texts above typed columns are taken for units that the pattern does not cover.
    return len(set(typed_column_fields)) > 2 and len(body_rows) > 2 and not text_column_fields


def _is_unit(field: str) -> bool:
    return len(field) <= _MAX_UNIT_LENGTH and bool(_UNIT_PATTERN.fullmatch(field))
