"""Selects the time series to forecast.

A series is the rows that have the same values in the entity columns, such as a store and a product. It is active if
its rows continue up to the forecast's origin, the last period of the data, and has ended otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.data.time_index import TimeSpec
from latewood.features.series_index import SeriesIndex
from latewood.model.state import FittedModel


class SeriesSelection(NamedTuple):
    """The series of a forecast.

    Attributes:
        frame: One row for each series, with its latest values, sorted by entity.
        ended_count: Number of series that are excluded because they have ended.
    """

    frame: pl.DataFrame
    ended_count: int


def get_time_spec(model: FittedModel) -> TimeSpec:
    """Return the time columns and time zone of `model`, or raise `LatewoodError` if it has no time column."""
    if model.schema.time_spec is None:
        raise LatewoodError(
            "a forecast needs a time column, and the model has none.", f"Train again with {format_argument('time')}."
        )
    return model.schema.time_spec


def get_series_index(model: FittedModel) -> SeriesIndex:
    """Return the series index of `model`, or raise `LatewoodError` with the reason that it has none."""
    for transformer in model.pipeline.transformers:
        if isinstance(transformer, SeriesIndex):
            return transformer
    if problem := model.pipeline.panel_problem:
        raise LatewoodError(
            f"the model holds no series to forecast: in training, {problem.cause}.",
            f"{problem.hint} Then train again. Or build the future rows yourself, and predict them.",
        )
    raise LatewoodError(
        "the model holds no series to forecast, and the earlier latewood that saved it did not record why.",
        "Train again. Or build the future rows yourself, and predict them.",
    )


def hash_entity_columns(
    model: FittedModel, series_index: SeriesIndex, frame: pl.DataFrame, entity_columns: Sequence[str]
) -> np.ndarray:
    """Return a hash of each row's values in `entity_columns`, as uint64 of shape (row_count,).

    Args:
        model: Its preprocessor encodes the columns.
        series_index: Supplies the hash function.
        frame: Parsed rows.
        entity_columns: All of `series_index.entity_columns`, for hashes that are comparable with its
            `series_hashes`. With a subset, series that agree in those columns have the same hash.
    """
    unused_times = np.zeros(frame.height)
    preprocessed = model.pipeline.preprocessor.transform(
        frame, unused_times, unused_times, selected_columns=entity_columns
    )
    return series_index.compute_series_hashes(preprocessed.feature_matrix)


def select_series(
    model: FittedModel, series_index: SeriesIndex, covariates: pl.DataFrame, origin: float, first_timestamp: float
) -> SeriesSelection:
    """Return the active series, and any ended or new series that has a future row in `covariates`.

    Args:
        model: The model that forecasts.
        series_index: Its index of series.
        covariates: The user's parsed future rows. They select series only if they have all the entity columns.
        origin: The time of the last period of the data, in epoch seconds.
        first_timestamp: The time of the first period of the forecast.
    """
    entity_columns = series_index.entity_columns
    # A single series with no other columns still needs one row.
    latest_frame = series_index.get_latest_value_frame() if series_index.latest_values else pl.DataFrame({"": [0]})
    has_valid_key = series_index.find_valid_keys(latest_frame)
    is_selected = series_index.find_active_series(origin)
    new_series_frames = []
    if entity_columns and set(entity_columns) <= set(covariates.columns):
        min_timestamp = first_timestamp - series_index.period_seconds / 2
        covariates = covariates.filter(get_time_spec(model).compute_timestamps(covariates) > min_timestamp)
        covariates = covariates.filter(series_index.find_valid_keys(covariates))
        row_hashes = hash_entity_columns(model, series_index, covariates, entity_columns)
        hashes, first_indices = np.unique(row_hashes, return_index=True)
        is_selected = is_selected | np.isin(series_index.series_hashes, hashes)
        is_new = ~np.isin(hashes, series_index.series_hashes)
        new_rows = covariates[np.sort(first_indices[is_new])]
        if new_rows.height:
            columns = [new_rows[name] for name in series_index.latest_values if name in new_rows.columns]
            new_series_frames.append(pl.DataFrame(columns))
    frame = pl.concat([latest_frame.filter(is_selected & has_valid_key), *new_series_frames], how="diagonal_relaxed")
    if entity_columns:
        frame = frame.sort([frame[name] for name in entity_columns])
    return SeriesSelection(frame, ended_count=int((~is_selected & has_valid_key).sum()))
