"""Counting of the evidence in a column for each candidate notation: a decimal mark, or a way to write dates.

Notations are compared in pairs. A row that only one of the two can parse is a vote for it: `13/01/2024` votes for `dmy`
against `mdy`. A row that both parse, to different values, is ambiguous: `03/04/2024`. The module `format_inference`
chooses a notation from these counts.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

import numpy as np
import polars as pl

from latewood.io.options import DURATION_NOTATION, ColumnFormat, LogicalType
from latewood.io.parsing.dates import (
    DATE_ORDERS,
    NAMED_MONTH_ORDERS,
    NUMERIC_DATE_PARSERS,
    format_date_digits,
    parse_utc_timestamp,
    parse_with_date_format,
    to_naive_datetime,
)
from latewood.io.parsing.numbers import parse_number
from latewood.io.parsing.type_inference import DECIMAL_MARKS, is_duration_column, sample_distinct_values
from latewood.io.parsing.year_position import YearPosition, infer_year_position

# Votes up to this count, or up to this fraction of the counted rows, may be typing errors.
MAX_NEGLIGIBLE_VOTES = 3
_MAX_NEGLIGIBLE_FRACTION = 0.02
# The numeric date encodings that can tie, each with its `strptime` format.
NUMERIC_DATE_FORMATS = {"ddmmyyyy": "%d%m%Y", "mmddyyyy": "%m%d%Y"}
STEP_COUNT_NOTATION = "steps"  # The candidate that numbers are a count of time steps, and not dates.
# Numbers that match these formats may also be step counts, so they are only suggested to the user.
_SUGGESTED_DATE_FORMATS = ("%G%V", "%y%m%d", "%d%m%y", "%m%d%y", "%m%Y", "%Y%j", "%m.%y", "%y.%m")
_YEAR_FIRST_ORDERS = ("ymd", "ybd")
_SMALL_SAMPLE_SIZE = 40  # Distinct values that are tried first, which suffice for most columns.
_MIN_SAMPLE_VOTES = 8  # With this many in a sample, the whole column is not counted.
_MAX_DISTINCT_VALUES = 20_000  # Bounds the cost of parsing each value in each notation.


@dataclass(frozen=True)
class FormatVotes:
    """The candidate notations of a column, and the values that discriminate between them.

    Attributes:
        logical_type: The column's logical type.
        notations: The candidates. Empty if the type has no notation, or if no numeric date encoding fits.
        value_counts: Distinct raw strings in row order, each with its row count, which is 1 for sampled values.
        is_numeric_date: Whether the column has dates that are written as numbers. `value_counts` then holds only
            examples for an error message.
    """

    logical_type: LogicalType
    notations: tuple[str, ...] = ()
    value_counts: Counter[str] = field(default_factory=Counter)
    is_numeric_date: bool = False

    def __add__(self, other: "FormatVotes") -> "FormatVotes":
        """Add the counts of another chunk of the column, unless there are enough already or its candidates differ."""
        if len(self.value_counts) > _MAX_DISTINCT_VALUES or self.notations != other.notations:
            return self if self.value_counts else other
        return replace(self, value_counts=self.value_counts + other.value_counts)

    @cached_property
    def parsed_values(self) -> dict[str, dict[str, float]]:
        """For each notation, the strings that it parses, each with its number or epoch seconds."""
        parse = parse_number if self.logical_type == "number" else parse_utc_timestamp
        return {
            notation: {text: value for text in self.value_counts if (value := parse(text, notation)) is not None}
            for notation in self.notations
        }

    def count_votes(self, notation: str, alternative: str) -> int:
        """Return the number of rows that `notation` parses and `alternative` does not."""
        texts = self.parsed_values[notation].keys() - self.parsed_values[alternative].keys()
        return sum(self.value_counts[text] for text in texts)

    def compute_vote_margin(self, notation: str, alternative: str) -> int:
        """Return how many more votes `notation` has than `alternative`, or 0 if it has fewer."""
        return max(0, self.count_votes(notation, alternative) - self.count_votes(alternative, notation))

    def list_ambiguous_values(self, notation: str, alternative: str) -> list[str]:
        """Return the strings that both `notation` and `alternative` parse, to different values."""
        other_values = self.parsed_values[alternative]
        return [text for text, value in self.parsed_values[notation].items() if other_values.get(text, value) != value]

    def count_ambiguous_rows(self, notation: str, alternative: str) -> int:
        """Return the number of rows that both `notation` and `alternative` parse, to different values."""
        return sum(self.value_counts[text] for text in self.list_ambiguous_values(notation, alternative))

    def is_negligible(self, row_count: int) -> bool:
        """Return whether `row_count` rows are few enough to be typing errors."""
        return row_count <= max(MAX_NEGLIGIBLE_VOTES, _MAX_NEGLIGIBLE_FRACTION * self.value_counts.total())

    def is_plausible(self, notation: str, alternative: str) -> bool:
        """Return whether the ambiguous values are consistent with `notation`.

        At least half of the numbers must contain its decimal mark. The largest gap between the dates must be at most
        twice as long as under `alternative`.
        """
        ambiguous_texts = self.list_ambiguous_values(notation, alternative)
        if self.logical_type == "number":
            return 2 * sum(notation in text for text in ambiguous_texts) >= len(ambiguous_texts)
        max_gap = self._compute_max_gap(notation, ambiguous_texts)
        return max_gap <= 2 * self._compute_max_gap(alternative, ambiguous_texts)

    def _compute_max_gap(self, notation: str, texts: list[str]) -> float:
        timestamps = np.unique([self.parsed_values[notation][text] for text in texts])
        return float(np.diff(timestamps).max(initial=0))

    def is_decisive(self, notation: str, alternative: str) -> bool:
        """Return whether the votes for `notation` rule out `alternative` without any evidence from elsewhere."""
        votes_for = self.count_votes(notation, alternative)
        votes_against = self.count_votes(alternative, notation)
        if votes_for <= MAX_NEGLIGIBLE_VOTES or votes_for <= 2 * votes_against:
            return False
        if not self.is_negligible(votes_against) and votes_for <= 10 * votes_against:
            return False
        if 2 * votes_for >= self.count_ambiguous_rows(notation, alternative):
            return True
        return not self.is_negligible(votes_for) and self.is_plausible(notation, alternative)

    def rank_top_notations(self, training_notation: str | None = None) -> list[str]:
        """Return the one or two likeliest notations, first the one that parses more rows.

        `training_notation`, the candidate that the training data used, is always included unless the inferred position
        of the year rules it out.
        """
        row_counts = {
            notation: sum(self.value_counts[text] for text in parsed) for notation, parsed in self.parsed_values.items()
        }
        ranking = sorted(self.notations, key=lambda notation: -row_counts[notation])
        year_first = next((notation for notation in ranking if notation in _YEAR_FIRST_ORDERS), None)
        if year_first:
            if training_notation and training_notation != year_first:
                year_last = training_notation
            else:
                year_last = next(notation for notation in ranking if notation != year_first)
            is_tied = self.is_negligible(abs(row_counts[year_first] - row_counts[year_last]))
            if is_tied and self.list_ambiguous_values(year_first, year_last):
                ranking = self._filter_by_year_position(ranking, year_first, year_last, training_notation)
        if training_notation in ranking[2:]:
            return [ranking[0], training_notation]
        return ranking[:2]

    def _filter_by_year_position(
        self, ranking: list[str], year_first: str, year_last: str, training_notation: str | None
    ) -> list[str]:
        """Keep the orders that have the year in its inferred position, or the two tied orders if that is unknown."""
        training_position: YearPosition | None = None
        if training_notation is not None:
            training_position = "first" if training_notation == year_first else "last"
        position = infer_year_position(
            self.parsed_values[year_first],
            self.parsed_values[year_last],
            training_position=training_position,
            has_month_names=year_first in NAMED_MONTH_ORDERS,
        )
        if position is None:
            return [notation for notation in ranking if notation in (year_first, year_last)]
        if position == "first":
            return [year_first]
        return [notation for notation in ranking if notation != year_first]

    @cached_property
    def decisive_notation(self) -> str | None:
        """The notation that this column alone selects from several candidates, or None."""
        if self.is_numeric_date or len(self.notations) < 2:
            return None
        best, *alternatives = self.rank_top_notations()
        return best if all(self.is_decisive(best, alternative) for alternative in alternatives) else None

    @property
    def is_ambiguous(self) -> bool:
        """Whether some values are ambiguous and no notation is decisive, so that more rows should be counted."""
        if self.is_numeric_date or self.decisive_notation:
            return False
        return any(self.list_ambiguous_values(*pair) for pair in permutations(self.notations, 2))


def count_format_votes(
    column: pl.Series, logical_type: LogicalType, training_format: ColumnFormat | None = None
) -> FormatVotes:
    """Collect the candidate notations of a raw `column` and the votes for them, from a sample if that is conclusive.

    Args:
        column: The raw values.
        logical_type: The type that the column will be parsed as.
        training_format: The column's format in the training data, if known.
    """
    if logical_type == "number":
        is_duration = training_format.notation == DURATION_NOTATION if training_format else is_duration_column(column)
        if is_duration:
            return FormatVotes(logical_type, (DURATION_NOTATION,))
        return _count_decimal_mark_votes(column)
    if logical_type != "date":
        return FormatVotes(logical_type)
    if numbers := _sample_numbers(column):
        return _find_numeric_date_candidates(numbers, training_format)
    return _count_date_order_votes(column)


def _count_decimal_mark_votes(column: pl.Series) -> FormatVotes:
    candidates = FormatVotes("number", DECIMAL_MARKS)
    if column.dtype != pl.String:
        return candidates
    sample = [text for text in sample_distinct_values(column) if "." in text or "," in text]
    if votes := _count_sample_votes(candidates, sample, column.len()):
        return votes
    return _count_all_votes(candidates, column.filter(column.str.contains_any(list(DECIMAL_MARKS))))


def _count_date_order_votes(column: pl.Series) -> FormatVotes:
    if column.dtype != pl.String:
        return FormatVotes("date", tuple(DATE_ORDERS))
    sample = sample_distinct_values(column)
    candidates = FormatVotes("date", tuple(NAMED_MONTH_ORDERS if _has_named_month_order(sample) else DATE_ORDERS))
    if votes := _count_sample_votes(candidates, sample, column.len()):
        return votes
    dates_without_times = column.drop_nulls().str.replace(r"[ T]\d+:.*", "")
    return _count_all_votes(candidates, dates_without_times)


def _count_sample_votes(candidates: FormatVotes, sample: list[str], row_count: int) -> FormatVotes | None:
    """Return the votes of part or all of `sample` if they are conclusive, or else None."""
    samples = [sample[:: len(sample) // _SMALL_SAMPLE_SIZE + 1]]
    if row_count > 5 * len(sample):  # Otherwise, counting the whole column costs little more.
        samples.append(sample)
    for texts in samples:
        votes = replace(candidates, value_counts=Counter(texts))
        if best := votes.decisive_notation:
            alternatives = votes.rank_top_notations()[1:]
            if all(votes.count_votes(best, alternative) >= _MIN_SAMPLE_VOTES for alternative in alternatives):
                return votes
        if votes.logical_type == "date" and len(texts) > _MIN_SAMPLE_VOTES and _is_notation_irrelevant(votes):
            return votes
    return None


def _count_all_votes(candidates: FormatVotes, texts: pl.Series) -> FormatVotes:
    counts = texts.to_frame("text").group_by("text", maintain_order=True).len()
    counts = counts.gather_every(counts.height // _MAX_DISTINCT_VALUES + 1)
    return replace(candidates, value_counts=Counter(dict(counts.iter_rows())))


def _has_named_month_order(sample: list[str]) -> bool:
    """Return whether the dates that depend on a field order are like 21-Jan-04, with hardly any like 03/04/2016."""
    named_count = _count_order_dependent_dates(sample, "dby", "ybd")
    return named_count > 0 and named_count > 10 * _count_order_dependent_dates(sample, "dmy", "mdy")


def _count_order_dependent_dates(texts: list[str], order: str, other_order: str) -> int:
    return sum(parse_utc_timestamp(text, order) != parse_utc_timestamp(text, other_order) for text in texts)


def _is_notation_irrelevant(votes: FormatVotes) -> bool:
    """Return whether all candidates parse the values identically, as they do for ISO 8601 dates."""
    reference = votes.parsed_values[votes.notations[0]]
    return all(parsed == reference for parsed in votes.parsed_values.values())


def _sample_numbers(column: pl.Series) -> list[float]:
    """Return the numbers in a sample of `column`, or an empty list if it is not mostly numeric."""
    if column.dtype != pl.String:
        return sample_distinct_values(column) if column.dtype.is_numeric() else []
    sample = sample_distinct_values(column)
    if sample and parse_number(sample[0]) is None and parse_number(sample[-1]) is None:
        return []
    numbers = [number for number in map(parse_number, sample) if number is not None]
    return numbers if 2 * len(numbers) >= len(sample) else []


def _find_numeric_date_candidates(numbers: list[float], training_format: ColumnFormat | None) -> FormatVotes:
    examples = Counter(f"{number:.15g}" for number in numbers[:2])
    return FormatVotes("date", _select_numeric_notations(numbers, training_format), examples, is_numeric_date=True)


def _select_numeric_notations(numbers: list[float], training_format: ColumnFormat | None) -> tuple[str, ...]:
    """Return the notations that `numbers` may have as dates. If there are several, the user must choose."""
    training_notation = training_format.notation if training_format else None
    if (
        training_notation
        and training_notation not in DATE_ORDERS | NAMED_MONTH_ORDERS
        and 2 * _count_parsed_numbers(numbers, training_notation) >= len(numbers)
    ):
        return (training_notation,)
    parsed_counts = {notation: _count_parsed_numbers(numbers, notation) for notation in NUMERIC_DATE_PARSERS}
    if parsed_counts["yyyy.mm"] >= 0.9 * len(numbers):
        del parsed_counts["year"]  # It parses every such month as a fractional year, and mistyped months too.
    max_count = max(parsed_counts.values())
    failure_count = len(numbers) - max_count
    if failure_count:
        suggestions = [date_format for date_format in _SUGGESTED_DATE_FORMATS if _is_format_match(numbers, date_format)]
        if suggestions:
            return (*suggestions, STEP_COUNT_NOTATION)
    is_mostly_parsed = 2 * max_count > len(numbers) and failure_count <= max(1, 0.1 * len(numbers))
    if not is_mostly_parsed and not (training_format and max_count):
        return ()
    best_notations = tuple(notation for notation, count in parsed_counts.items() if count == max_count)
    return best_notations if best_notations == tuple(NUMERIC_DATE_FORMATS) else best_notations[:1]


def _count_parsed_numbers(numbers: list[float], notation: str) -> int:
    if "%" in notation:
        texts = (format_date_digits(number, notation) for number in numbers)
        return sum(parse_with_date_format(text, notation) is not None for text in texts)
    return sum(NUMERIC_DATE_PARSERS[notation](number) is not None for number in numbers)


def _is_format_match(numbers: list[float], date_format: str) -> bool:
    """Return whether `date_format` parses all `numbers` as dates from 1900 to 2099. Short integers never match."""
    has_enough_digits = any(number % 1 for number in numbers) if "." in date_format else min(numbers) >= 10_000
    if not has_enough_digits:
        return False
    timestamps = (parse_with_date_format(format_date_digits(number, date_format), date_format) for number in numbers)
    return all(timestamp and 1900 <= to_naive_datetime(timestamp.local_seconds).year < 2100 for timestamp in timestamps)
