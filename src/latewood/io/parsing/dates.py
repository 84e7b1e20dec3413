"""Parsing of one string or number as a timestamp, and conversions between timestamps and epoch seconds.

Local seconds count from 1970-01-01 00:00 in the wall-clock time that the value shows, ignoring any UTC offset.

A date notation says how a column writes its dates. It is one of:

- a field order, such as `dmy`, in which `b` stands for a month name (`DATE_ORDERS`, `NAMED_MONTH_ORDERS`);
- a `strptime` format, recognized by its `%`;
- the name of a numeric encoding, such as `yyyymmdd` or `epoch seconds` (`NUMERIC_DATE_PARSERS`).
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from latewood.core.durations import SECONDS_PER_DAY
from latewood.io.parsing.numbers import FULL_WIDTH_TO_ASCII, format_canonical_number

DEFAULT_MAX_TWO_DIGIT_YEAR = 2068  # The latest year that two digits mean, until a column's century is inferred.
# Field orders, each with its description for messages.
DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
NAMED_MONTH_ORDERS = {"dby": "day first", "ybd": "year first"}  # For 21-Jan-04. They do not apply to 03/04/2016.

# Mainly English, German, French and Spanish names. `|` separates the months.
_MONTH_NAMES = (
    "january januar janvier janv enero ene gennaio|february februar février févr febrero|march märz mär mrz mars marzo|"
    "april avril avr abril abr|may mai mayo|june juni juin junio|july juli juillet juil julio|august août agosto ago|"
    "september sept septembre septiembre|october oktober okt octobre octubre|november novembre noviembre|"
    "december dezember dez décembre déc diciembre dic"
)
MONTH_BY_NAME = {
    name: month for month, names in enumerate(_MONTH_NAMES.split("|"), 1) for name in (names[:3], *names.split())
}
WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_IGNORED_WORDS = {"st", "nd", "rd", "th", "of", "de", "at", "年", "月", "日"}
_IGNORED_WORDS |= {*WEEKDAY_NAMES, *(name[:3] for name in WEEKDAY_NAMES), "tues", "thur", "thurs"}
_OFFSET_HOURS_BY_ZONE = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2}
_OFFSET_HOURS_BY_ZONE |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}

_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d{1,2})(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?)?\s*"
    r"(?P<meridiem>[ap])?(?(meridiem)\.?m\.?)\s*"
    rf"(?P<zone>{'|'.join(_OFFSET_HOURS_BY_ZONE)})?\s*"
    r"(?:(?P<offset_sign>[-+−])(?P<offset_hours>\d\d?):?(?P<offset_minutes>\d\d)?)?(?:\[[\w/+-]+\])?",
    re.ASCII,
)
_DATE_TIME_SEPARATOR = re.compile(
    r"(?<=\d)t(?=\d)|[\s,_]+(?=\d{1,2}(?::\d\d|\s*[ap]\.?m\b))|(?<=\d\d)\s+(?=\d{1,2}\.\d\d)"
)
_DIGITS_OR_LETTERS = re.compile(r"[0-9]+|[^\W\d_]+")
_ISO_WEEK = re.compile(r"([0-9]{4})-?w([0-9]{2})(?:-?([1-7]))?")
_QUARTER = re.compile(r"([0-9]{4})[-/ ]?q([1-4])|q([1-4])[-/ ]?([0-9]{4})")
_EPOCH_DATE = date(1970, 1, 1)
_SPREADSHEET_EPOCH_SERIAL = 25_569  # The serial day number of 1970-01-01 in a spreadsheet.
_MAX_TEXT_LENGTH = 64  # Characters. Bounds the cost of matching the patterns above.

# Converts a number to epoch seconds, or to None if it is not a plausible date in the parser's encoding.
NumericDateParser = Callable[[float], float | None]


class ParsedTimestamp(NamedTuple):
    """A timestamp as a value shows it.

    Attributes:
        local_seconds: The wall-clock time, in seconds since 1970.
        utc_offset: Seconds ahead of UTC, or None if the value has no offset.
    """

    local_seconds: float
    utc_offset: float | None = None

    @property
    def utc_seconds(self) -> float:
        """Epoch seconds. A timestamp without an offset is treated as UTC."""
        return self.local_seconds - (self.utc_offset or 0.0)


def to_parsed_timestamp(value: date) -> ParsedTimestamp:
    """Convert a date or datetime `value`, keeping its UTC offset if it is an aware datetime."""
    offset = value.utcoffset() if isinstance(value, datetime) else None
    if offset is None:
        return ParsedTimestamp(to_epoch_seconds(value))
    return ParsedTimestamp(to_epoch_seconds(value) + offset.total_seconds(), offset.total_seconds())


def parse_utc_timestamp(text: str, notation: str = "ymd") -> float | None:
    """Parse `text` in the date `notation` like `parse_local_timestamp`.

    Returns:
        Epoch seconds, or None if `text` is unparseable. A time without an offset is treated as UTC.
    """
    timestamp = parse_local_timestamp(text, notation)
    return timestamp.utc_seconds if timestamp else None


def parse_local_timestamp(text: str, notation: str = "ymd") -> ParsedTimestamp | None:
    """Parse a date with an optional time of day and UTC offset.

    Args:
        text: The string to parse.
        notation: A field order, which matters only for dates such as 03/04/2016 or 21-Jan-04. Or a `strptime` format,
            which is tried first and otherwise supplies the order.

    Returns:
        The timestamp, or None if `text` is unparseable.
    """
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    order = notation
    if "%" in notation:
        if timestamp := _try_strptime(text, notation):
            return timestamp
        order = get_date_order(notation)
    normalized_text = text.translate(FULL_WIDTH_TO_ASCII).strip().casefold()
    date_text, *time_texts = _DATE_TIME_SEPARATOR.split(normalized_text, maxsplit=1)
    midnight_seconds = _parse_date_seconds(date_text, order)
    time_of_day = parse_time_of_day(time_texts[0]) if time_texts else ParsedTimestamp(0.0)
    if midnight_seconds is None or time_of_day is None:
        return None
    return ParsedTimestamp(midnight_seconds + time_of_day.local_seconds, time_of_day.utc_offset)


def parse_with_date_format(text: str, date_format: str) -> ParsedTimestamp | None:
    """Parse `text` with the `strptime` format `date_format` only, and return None if it does not match.

    A week number without a weekday means the first day of that week, whereas `strptime` would ignore the week.
    """
    directives = set(re.findall(r"%(.)", date_format))
    if "V" in directives:  # `strptime` accepts an ISO week only with an ISO year, and other weeks only without one.
        date_format = date_format.replace("%Y", "%G")
    elif directives & set("WU"):
        date_format = date_format.replace("%G", "%Y")
    if directives & set("VWU") and not directives & set("aAuwdj"):
        first_weekday = 0 if "U" in directives else 1  # Sunday or Monday.
        return _try_strptime(f"{text.strip()} {first_weekday}", f"{date_format} %w")
    return _try_strptime(text, date_format)


def _try_strptime(text: str, date_format: str) -> ParsedTimestamp | None:
    with suppress(ValueError, re.error):
        return to_parsed_timestamp(datetime.strptime(text.strip(), date_format))
    return None


def format_date_digits(number: float, notation: str) -> str:
    """Format a date that was stored as `number`, restoring its leading and trailing zeros.

    For example, 3.202 becomes `03.2020` for the `notation` `%m.%Y`. Unless `notation` is a `strptime` format of digits
    and at most one point, the result is padded to eight characters.
    """
    template = re.sub(r"%[YG]", "0000", notation).replace("%j", "000").replace("%u", "0").replace("%w", "0")
    integer_zeros, _, fraction_zeros = re.sub(r"%.", "00", template).partition(".")
    if "%" not in notation or not (integer_zeros + fraction_zeros).isdecimal():
        return format_canonical_number(number).zfill(8)
    width = len(integer_zeros) + len(fraction_zeros) + bool(fraction_zeros)
    text = f"{number:0{width}.{len(fraction_zeros)}f}"
    return text if float(text) == number else format_canonical_number(number)


def get_date_order(date_format: str) -> str:
    """Return the field order of the `strptime` format `date_format`: `dmy`, `mdy`, `ymd` or `ybd`."""
    directives = re.findall(r"%-?([dmbByY])", date_format)
    if directives in (["y", "b", "d"], ["y", "B", "d"]):
        return "ybd"
    if not directives or directives[0] in "yY":
        return "ymd"
    return "dmy" if directives[0] == "d" else "mdy"


def to_epoch_seconds(value: date) -> float:
    """Convert a date or a datetime to seconds since 1970. A naive value is treated as UTC."""
    if not isinstance(value, datetime):
        return (value - _EPOCH_DATE).days * SECONDS_PER_DAY
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()


def to_naive_datetime(seconds: float) -> datetime:
    """Convert seconds since 1970 to a datetime without a time zone."""
    return datetime(1970, 1, 1) + timedelta(seconds=seconds)


def format_iso_timestamp(seconds: float) -> str:
    """Format seconds since 1970 as `YYYY-MM-DD HH:MM:SS`, omitting the time at midnight."""
    return to_naive_datetime(seconds).isoformat(" ").removesuffix(" 00:00:00")


def expand_two_digit_year(year: int) -> int:
    """Map a `year` below 100 into the 100 years that end with `DEFAULT_MAX_TWO_DIGIT_YEAR`. Others are unchanged."""
    if year > 99:
        return year
    return year + (2000 if year <= DEFAULT_MAX_TWO_DIGIT_YEAR % 100 else 1900)


@lru_cache(maxsize=2**17)
def parse_time_of_day(text: str) -> ParsedTimestamp | None:
    """Parse `text` such as `1:05 PM` or `13:05+02:00`.

    Returns:
        A timestamp whose `local_seconds` count from midnight, or None if `text` is not a time of day.
    """
    match = _TIME_OF_DAY.fullmatch(text.strip().casefold())
    if not match:
        return None
    hour = int(match["hour"])
    minute = int(match["minute"] or 0)
    second = float((match["second"] or "0").replace(",", "."))
    if hour > (12 if match["meridiem"] else 24) or minute > 59 or second >= 61:
        return None
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"] == "p")
    local_seconds = (hour * 60 + minute) * 60 + second
    if not (match["zone"] or match["offset_sign"]):
        return ParsedTimestamp(local_seconds)
    sign = 1 if match["offset_sign"] == "+" else -1
    offset_minutes = sign * (int(match["offset_hours"] or 0) * 60 + int(match["offset_minutes"] or 0))
    zone_minutes = 60 * _OFFSET_HOURS_BY_ZONE.get(match["zone"], 0)
    return ParsedTimestamp(local_seconds, 60.0 * (zone_minutes + offset_minutes))


@lru_cache(maxsize=2**17)
def _parse_date_seconds(text: str, order: str) -> float | None:
    """Return the epoch seconds of a date in the years 1000 to 2999, or None if `text` is not one."""
    try:
        parsed_date = _parse_date(text, order)
    except (ValueError, OverflowError):
        return None
    return to_epoch_seconds(parsed_date) if parsed_date and 1000 <= parsed_date.year < 3000 else None


def _parse_date(text: str, order: str) -> date | None:
    """Parse case-folded `text`. Return None for an unknown layout, and raise ValueError for a field out of range."""
    if match := _ISO_WEEK.fullmatch(text):
        return date.fromisocalendar(int(match[1]), int(match[2]), int(match[3] or 1))
    if match := _QUARTER.fullmatch(text):
        quarter = int(match[2] or match[3])
        return date(int(match[1] or match[4]), 3 * quarter - 2, 1)
    tokens = [token for token in _DIGITS_OR_LETTERS.findall(text) if token not in _IGNORED_WORDS]
    fields = [token for token in tokens if token.isdigit()]
    words = [token for token in tokens if not token.isdigit()]
    if not words:
        return _parse_numeric_fields(text, fields, order)
    if len(words) > 1 or words[0] not in MONTH_BY_NAME:
        return None
    month = MONTH_BY_NAME[words[0]]
    if order == "ybd" and len(tokens) == 3 and tokens[1] == words[0] and max(map(len, fields)) <= 2:
        year, day = fields
        return date(expand_two_digit_year(int(year)), month, int(day)) if len(year) == 2 else None
    return _parse_named_month_fields(text, fields, month)


def _parse_numeric_fields(text: str, fields: list[str], order: str) -> date | None:
    """Build a date from `fields`, the digit runs of `text`, according to their lengths."""
    match [len(field) for field in fields]:
        case [8]:  # 20240305
            return date.fromisoformat(fields[0])
        case [4, 1 | 2, 1 | 2]:  # 2024-03-05
            return date(*map(int, fields))
        case [4, 1 | 2] if len(text) > 6 or "-" not in text:  # 2024-03 or 2024/3, but not 2024-3
            return date(int(fields[0]), int(fields[1]), 1)
        case [1 | 2, 4]:  # 03/2024
            return date(int(fields[1]), int(fields[0]), 1)
        case [4, 3] if "-" in text and 1 <= int(fields[1]) <= 366:  # 2024-065, an ordinal date
            return date(int(fields[0]), 1, 1) + timedelta(int(fields[1]) - 1)
        case [1 | 2, 1 | 2, 1 | 2 | 4] if ":" not in text:  # 05/03/2024 or 05/03/24
            if order not in DATE_ORDERS:
                if int(fields[0]) != int(fields[1]):
                    return None
                order = "dmy"  # 01/01/2024 is the same date whether the day or the month is first.
            year, month, day = (fields[order.index(letter)] for letter in "ymd")
            if len(year) > 1 and len(day) < 3:
                return date(expand_two_digit_year(int(year)), int(month), int(day))
    return None


def _parse_named_month_fields(text: str, fields: list[str], month: int) -> date | None:
    """Build a date in `month` from `fields`, the digit runs of `text`, according to their lengths."""
    match [len(field) for field in fields]:
        case [4]:  # March 2024
            return date(int(fields[0]), month, 1)
        case [2] if text[-3] in "-'/":  # Mar-24, as spreadsheets write a month
            return date(expand_two_digit_year(int(fields[0])), month, 1)
        case [4, 1 | 2]:  # 2024 March 5
            return date(int(fields[0]), month, int(fields[1]))
        case [1 | 2, 2 | 4]:  # 5 March 2024 or March 5, 24
            return date(expand_two_digit_year(int(fields[1])), month, int(fields[0]))
    return None


def _make_integer_date_parser(date_format: str, digit_count: int) -> NumericDateParser:
    """Return a parser of integers such as 20240305."""

    def parse_integer_date(number: float) -> float | None:
        text = f"{number:.0f}".zfill(digit_count)
        with suppress(ValueError):
            parsed = datetime.strptime(text, date_format)
            if len(text) == digit_count and number == int(number) and 1800 <= parsed.year < 2200:
                return to_epoch_seconds(parsed)
        return None

    return parse_integer_date


def _make_decimal_month_parser(date_format: str) -> NumericDateParser:
    """Return a parser of months that look like decimals, such as 2024.03 or 3.2024."""

    def parse_decimal_month(number: float) -> float | None:
        if not 1 < number < 2200:
            return None
        timestamp = _try_strptime(format_date_digits(number, date_format), date_format)
        if timestamp and 1800 <= to_naive_datetime(timestamp.local_seconds).year < 2200:
            return timestamp.local_seconds
        return None

    return parse_decimal_month


def _make_epoch_parser(units_per_second: float) -> NumericDateParser:
    """Return a parser of Unix times from 1973 to 2286. In that range, a time's magnitude identifies its unit."""

    def parse_epoch_time(number: float) -> float | None:
        seconds = number / units_per_second
        return seconds if 1e8 <= seconds < 1e10 else None

    return parse_epoch_time


