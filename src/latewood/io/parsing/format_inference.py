"""Choice of a column's notation (its decimal mark, or how it writes dates) from the votes of its values.

A vote for a notation is a row that it parses and an alternative does not. A row that both parse, to different values,
is ambiguous. The user's options take precedence, then many votes in the column, then many votes in the file's other
columns, then the notation of the training data. A few votes never overrule any of these, and decide only if nothing
else does. If the notation remains ambiguous, the result is an error that tells the user which option to pass.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import msgspec

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.io.options import DURATION_NOTATION, PARSER_VERSION, ColumnFormat, LogicalType, ReadOptions
from latewood.io.parsing.dates import (
    DATE_ORDERS,
    NAMED_MONTH_ORDERS,
    format_date_digits,
    get_date_order,
    parse_with_date_format,
)
from latewood.io.parsing.format_votes import (
    MAX_NEGLIGIBLE_VOTES,
    NUMERIC_DATE_FORMATS,
    STEP_COUNT_NOTATION,
    FormatVotes,
)

_MIN_SIGNIFICANT_VOTES = MAX_NEGLIGIBLE_VOTES + 1


class AmbiguousFormatError(LatewoodError):
    """A column of `logical_type` can be parsed in several ways, and the user must choose one."""

    logical_type: LogicalType = "number"


class AmbiguousDateFormatError(AmbiguousFormatError):
    """A date column can be parsed in several ways, and the user must choose one."""

    logical_type: LogicalType = "date"


@dataclass(frozen=True)
class FileFormatVotes:
    """The evidence from a whole file, whose columns usually share their notations.

    Attributes:
        column_votes: The votes of each column.
        separator: The field separator, or None if the source is not delimited text.
    """

    column_votes: Sequence[FormatVotes] = ()
    separator: str | None = None

    @cached_property
    def _vote_margins(self) -> Counter[tuple[str, str]]:
        """The total margin of each (notation, alternative), omitting votes that are rare among ambiguous rows."""
        margins = Counter[tuple[str, str]]()
        for votes in self.column_votes:
            if votes.is_numeric_date:
                continue
            for pair in permutations(votes.notations, 2):
                margin = votes.compute_vote_margin(*pair)
                if margin and (10 * margin > votes.count_ambiguous_rows(*pair) or votes.is_decisive(*pair)):
                    margins[pair] += margin
        return margins

    def select_notation(self, first: str, second: str, min_votes: int) -> str | None:
        """Choose between two notations by the votes of all the file's columns.

        Args:
            first: A notation, such as "dmy".
            second: Its alternative, such as "mdy". The order of the two does not matter.
            min_votes: The number of votes that the winner needs, summed over the columns.

        Returns:
            The notation that has enough votes and hardly any against it, or None if neither has.
        """
        for notation, alternative in ((first, second), (second, first)):
            votes_for = self._vote_margins[notation, alternative]
            votes_against = self._vote_margins[alternative, notation]
            if votes_for >= min_votes and votes_against <= MAX_NEGLIGIBLE_VOTES and votes_for > 10 * votes_against:
                return notation
        return None


def infer_column_format(
    name: str,
    votes: FormatVotes,
    options: ReadOptions,
    training_format: ColumnFormat | None = None,
    file_votes: FileFormatVotes | None = None,
) -> ColumnFormat | AmbiguousFormatError:
    """Choose the format with which to parse a column.

    Args:
        name: The column's name, for the error message.
        votes: The column's candidate notations and the votes for them.
        options: The user's `decimal` and `date_format`, if any.
        training_format: The column's format in the training data, which supplies every field but the notation. It is
            ignored if its logical type differs. None if these rows are the training data.
        file_votes: The votes of all the file's columns, or None to judge this column alone.

    Returns:
        The format, or an error if it is ambiguous. The error is not raised, since the column may never be used.
    """
    if training_format is None or training_format.logical_type != votes.logical_type:
        training_format = ColumnFormat(votes.logical_type, parser_version=PARSER_VERSION, time_zone=None)
    try:
        notation = _infer_notation(name, votes, options, training_format, file_votes or FileFormatVotes())
    except AmbiguousFormatError as error:
        return error
    return msgspec.structs.replace(training_format, notation=notation)


def _infer_notation(
    name: str, votes: FormatVotes, options: ReadOptions, training_format: ColumnFormat, file_votes: FileFormatVotes
) -> str | None:
    """Return the notation, or None if the column needs none. Raise `AmbiguousFormatError` if it is ambiguous."""
    if votes.notations == (DURATION_NOTATION,):
        return DURATION_NOTATION
    if votes.logical_type == "number" and options.decimal:
        return options.decimal
    if votes.logical_type == "date" and options.date_format and _is_date_format_applicable(votes, options.date_format):
        return options.date_format
    if len(votes.notations) < 2:
        return votes.notations[0] if votes.notations else None
    if votes.is_numeric_date:
        raise _build_ambiguous_date_error(name, list(votes.notations), list(votes.value_counts))

    training_notation = training_format.notation
    if training_notation and "%" in training_notation:
        if _has_date_format(votes, training_notation):
            return training_notation
        training_notation = get_date_order(training_notation)
    if training_notation not in votes.notations:
        training_notation = None
    best, *alternatives = votes.rank_top_notations(training_notation)
    if not alternatives:
        return best
    comparison = _NotationComparison(votes, file_votes, best, alternatives[0], training_notation)
    is_legacy_parser = training_format.parser_version < PARSER_VERSION
    notation = comparison.select_by_any_vote() if is_legacy_parser else comparison.select_by_precedence()
    if not notation:
        return comparison.select_default(name)
    if notation == training_notation and not votes.is_decisive(best, comparison.runner_up):
        return training_format.notation  # May be a `strptime` format, of which `notation` is only the field order.
    return notation


@dataclass(frozen=True)
class _NotationComparison:
    """The choice between a column's two likeliest notations.

    Attributes:
        votes: The column's votes.
        file_votes: The evidence from the whole file.
        best: The notation that has at least as many votes as `runner_up`.
        runner_up: The other notation.
        training_notation: The candidate that the training data used, or None.
    """

    votes: FormatVotes
    file_votes: FileFormatVotes
    best: str
    runner_up: str
    training_notation: str | None

    def select_by_any_vote(self) -> str | None:
        """Select a notation by the rule of parser version 1, under which a single vote decides."""
        if self.votes.compute_vote_margin(self.best, self.runner_up):
            return self.best
        return self._select_by_file_votes(min_votes=1) or self.training_notation

    def select_by_precedence(self) -> str | None:
        """Select a notation by the precedence in the module's docstring, or return None if nothing decides."""
        votes = self.votes
        if votes.is_decisive(self.best, self.runner_up):
            return self.best
        margin = votes.compute_vote_margin(self.best, self.runner_up)
        ambiguous_row_count = votes.count_ambiguous_rows(self.best, self.runner_up)
        if not votes.is_negligible(votes.count_votes(self.runner_up, self.best)):
            # The column mixes both notations, so it can be parsed only if no row is ambiguous.
            return None if ambiguous_row_count else self.training_notation or self.best
        file_notation = self._select_by_file_votes(_MIN_SIGNIFICANT_VOTES)
        if file_notation and (file_notation == self.best or votes.is_negligible(margin)):
            return file_notation
        if self.training_notation:
            if ambiguous_row_count and self._is_contradicted(self.training_notation):
                return None
            return self.training_notation
        # In a comma-separated file, a rare comma is more likely a typing error than a decimal mark.
        is_probable_typo = self.best == "," and self.file_votes.separator == ","
        accepts_rare_votes = votes.is_plausible(self.best, self.runner_up) and not is_probable_typo
        if margin and (10 * margin >= ambiguous_row_count or accepts_rare_votes):
            return self.best
        has_few_ambiguous_rows = ambiguous_row_count <= 10 * MAX_NEGLIGIBLE_VOTES
        return self._select_by_file_votes(1 if has_few_ambiguous_rows else _MIN_SIGNIFICANT_VOTES)

    def select_default(self, name: str) -> str | None:
        """Return a safe default for the undecided column `name`, or raise `AmbiguousFormatError` if there is none."""
        examples = self.votes.list_ambiguous_values(self.best, self.runner_up)[:2]
        if not examples:
            return "." if self.votes.logical_type == "number" else None
        if self.votes.logical_type == "date":
            notations = [notation for notation in self.votes.notations if notation in (self.best, self.runner_up)]
            raise _build_ambiguous_date_error(name, notations, examples)
        if not self.training_notation and self._is_decimal_point_conventional(examples):
            return "."
        raise AmbiguousFormatError(
            f'the marks in "{name}" may be decimals or thousands ({", ".join(examples)}).',
            f"Pass {format_argument('decimal', '.')} or {format_argument('decimal', ',')}",
        )

    def _select_by_file_votes(self, min_votes: int) -> str | None:
        return self.file_votes.select_notation(self.best, self.runner_up, min_votes)

    def _is_decimal_point_conventional(self, ambiguous_texts: list[str]) -> bool:
        """Return whether the field separator suggests a decimal point, and hardly any row votes for a comma."""
        if not self.votes.is_negligible(self.votes.count_votes(",", ".")):
            return False
        if self.file_votes.separator in (",", None):
            return True
        return self.file_votes.separator != ";" and any("." in text for text in ambiguous_texts)

    def _is_contradicted(self, notation: str) -> bool:
        """Return whether the evidence against `notation` is too strong to parse ambiguous rows with it."""
        votes = self.votes
        alternative = self.runner_up if notation == self.best else self.best
        if votes.compute_vote_margin(notation, alternative):
            return False
        if self.file_votes.separator == ";" and notation == "." and votes.is_plausible(",", "."):
            return True  # Semicolon-separated files mostly have decimal commas.
        votes_against = votes.count_votes(alternative, notation)
        if not votes.is_negligible(votes_against):
            return True
        return votes_against > max(1, votes.count_ambiguous_rows(notation, alternative))


