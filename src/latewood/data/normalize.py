"""Normalize category labels, sort them, and parse the quantities and words that they contain.

A normalized label is the canonical text of a value, so that "Red ", "red" and "RED." are one category.
"""

import re
import string
import unicodedata
from collections.abc import Collection
from datetime import date
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import polars as pl

from latewood.io.parsing.dates import WEEKDAY_NAMES, format_iso_timestamp, to_epoch_seconds
from latewood.io.parsing.numbers import NA_STRINGS, format_canonical_number

ASCII_LOWERCASE_TABLE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
BOOLEAN_LABELS = (("false", "no", "n", "f", "0"), ("true", "yes", "y", "t", "1"))
HOUR_UNIT_PATTERN = re.compile(r"[0-9]\s*(h|hrs?|hours?)\b")  # Beside hours, the unit "m" means minutes.

_DECIMAL_PATTERN = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{1,30})?")
_SIMPLE_TEXT_PATTERN = r"^([!-~]+ )*[!-~]*[!-\-/-~]$"  # ASCII with single spaces, and no trailing period.
_NONCANONICAL_NUMBER_PATTERN = r"^([-+0][0-9.]+|[0-9]+\.[0-9]+)$"  # A sign, a leading zero or a fraction.
# Groups: the integer digits, the fractional digits and the unit.
_AMOUNT_PATTERN = re.compile(
    r"""([0-9]{1,3}(?:,[0-9]{3}){1,5}(?![0-9])|[0-9]{1,18})(?:[.,]([0-9]+))?\s*([a-z]+|''|['"])?"""
)
_SERIAL_PATTERN = re.compile(r"((?!-)[^0-9]*)([0-9]{1,18})")  # A prefix and an integer, such as "order 17".
_RANGE_SEPARATOR_PATTERN = re.compile(r"\s*(to|-|–|and)\s*")
# Groups: the hour, the minute, and "am" or "pm".
_TIME_OF_DAY_PATTERN = re.compile(r"([0-9]{1,2})[:.]([0-5][0-9])(?:[:.][0-5][0-9])?(?![0-9])\s*(am|pm)?")
_EMBEDDED_NUMBER_PATTERN = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?)")
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,}")

# Only this many leading characters of a label are examined, which bounds the cost of a long text.
_MAX_PARSED_LENGTH = 300
_MAX_TOKENIZED_LENGTH = 3000
_MIN_VECTORIZED_COUNT = 1000  # Fewer values are normalized in a Python loop, to avoid the fixed cost of Polars calls.

# The size of each unit in the base unit of its group: days, inches, meters, kilograms or gigabytes.
_SIZE_BY_UNIT = {
    unit: size
    for aliases, size in {
        "year years yr yrs": 365.25,
        "month months mo": 365.25 / 12,
        "week weeks wk wks": 7,
        "day days": 1,
        "h hr hrs hour hours": 1 / 24,
        "min mins minute minutes": 1 / 1440,
        "sec secs second seconds": 1 / 86_400,
        "' ft foot feet": 12,
        "\" '' in inch inches": 1,
        "km": 1000,
        "cm": 0.01,
        "mm": 0.001,
        "kg": 1,
        "g": 0.001,
        "lb lbs": 0.45359237,
        "oz": 0.028349523,
        "tb": 1024,
        "gb": 1,
        "mb": 1 / 1024,
    }.items()
    for unit in aliases.split()
}