def _parse_fractional_year(number: float) -> float | None:
    if not 1500 <= number < 2200:
        return None
    return to_epoch_seconds(date(int(number), 1, 1)) + number % 1 * 365 * SECONDS_PER_DAY


def _parse_spreadsheet_serial(number: float) -> float | None:
    if not 10_000 <= number < 80_000:  # The years 1927 to 2119.
        return None
    return float(round((number - _SPREADSHEET_EPOCH_SERIAL) * SECONDS_PER_DAY))


# In order of preference, for a column that several encodings parse equally well. Saved models store the keys.
NUMERIC_DATE_PARSERS: dict[str, NumericDateParser] = {
    "yyyy.mm": _make_decimal_month_parser("%Y.%m"),
    "mm.yyyy": _make_decimal_month_parser("%m.%Y"),
    "year": _parse_fractional_year,
    "yyyymm": _make_integer_date_parser("%Y%m", 6),
    "yyyymmdd": _make_integer_date_parser("%Y%m%d", 8),
    "yyyymmddhh": _make_integer_date_parser("%Y%m%d%H", 10),
    "yyyymmddhhmm": _make_integer_date_parser("%Y%m%d%H%M", 12),
    "yyyymmddhhmmss": _make_integer_date_parser("%Y%m%d%H%M%S", 14),
    "ddmmyyyy": _make_integer_date_parser("%d%m%Y", 8),
    "mmddyyyy": _make_integer_date_parser("%m%d%Y", 8),
    "spreadsheet serial": _parse_spreadsheet_serial,
    "epoch seconds": _make_epoch_parser(1),
    "epoch milliseconds": _make_epoch_parser(1e3),
    "epoch microseconds": _make_epoch_parser(1e6),
    "epoch nanoseconds": _make_epoch_parser(1e9),
}
