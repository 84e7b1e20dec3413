"""Partial dependence (Friedman, 2001) and individual conditional expectation (ICE) curves.

An ICE curve is one row's prediction as one column takes each value of a grid. Partial dependence is the mean of the
curves of a sample of rows.
"""

from typing import Any

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError
from latewood.data.normalize import normalize_label
from latewood.data.read_counts import ReadCounts
from latewood.explain.contributions import Explainer
from latewood.explain.results import MISSING_LABEL, PartialDependence
from latewood.io.column_names import resolve_column_name
from latewood.io.options import ReadOptions
from latewood.io.parsing.convert import format_parsed_value
from latewood.io.parsing.type_inference import is_digit_code_column
from latewood.model.profile import TrainingProfile

_SAMPLE_SIZE = 40  # Rows, each of which gives one curve.
_GRID_SIZE = 16  # Quantiles of a numeric column.
_MAX_CATEGORY_COUNT = 24
_TRUNCATED_CATEGORY_COUNT = 8  # The most frequent categories that are shown of a column that has too many.
_MIN_DISTINCT_COUNT = 8  # With fewer distinct values in the user's rows, an ICE curve takes its grid from training.


def compute_partial_dependence(
    explainer: Explainer,
    frame: pl.DataFrame,
    column: str,
    class_index: int,
    is_numeric_category: bool = False,
    row: pl.DataFrame | None = None,
) -> PartialDependence:
    """Return the curves of a sample of `frame`, or of one `row`, over a grid of the values of `column` in `frame`.

    Args:
        explainer: The model's explainer.
        frame: Parsed rows.
        column: The column to vary.
        class_index: For a classifier, the class whose probability is computed.
        is_numeric_category: Treat the column's numbers as identifiers, not as quantities.
        row: A frame of one parsed row, whose value is added to the grid.

    Raises:
        LatewoodError: If `column` has no values in `frame`.
    """
    logical_type = explainer.encoder.logical_types[column]
    code_labels = _map_code_labels(frame[column]) if logical_type == "number" else {}
    is_numeric_category = is_numeric_category or 0 < len(code_labels) <= _MAX_CATEGORY_COUNT
    has_text_values = is_numeric_category or logical_type != "number"
    grid = _build_grid(explainer, frame[column], is_categorical=is_numeric_category or logical_type == "category")

    def format_grid_value(value: Any) -> Any:
        if not has_text_values:
            return value
        return code_labels.get(value) or _format_label(value)

    row_value = None
    if row is None:
        sample = frame[np.unique(np.linspace(0, frame.height - 1, _SAMPLE_SIZE).astype(int))]
    else:
        sample = row
        row_column = row[column].cast(grid.dtype, strict=False)
        row_value = format_grid_value(row_column[0])
        if logical_type == "category":  # The row's value replaces any other form of the same category.
            grid = grid.filter([normalize_label(value) != normalize_label(row_column[0]) for value in grid])
        if has_text_values or row_column[0] is not None:
            grid = pl.concat([grid, row_column]).unique().sort()
    curves = _predict_curves(explainer, sample, grid.alias(column), class_index)
    return PartialDependence(
        column,
        explainer.format_output_name(class_index),
        tuple(map(format_grid_value, grid)),
        tuple(map(tuple, curves.tolist())),
        row_value,
    )


def _predict_curves(explainer: Explainer, sample: pl.DataFrame, grid: pl.Series, class_index: int) -> np.ndarray:
    """Return predictions with the column `grid.name` set to each grid value, of shape (row_count, len(grid))."""
    repeated_rows = sample[np.arange(sample.height).repeat(grid.len())]
    inputs = explainer.encoder.encode_frame(repeated_rows.with_columns(pl.concat([grid] * sample.height)))
    member_scores = [member.predict_scores(inputs, 1) for member in explainer.members]
    raw_predictions = explainer.output_transform.compute_raw_predictions(explainer.members, member_scores)
    predictions = explainer.output_transform.inverse_transform_target(raw_predictions)
    return explainer.target.select_output(predictions, class_index).reshape(sample.height, -1)


def _map_code_labels(column: pl.Series) -> dict[float | None, str]:
    """Map each number to its text if `column` has digit strings, such as "007", that parsing would alter."""
    if not is_digit_code_column(column):
        return {}
    texts = column.filter(column.cast(pl.Float64, strict=False).is_not_null()).unique(maintain_order=True)
    return dict(zip(texts.cast(pl.Float64), texts, strict=True))


def _format_label(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return format_parsed_value(value, "text").strip() or MISSING_LABEL


def _build_grid(explainer: Explainer, column: pl.Series, is_categorical: bool) -> pl.Series:
    """Return the most frequent categories of `column`, or its evenly spaced quantiles, sorted."""
    valid_values = column.drop_nulls()
    if explainer.encoder.logical_types[column.name] == "number":
        column = valid_values.cast(pl.Float64, strict=False).drop_nulls()
        valid_values = column
        encoder = explainer.encoder.pipeline.preprocessor.get_column_encoder(column.name)
        if encoder and column.n_unique() > 2:
            valid_values = column.filter(~column.is_in(encoder.sentinels))
    if valid_values.is_empty():
        raise LatewoodError(
            f'"{column.name}" has only missing values in these rows.', "Give rows in which it has values."
        )
    if is_categorical:
        counts = column.alias("value").value_counts().sort("count", "value", descending=[True, False])
        category_count = _MAX_CATEGORY_COUNT if counts.height <= _MAX_CATEGORY_COUNT else _TRUNCATED_CATEGORY_COUNT
        return counts["value"].head(category_count).sort()
    quantile_indices = (np.linspace(0.02, 0.98, _GRID_SIZE) * valid_values.len()).astype(int)
    return valid_values.sort().gather(quantile_indices).unique(maintain_order=True)


def compute_ice_curve(
    explainer: Explainer,
    profile: TrainingProfile,
    source: Any,
    read_options: ReadOptions,
    *,
    row_index: int,
    column: str,
    class_index: int,
) -> PartialDependence:
    """Return the ICE curve of one row of `source`.

    Args:
        explainer: The model's explainer.
        profile: The model's training statistics, which supply the grid if `source` has few distinct values.
        source: A path, a frame or records. Its first batch supplies the grid.
        read_options: How to read `source`.
        row_index: The row to vary.
        column: The column to vary, in any letter case and spacing.
        class_index: For a classifier, the class whose probability is computed.
    """
    encoder = explainer.encoder
    row = encoder.parse_batch(encoder.reader.read_row(source, read_options, row_index))
    frame = next(encoder.reader.iter_batches(source, read_options, ReadCounts(), id_columns=())).parse_columns()
    column = resolve_column_name(column, list(encoder.logical_types))
    if frame[column].n_unique() < _MIN_DISTINCT_COUNT:
        training_values = _list_training_values(explainer, profile, column)
        if training_values:
            frame = pl.DataFrame({column: training_values})
    return compute_partial_dependence(explainer, frame, column, class_index, column in profile.numeric_categories, row)


def _list_training_values(explainer: Explainer, profile: TrainingProfile, column: str) -> list[Any]:
    """Return the categories or the deciles of `column` in training. A date or an unencoded column has none."""
    logical_type = explainer.encoder.logical_types[column]
    encoder = explainer.encoder.pipeline.preprocessor.get_column_encoder(column)
    if not encoder or not encoder.feature_parts or logical_type == "date":
        return []
    if logical_type == "category":
        return list(encoder.labels)
    if column in profile.numeric_categories:
        return list(profile.numeric_categories[column].tolist())
    return list(profile.histograms[column].bin_edges)
