"""Compares another model's predictions with latewood's on the same rows, by a paired block bootstrap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latewood.core.frames import build_frame_from_rows
from latewood.core.metrics.bootstrap import compute_bootstrap_scores
from latewood.core.metrics.scores import HIGHER_IS_BETTER
from latewood.display.formatting import format_value
from latewood.display.tables import Displayable, TextTable
from latewood.model_selection.cross_validation import CrossValidationResult


@dataclass(frozen=True, repr=False)
class ModelComparison(Displayable):
    """The scores of two models on the same rows. The field names are public, and are keys of `--json`.

    Attributes:
        metric: The name of the metric.
        rows: The number of rows that were scored.
        ours: The score of latewood's model.
        theirs: The score of the other model.
        difference: `theirs - ours`.
        interval: The 95% confidence interval of `difference`, from resampling blocks of time for both models at once.
        on: "backtest" for cross-validation folds, or "test" for the test set.
        looks: For the test set, the number of test evaluations so far.
        left_out: The number of the other model's predictions that matched no scored row.
    """

    metric: str
    rows: int
    ours: float
    theirs: float
    difference: float
    interval: tuple[float, float]
    on: str = "backtest"
    looks: int = 0
    left_out: int = 0

    @property
    def better_model(self) -> str | None:
        """Either "ours" or "theirs", or None if the interval includes 0."""
        lower, upper = self.interval
        if lower <= 0 <= upper:
            return None
        is_their_score_higher = lower > 0
        return "theirs" if is_their_score_higher == (self.metric in HIGHER_IS_BETTER) else "ours"

    def to_frame(self) -> Any:
        """Return a frame of one row."""
        header = ("metric", "rows", "ours", "theirs", "difference", "lower", "upper")
        row = (self.metric, self.rows, self.ours, self.theirs, self.difference, *self.interval)
        return build_frame_from_rows(self, header, [row])

    def build_tables(self) -> list[TextTable]:
        rows = [
            ("latewood", self.ours, ""),
            ("theirs", self.theirs, ""),
            ("theirs minus latewood", self.difference, " to ".join(map(format_value, self.interval))),
        ]
        verdicts = {"ours": "latewood is better.", "theirs": "Theirs is better.", None: "Neither is clearly better."}
        lines = [verdicts[self.better_model]]
        if self.left_out:
            lines.append(f"{self.left_out:,} of their predictions are for other rows, and were left out.")
        if self.looks:
            lines.append(f"This counts as a test evaluation. Test evaluations so far: {self.looks}.")
        direction = "higher" if self.metric in HIGHER_IS_BETTER else "lower"
        title = f"On {self.rows:,} {self.on} rows ({direction} is better)"
        header = ("model", self.metric, "95% confidence interval")
        return [TextTable(title, header, rows), TextTable.from_lines(lines)]


def compare_predictions(reference: CrossValidationResult, other: CrossValidationResult) -> ModelComparison:
    """Compare the predictions of `other` with those of latewood's model, `reference`, for the same rows."""
    times = np.concatenate([fold.dataset.times for fold in reference.folds])
    order = np.argsort(times, kind="stable")

    def compute_resampled_scores(y_pred: np.ndarray) -> np.ndarray:
        # Every call draws the same blocks, which pairs the scores.
        y_true = reference.y_true[order]
        return compute_bootstrap_scores(reference.metric, y_true, y_pred[order], times[order], reference.scoring[order])

    differences = compute_resampled_scores(other.y_pred) - compute_resampled_scores(reference.y_pred)
    lower, upper = np.quantile(differences, [0.025, 0.975]).tolist()
    return ModelComparison(
        metric=reference.metric,
        rows=len(times),
        ours=reference.score,
        theirs=other.score,
        difference=other.score - reference.score,
        interval=(lower, upper),
    )