_ORDINAL_SCALES = [
    scale.split("|")
    for scale in (
        "none|very low|low|medium|med|moderate|high|very high|critical",
        "mini|tiny|compact|very small|small|medium|large / medium|large|big|very large|huge",
        "xxs|xs|s|m|l|xl|xxl|xxxl",
        "terrible|very poor|very bad|poor|bad|fair|average|ok|good|very good|excellent",
        "strongly disagree|disagree|neutral|agree|strongly agree",
        "never|rarely|sometimes|often|usually|always",
        "basic|bronze|silver|gold|platinum|diamond",
        "|".join(WEEKDAY_NAMES),
        "|".join(day[:3] for day in WEEKDAY_NAMES),
        "january|february|march|april|may|june|july|august|september|october|november|december",
        "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    )
]


def normalize_label(value: Any) -> str | None:
    """Return the canonical text of `value`, or None if it is missing.

    The result does not depend on letter case, spacing, trailing periods, Unicode form or the format of a number.
    """
    if value is None or value != value:  # Only NaN and NaT differ from themselves.
        return None
    if isinstance(value, float):
        return format_canonical_number(value) if abs(value) != float("inf") else None
    text = format_iso_timestamp(to_epoch_seconds(value)) if isinstance(value, date) else str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    label = " ".join(text.casefold().split())
    if label in NA_STRINGS:
        return None
    label = label.rstrip(". ")
    if label in NA_STRINGS:
        return None
    number_match = _DECIMAL_PATTERN.fullmatch(label)
    if not number_match:
        return label
    return format_canonical_number(float(label)) if number_match[1] else str(int(label))


def normalize_labels(values: pl.Series) -> list[str | None]:
    """Apply `normalize_label` to each of `values`. Those that need only lowercasing are processed by Polars."""
    if values.dtype == pl.Int64:
        return values.cast(pl.String).to_list()
    if values.dtype != pl.String or len(values) < _MIN_VECTORIZED_COUNT:
        return list(map(normalize_label, values.to_list()))
    lowercase_values = values.str.to_lowercase()
    needs_full_normalization = (
        ~values.str.contains(_SIMPLE_TEXT_PATTERN)
        | values.str.contains(_NONCANONICAL_NUMBER_PATTERN)
        | lowercase_values.is_in(NA_STRINGS)
    )
    labels = lowercase_values.to_list()
    indices = needs_full_normalization.arg_true().to_list()
    for index, value in zip(indices, values.filter(needs_full_normalization).to_list(), strict=True):
        labels[index] = normalize_label(value)
    return labels


def find_irregular_labels(values: pl.Series) -> list[str]:
    """Return the sorted distinct `values` that simple string operations cannot normalize.

    Those operations handle ASCII letter case, spaces, one trailing period and leading zeros.
    """
    if values.dtype != pl.String:
        return []
    is_candidate = ~values.str.contains(_SIMPLE_TEXT_PATTERN) | values.str.contains(r"^[-+]?[0-9]+\.[0-9]+$")
    candidates = values.filter(is_candidate).unique()
    simplified_texts = candidates.str.replace_all(" +", " ").str.strip_chars(" ").str.strip_suffix(".")
    return sorted(
        value
        for value, simplified in zip(candidates, simplified_texts, strict=True)
        if simplified.translate(ASCII_LOWERCASE_TABLE) != (normalize_label(value) or "")
    )


def sort_labels(labels: Collection[str]) -> list[str]:
    """Sort normalized `labels` by a common ordinal scale if all belong to one, and otherwise in natural sort order."""
    for scale in _ORDINAL_SCALES:
        if len(labels) <= len(scale) and set(labels) <= set(scale):
            return [label for label in scale if label in labels]
    return sorted(labels, key=_get_natural_sort_key)


def _get_natural_sort_key(label: str) -> tuple[list[Any], str]:
    """Return a key that compares embedded digits as numbers, so that "a9" precedes "a10"."""
    tokens: list[Any] = _EMBEDDED_NUMBER_PATTERN.split(label[:_MAX_PARSED_LENGTH])
    tokens[1::2] = map(float, tokens[1::2])
    return tokens, label


class ParsedQuantity(NamedTuple):
    """An amount or a range of amounts, converted to a base unit if its unit is recognized.

    Attributes:
        unit_text: The label without its numbers.
        low: The amount, or the start of the range.
        high: The amount, or the end of the range.
    """

    unit_text: str
    low: float
    high: float


def parse_quantity(label: str, m_is_minutes: bool = False) -> ParsedQuantity | None:
    """Parse the first amount or range in a label, or return None if it has no digits.

    "61 years 04 months" is one amount in days, and "18:30" is 18.5 hours.

    Args:
        label: A normalized label.
        m_is_minutes: Whether the unit "m" means minutes. Otherwise it is not converted.
    """
    # A column can have millions of distinct ids, so they take a fast path that bypasses the cache.
    serial_match = _SERIAL_PATTERN.fullmatch(label) if len(label) < _MAX_PARSED_LENGTH else None
    if serial_match:
        number = float(serial_match[2])
        return ParsedQuantity(serial_match[1].strip(), number, number)
    return _parse_quantity_with_units(label[:_MAX_PARSED_LENGTH], m_is_minutes)


@lru_cache(maxsize=2**15)
def _parse_quantity_with_units(label: str, m_is_minutes: bool) -> ParsedQuantity | None:
    matches = list(_AMOUNT_PATTERN.finditer(label))
    if not matches:
        return None
    unit_text = " ".join(_EMBEDDED_NUMBER_PATTERN.sub(" ", label).split())
    hours = _parse_hours_since_midnight(label)
    if hours is not None:
        return ParsedQuantity(unit_text, hours, hours)

    sign = -1 if label.startswith("-") else 1
    first_match = matches[0]
    number, unit_size = _parse_amount(first_match, m_is_minutes)
    number_end = first_match.end(2 if first_match[2] else 1)
    if len(matches) > 1 and _RANGE_SEPARATOR_PATTERN.fullmatch(label[number_end : matches[1].start()]):
        upper_bound, unit_size = _parse_amount(matches[1], m_is_minutes)  # The unit follows the second number.
        return ParsedQuantity(unit_text, sign * number * (unit_size or 1), upper_bound * (unit_size or 1))

    # Up to three adjacent amounts in decreasing units, such as "1h 30min", are summed.
    total = number * (unit_size or 1)
    for previous_match, match in pairwise(matches[:3]):
        number, next_unit_size = _parse_amount(match, m_is_minutes)
        is_adjacent = match.start() - previous_match.end() <= 2
        if not (is_adjacent and unit_size and next_unit_size and next_unit_size < unit_size):
            break
        total += number * next_unit_size
        unit_size = next_unit_size
    return ParsedQuantity(unit_text, sign * total, sign * total)


def _parse_hours_since_midnight(label: str) -> float | None:
    """Parse a leading time of day. "18:30" and "18.30.00" are times, but "18.30" is a decimal number."""
    match = _TIME_OF_DAY_PATTERN.match(label)
    if not match or not (":" in match[0] or match[0].count(".") == 2):
        return None
    hour = int(match[1])
    if meridiem := match[3]:
        hour = hour % 12 + (12 if meridiem == "pm" else 0)
    return hour + int(match[2]) / 60


def _parse_amount(match: re.Match[str], m_is_minutes: bool) -> tuple[float, float | None]:
    """Return the number in a match of `_AMOUNT_PATTERN`, and the size of its unit if that is recognized."""
    integer_digits, fraction_digits, unit = match.groups()
    if unit == "m" and m_is_minutes:
        unit = "min"
    number = float(f"{integer_digits.replace(',', '')}.{fraction_digits or 0}")
    return number, _SIZE_BY_UNIT.get(unit)


def extract_words(label: str) -> set[str]:
    """Return the distinct words of two or more letters in `label`."""
    return set(_WORD_PATTERN.findall(label[:_MAX_TOKENIZED_LENGTH]))
