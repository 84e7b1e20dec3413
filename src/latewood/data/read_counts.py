"""Count the problems that occur while rows are read, and report them as findings: diagnostics for the user."""

from collections import Counter
from dataclasses import dataclass, field

from latewood.core.arguments import format_argument
from latewood.core.findings import Finding

_MAX_LISTED_COLUMNS = 5


@dataclass
class ReadCounts:
    """Mutable counters that a reader accumulates over the batches of a table.

    Attributes:
        dropped_row_counts: Dropped rows, by reason. A reason is a singular noun phrase, such as "row with no time".
        unseen_category_counts: Values that did not occur in training, by column.
        invalid_value_counts: Unparseable values among numbers or dates, by column.
        stale_row_counts: Rows whose time is past the end of a related table, by that table's name.
    """

    dropped_row_counts: Counter[str] = field(default_factory=Counter)
    unseen_category_counts: Counter[str] = field(default_factory=Counter)
    invalid_value_counts: Counter[str] = field(default_factory=Counter)
    stale_row_counts: Counter[str] = field(default_factory=Counter)

    def add_counts(self, other: "ReadCounts") -> None:
        """Add the counts of `other` to these, in place."""
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)

    def to_findings(self) -> list[Finding]:
        """Return one finding for each counter that has a positive count."""
        findings = []
        if counts := +self.dropped_row_counts:  # Unary plus keeps only the positive counts.
            listing = ", ".join(_format_dropped_rows(reason, count) for reason, count in counts.items())
            findings.append(Finding("rows-left-out", "note", f"Left out: {listing}."))
        if counts := +self.unseen_category_counts:
            message = f"Unseen categories or codes, of which the model knows nothing: {_format_counts(counts)}."
            findings.append(Finding("unseen-categories", "note", message, tuple(counts)))
        if counts := +self.invalid_value_counts:
            message = f"Unparseable text among numbers or dates counts as missing: {_format_counts(counts)}."
            findings.append(Finding("stray-text", "warning", message, tuple(counts)))
        if counts := +self.stale_row_counts:
            message = (
                f"Rows lie past the end of related tables, and miss what has happened since: {_format_counts(counts)}. "
                f"Give newer related rows with {format_argument('join')}."
            )
            findings.append(Finding("stale-side-table", "warning", message))
        return findings


def _format_counts(counts: Counter[str]) -> str:
    listing = ", ".join(f'{count:,} in "{name}"' for name, count in counts.most_common(_MAX_LISTED_COLUMNS))
    unlisted_count = len(counts) - _MAX_LISTED_COLUMNS
    return f"{listing}, and {unlisted_count} more columns" if unlisted_count > 0 else listing


def _format_dropped_rows(reason: str, count: int) -> str:
    if count == 1:
        return f"1 {reason}"
    plural_reason = reason.replace("row", "rows", 1) if "row" in reason else f"{reason}s"
    return f"{count:,} {plural_reason}"
