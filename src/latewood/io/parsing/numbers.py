"""Parsing of one string as a number, with thousands separators, currencies, percentages and accounting signs."""

import math
import re

_SPREADSHEET_ERRORS = {"#n/a", "#na", "#value!", "#div/0!", "#ref!", "#null!", "#num!", "#name?"}
# Case-folded strings that mean a missing value in any column.
NA_STRINGS = {"", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "?", "-", "--", "–", "—", ".", "\\n"}
NA_STRINGS |= _SPREADSHEET_ERRORS
# Those of numeric and date columns. In a categorical column, the additional strings may be real categories.
NUMERIC_NA_STRINGS = NA_STRINGS | {"none", "nil", "missing", "unknown", "inf", "-inf", "+inf", "infinity", "-infinity"}
# A `str.translate` table for the full-width forms that East Asian keyboards type.
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}

_MAX_TEXT_LENGTH = 64  # Characters. Bounds the cost of matching the patterns below.
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|SEK|NOK|DKK|PLN|kr\.?|zł)"
_FORMATTED_NUMBER = re.compile(
    rf"(?P<open>\()?\s*(?P<sign>[-+−–])?\s*{_CURRENCY}?\s*(?P<inner_sign>[-−(])?\s*"
    rf"(?P<digits>[0-9.,](?:[0-9.,'’ \u00a0\u202f\u2009]{{0,40}}[0-9.,])?)(?P<exponent>[eE][-+]?[0-9]{{1,3}})?"
    rf"\s*(?P<percent>%)?\s*{_CURRENCY}?\s*(?P<close>\)|-)?\s*{_CURRENCY}?"
)
# Captures the integer part and the fractional part. Digits are ungrouped, in threes, or grouped as in India: 12,34,567.
_DIGITS_BY_DECIMAL_MARK = {
    decimal_mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:(?:{thousands_separator}[0-9]{{3}})+|(?:,[0-9]{{2}})+,[0-9]{{3}}(?!,)))"
        rf"(?:{re.escape(decimal_mark)}([0-9]*))?"
    )
    for decimal_mark, thousands_separator in ((".", r"[,'’\s]"), (",", r"[.'’\s]"))
}
_ACCOUNTING_ZERO = re.compile(rf"\s*(?:{_CURRENCY}\s*[-–—]|[-–—]\s*{_CURRENCY})\s*| +-   ")
_NON_DIGIT = re.compile(r"\D")


def parse_number(text: str, decimal: str = ".") -> float | None:
    """Parse a formatted number such as `1,234.5`, `$12`, `(3.50)` (which is -3.5) or `12 %` (which is 0.12).

    Args:
        text: The string to parse.
        decimal: The decimal mark, `.` or `,`.

    Returns:
        A finite float, or None if `text` is not a number with that decimal mark.
    """
    text = (text if text.isascii() else text.translate(FULL_WIDTH_TO_ASCII)).strip()
    match = _FORMATTED_NUMBER.fullmatch(text) if len(text) <= _MAX_TEXT_LENGTH else None
    if not match:
        return None
    digits_match = _DIGITS_BY_DECIMAL_MARK[decimal].fullmatch(match["digits"])
    if not digits_match:
        return None
    integer_digits, fraction_digits = digits_match.groups()
    if not (integer_digits or fraction_digits):
        return None
    has_opening_parenthesis = "(" in (match["open"], match["inner_sign"])
    if has_opening_parenthesis != (match["close"] == ")"):
        return None
    exponent = int(match["exponent"][1:]) if match["exponent"] else 0
    if match["percent"]:
        exponent -= 2
    magnitude = float(f"{_NON_DIGIT.sub('', integer_digits)}.{fraction_digits or 0}e{exponent}")
    if math.isinf(magnitude):
        return None
    if match["close"] or match["inner_sign"] or match["sign"] not in (None, "+"):
        return -magnitude
    return magnitude


def is_accounting_zero(text: str) -> bool:
    """Return whether `text` is zero in a spreadsheet's accounting format: a dash beside a currency, or a padded one."""
    return len(text) <= _MAX_TEXT_LENGTH and _ACCOUNTING_ZERO.fullmatch(text) is not None


def format_canonical_number(number: float) -> str:
    """Format a finite `number` with a decimal point and no grouping. An integer has no trailing `.0`."""
    return str(int(number)) if number == int(number) and abs(number) < 1e19 else repr(number)
