"""Permutation feature importance (Breiman, 2001): how much the error rises when a column is shuffled.

Input columns are shuffled, not features, so every feature that is computed from a column changes with it.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from latewood.core.errors import format_quoted_names
from latewood.core.executor import map_parallel
from latewood.core.findings import Finding
from latewood.core.frames import build_frame_from_rows
from latewood.core.metrics.scores import compute_score, convert_score_to_error
from latewood.data.dataset import Dataset
from latewood.display.formatting import format_rounded
from latewood.display.html_charts import ChartBar, render_bar_chart
from latewood.display.tables import Displayable, TextTable
from latewood.explain.predictions import get_explainer
from latewood.features.pipeline import ModelInputs
from latewood.model.predict import predict_outputs
from latewood.model.state import FittedModel
from latewood.preprocessing.preprocessor import ROW_ORDER_SOURCE

_TOTAL_ROW_BUDGET = 30_000  # Rows to predict, summed over all columns.
_MIN_SAMPLE_SIZE = 500  # Rows for each column.
_MAX_SAMPLE_SIZE = 3000
_MAX_COLUMN_COUNT = 60
_NEGLIGIBLE_ERROR_FRACTION = 0.0015  # A smaller relative change of the error counts as none.
_MIN_RELATIVE_IMPORTANCE = 0.02  # The fraction of the largest importance that an important column exceeds.
_MAX_TABLE_ROW_COUNT = 25
_MAX_BAR_COUNT = 15


class PermutationImportance(Displayable, msgspec.Struct, frozen=True, dict=True):
    """How much worse the validation score gets when each column is shuffled.

    Attributes:
        metric: The name of the metric.
        error_increases: The rise in the error for each column, in descending order.
    """

    metric: str
    error_increases: dict[str, float] = msgspec.field(name="columns")

    def select_important_columns(self, score: float) -> dict[str, float]:
        """Return the error increases of the columns that the model relies on, given its validation `score`."""
        largest_increase = max(self.error_increases.values(), default=0.0)
        threshold = max(self._compute_negligible_increase(score), _MIN_RELATIVE_IMPORTANCE * largest_increase)
        return {name: increase for name, increase in self.error_increases.items() if increase > threshold}

    def _compute_negligible_increase(self, score: float) -> float:
        return _NEGLIGIBLE_ERROR_FRACTION * abs(convert_score_to_error(self.metric, score))

    def build_findings(self, score: float, exempt_columns: Collection[str]) -> list[Finding]:
        """Return a note that names the columns of negligible importance, if there are any.

        Args:
            score: The model's validation score.
            exempt_columns: Columns that shuffling cannot evaluate, such as the time.
        """
        threshold = self._compute_negligible_increase(score)
        unimportant_columns = tuple(
            name
            for name, increase in self.error_increases.items()
            if abs(increase) < threshold and name not in exempt_columns
        )
        if not unimportant_columns:
            return []
        message = (
            f"Shuffling {format_quoted_names(unimportant_columns, 6)} makes no difference to the score. Drop any that "
            "is costly to collect."
        )
        return [Finding("idle-columns", "note", message, unimportant_columns)]

    def to_frame(self) -> Any:
        """Return a frame with each column's name and importance."""
        return build_frame_from_rows(self, ("column", "importance"), list(self.error_increases.items()))

    def build_tables(self) -> list[TextTable]:
        """Return a table of the most important columns."""
        rows = list(self.error_increases.items())[:_MAX_TABLE_ROW_COUNT]
        return [TextTable("Feature importance", ("column", f"{self.metric} worse by"), rows)]

    def render_charts(self) -> list[str]:
        """Return a bar chart of the most important columns."""
        largest_increase = max(self.error_increases.values(), default=0.0)
        bars = [
            ChartBar(name, increase, format_rounded(increase, largest_increase))
            for name, increase in list(self.error_increases.items())[:_MAX_BAR_COUNT]
        ]
        return [render_bar_chart(f"How much worse {self.metric} gets when a column is shuffled", bars)]


def compute_permutation_importance(
    model: FittedModel, dataset: Dataset, thread_count: int, fidelity: float = 1.0
) -> PermutationImportance:
    """Return the importance of the columns of `model`, measured on a sample of `dataset`.

    Args:
        model: The model to evaluate.
        dataset: Labeled validation rows.
        thread_count: Number of threads.
        fidelity: Scales the sample size, within fixed bounds.
    """
    metric = str(model.plan.metric)
    column_names = _select_columns(model)
    rows_per_column = fidelity * _TOTAL_ROW_BUDGET // max(len(column_names), 1)
    frame = dataset.subsample_rows(int(np.clip(rows_per_column, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))).frame
    y_true = model.target.encode(frame)
    permutation = np.random.default_rng(model.plan.seed).permutation(frame.height)
    preprocessed, as_of = model.encoder.preprocess_frame(frame)

    def encode_shuffled(name: str | None) -> ModelInputs:
        """Return the features with the column `name` shuffled, or with nothing shuffled if it is None."""
        shuffled_indices = [
            index
            for index, feature in enumerate(model.pipeline.preprocessor.features)
            if name in feature.source_columns
        ]
        matrix = preprocessed.feature_matrix.copy()
        matrix[:, shuffled_indices] = matrix[:, shuffled_indices][permutation]
        source_rows = frame.with_columns(frame[name].gather(permutation)) if name and name in frame.columns else frame
        inputs = model.pipeline.transform(preprocessed._replace(feature_matrix=matrix, source_rows=source_rows), as_of)
        if name not in frame.columns:  # A transformer looks this column up, so its features are shuffled directly.
            derived_indices = [
                index
                for index, feature in enumerate(model.pipeline.features)
                if name in feature.source_columns and index not in shuffled_indices
            ]
            inputs.feature_matrix[:, derived_indices] = inputs.feature_matrix[:, derived_indices][permutation]
        return inputs

    def compute_error(shuffled_column: str | None) -> float:
        y_pred = predict_outputs(model, encode_shuffled(shuffled_column), 1)
        score = compute_score(metric, y_true, y_pred, model.target.build_scoring_params(frame))
        return convert_score_to_error(metric, score)

    baseline_error, *errors = map_parallel(compute_error, [None, *column_names], thread_count)
    increases = {name: error - baseline_error for name, error in zip(column_names, errors, strict=True)}
    return PermutationImportance(metric, dict(sorted(increases.items(), key=lambda item: -item[1])))


def _select_columns(model: FittedModel) -> list[str]:
    """Return the model's source columns, or the `_MAX_COLUMN_COUNT` on which its trees split the most rows."""
    source_columns = [name for name in get_explainer(model).source_columns if name != ROW_ORDER_SOURCE]
    column_names = list(dict.fromkeys([*model.columns, *source_columns]))
    if len(column_names) <= _MAX_COLUMN_COUNT:
        return column_names
    usage_by_column = Counter[str]()
    for member in model.members:
        usage = member.predictor.compute_feature_usage(len(model.pipeline.features))
        for feature, fraction in zip(model.pipeline.features, usage / (usage.sum() or 1.0), strict=True):
            usage_by_column.update(dict.fromkeys(feature.source_columns, member.weight * fraction))
    return sorted(column_names, key=lambda name: -usage_by_column[name])[:_MAX_COLUMN_COUNT]