def _has_date_format(votes: FormatVotes, date_format: str) -> bool:
    """Return whether `date_format` parses at least 90% of the counted rows."""
    parsed_row_count = sum(
        count for text, count in votes.value_counts.items() if parse_with_date_format(text, date_format) is not None
    )
    return parsed_row_count >= 0.9 * votes.value_counts.total()


def _is_date_format_applicable(votes: FormatVotes, date_format: str) -> bool:
    """Return whether the user's `date_format` applies, which it does unless the column clearly has another format."""
    if votes.is_numeric_date:
        texts = [format_date_digits(float(example), date_format) for example in votes.value_counts]
        return not votes.notations or all(parse_with_date_format(text, date_format) is not None for text in texts)
    decisive_notation = votes.decisive_notation
    if decisive_notation is None or _has_date_format(votes, date_format):
        return True
    order = get_date_order(date_format)
    if decisive_notation in NAMED_MONTH_ORDERS:
        named_month_order = "ybd" if order == "ybd" else "dby"
        return "%b" in date_format.casefold() and not votes.is_decisive(decisive_notation, named_month_order)
    return order in votes.notations and not votes.is_decisive(decisive_notation, order)


def _to_strptime_format(notation: str) -> str:
    if notation in NAMED_MONTH_ORDERS:
        return "-".join(f"%{letter}" for letter in notation)
    if notation in DATE_ORDERS:
        return "/".join(f"%{letter}" for letter in notation).replace("y", "Y")
    return NUMERIC_DATE_FORMATS.get(notation, notation)


def _build_ambiguous_date_error(name: str, notations: list[str], examples: list[str]) -> AmbiguousDateFormatError:
    descriptions = DATE_ORDERS | NAMED_MONTH_ORDERS
    alternatives = " or ".join(descriptions.get(notation, f"as {notation}") for notation in notations)
    date_formats = [_to_strptime_format(notation) for notation in notations if notation != STEP_COUNT_NOTATION]
    remedy = " or ".join(format_argument("date_format", date_format) for date_format in date_formats)
    if STEP_COUNT_NOTATION in notations:
        remedy += f"; if they are steps and the rows are in their order, {format_argument('time_order', True)}"
    return AmbiguousDateFormatError(
        f'the dates in "{name}" can be read {alternatives} ({", ".join(examples)}).', f"Pass {remedy}."
    )
