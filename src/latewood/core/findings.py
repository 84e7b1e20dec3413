"""Findings: non-fatal diagnostics about a table or a model. docs/findings.md has an entry for each code."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

FindingCode = Literal[
    "target-leak",
    "time-proxy",
    "drift",
    "duplicates",
    "unseen-categories",
    "placeholder",
    "missing-class",
    "labels-not-in",
    "no-better-than-baseline",
    "repeated-entities",
    "scheme",
    "idle-columns",
    "rows-left-out",
    "stray-text",
    "rows-sampled",
    "search-cut-short",
    "test-not-later",
    "new-blanks",
    "past-horizon",
    "error-grown",
    "side-table",
    "stale-side-table",
    "context-would-help",
    "row-key",
    "frequency",
    "absent-periods",
    "series-left-out",
    "future-file",
    "outlier",
    "wide-layout",
    "overlapping-labels",
]


@dataclass(frozen=True)
class Finding:
    """One diagnostic.

    Attributes:
        code: A stable identifier of the kind of finding.
        severity: "warning" if it needs the user's attention, and "note" if it is for information.
        message: The text shown to the user.
        columns: The names of the columns concerned.
    """

    code: FindingCode
    severity: Literal["note", "warning"]
    message: str
    columns: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}]: {self.message}"


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with warnings before notes, and otherwise in their original order."""
    return sorted(findings, key=lambda finding: finding.severity != "warning")
