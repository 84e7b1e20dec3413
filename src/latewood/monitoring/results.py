"""The result types of `monitor`, and their display as text tables."""

from dataclasses import astuple, dataclass, fields
from typing import Any

from latewood.core.arguments import format_argument
from latewood.core.config.plan import RecordedScore
from latewood.core.findings import Finding
from latewood.core.frames import build_frame_from_rows
from latewood.display.tables import Displayable, TextTable

DRIFT_MARGIN = 0.15  # Fraction of a column's rows that must change bins, or become missing, to count as drift.


@dataclass(frozen=True)
class ColumnDrift:
    """The change in one input column's distribution since training.

    Attributes:
        column: The column's name.
        moved: Total variation distance, from 0 to 1, to the histogram of the nearest training period or their mean.
        usual: The median distance from each training period to its nearest predecessor.
        new_blanks: The fraction of missing or unseen values, in excess of the highest of any training period.
        weight: The column's feature importance, as a fraction of all absolute contributions.
        drifted: Whether `moved` is larger than `usual` and sampling noise explain.
    """

    column: str
    moved: float
    usual: float
    new_blanks: float
    weight: float
    drifted: bool


@dataclass(frozen=True)
class PeriodScore:
    """The model's score on one block of consecutive labeled rows.

    Attributes:
        start: The first row's time, or its position if there is no time column.
        rows: The number of rows.
        score: The value of the model's metric.
        bias: The sum of predicted minus true values, over the sum of absolute true values. For classes, it is
            the positive class's mean predicted probability minus its frequency.
    """

    start: str
    rows: int
    score: float
    bias: float


@dataclass(frozen=True)
class PredictionDrift:
    """The change in the predictions, or in one class's predicted probability, since training.

    Attributes:
        subject: The output's display name.
        mean: The mean prediction on the monitored rows.
        usual: The target's mean, or the class's frequency, in training.
        outside: The fraction of predictions outside the central 90% range of those on the training rows. None if the
            model did not record that range.
        drifted: Whether the predictions have shifted significantly.
    """

    subject: str
    mean: float
    usual: float
    outside: float | None
    drifted: bool


@dataclass(frozen=True, repr=False)
class MonitoringReport(Displayable):
    """Whether a model still suits new rows.

    Attributes:
        rows: The number of monitored rows.
        retrain: Whether the error has grown or, if that is unknown, there is a warning of drift or age.
        days_past: Days from the end of training to the latest row. None if there is no time column.
        score: The model's metric on the labeled rows, or None if it could not be computed.
        recorded: The score that was recorded with the model, if any.
        columns: The drift of each input column, most important first.
        periods: The score by period, in time order.
        findings: Warnings and notes.
        predictions: The drift of each output.
        unchecked: The checks that these rows did not allow, each with the reason.
    """

    rows: int
    retrain: bool
    days_past: float | None
    score: float | None
    recorded: RecordedScore | None
    columns: tuple[ColumnDrift, ...]
    periods: tuple[PeriodScore, ...]
    findings: tuple[Finding, ...]
    predictions: tuple[PredictionDrift, ...]
    unchecked: tuple[str, ...]

    def _format_verdict(self) -> str:
        if self.retrain:
            return f"Retraining is due: train on the newest rows with {format_argument('plan')}."
        if self.unchecked:
            return "Whether the model still holds is not known: see what was not checked."
        if any(finding.severity == "warning" for finding in self.findings):
            return "The error is in line with the recorded one so far, but look into the warnings."
        return "No need to retrain."

    def to_frame(self) -> Any:
        """Return a dataframe with one row for each input column, and the fields of `ColumnDrift`."""
        field_names = [field.name for field in fields(ColumnDrift)]
        return build_frame_from_rows(self, field_names, list(map(astuple, self.columns)))

    def build_tables(self) -> list[TextTable]:
        """Return the sections of the printed report."""
        prediction_rows = [(drift.subject, drift.mean, drift.usual) for drift in self.predictions]
        column_rows = [
            (drift.column, *(f"{value:.0%}" for value in (drift.moved, drift.usual, drift.new_blanks, drift.weight)))
            for drift in self.columns
            if drift.drifted or drift.new_blanks > DRIFT_MARGIN
        ]
        period_rows = [(period.start, period.rows, period.score, f"{period.bias:+.1%}") for period in self.periods]
        return [
            TextTable.from_lines(self._format_summary()),
            TextTable("Predictions", ("of", "mean here", "actual in training"), prediction_rows),
            TextTable("Drifted columns", ("column", "moved", "usual", "newly missing", "importance"), column_rows),
            TextTable("By period", ("from", "rows", "score", "bias"), period_rows),
            TextTable.from_lines(self.findings, "Findings"),
            TextTable.from_lines(self.unchecked, "Not checked"),
            TextTable.from_lines([self._format_verdict()]),
        ]

    def _format_summary(self) -> list[str]:
        age = ""
        if self.days_past is not None:
            direction = "past" if self.days_past >= 0 else "before"
            age = f", the latest {abs(self.days_past):,.0f} days {direction} the end of training"
        lines = [f"{self.rows:,} {'row' if self.rows == 1 else 'rows'}{age}."]
        if self.recorded:
            lines.append(f"Recorded: {self.recorded}.")
        if self.score is not None:
            lines.append(f"On these rows: {self.score:.5g}.")
        return lines
