"""Zero-filling of the periods that an update omits.

With `absent="zero"`, a period in which a series has no row means a target of 0, as in a sales table that lists only
what was sold. Training fills in those rows, so an incremental update must do the same for its batch.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.data.dataset import Dataset, concat_datasets
from latewood.data.timeseries.absent_periods import build_zero_rows
from latewood.data.timeseries.schedule import build_time_columns, find_last_period
from latewood.features.series_index import SeriesIndex
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.model.forecast.series import get_series_index, hash_entity_columns
from latewood.model.state import FittedModel


def build_absent_rows(model: FittedModel, batch: Dataset, fit_times: np.ndarray, nonzero_times: np.ndarray) -> Dataset:
    """Return a row with a target of 0 for each period that `batch` lacks, after each series' last learned row.

    Args:
        model: The model to update. Unless its plan has `absent="zero"`, the result is empty.
        batch: The incoming labeled rows, in time order and without joined columns.
        fit_times: Epoch seconds of the latest training rows.
        nonzero_times: Epoch seconds of the latest learned rows whose target is not 0.
    """
    time_spec = model.schema.time_spec
    if model.plan.absent != "zero" or time_spec is None or not len(batch):
        return batch[:0]
    series_index = get_series_index(model)
    schedule = series_index.get_schedule(time_spec)

    def hash_entities(dataset: Dataset) -> np.ndarray:
        return hash_entity_columns(model, series_index, dataset.frame, series_index.entity_columns)

    last_times = dict(zip(series_index.series_hashes.tolist(), series_index.last_timestamps.tolist(), strict=True))
    row_last_times = np.array([last_times.get(series_hash, -np.inf) for series_hash in hash_entities(batch).tolist()])
    new_rows = batch[np.flatnonzero(batch.times > row_last_times)]

    all_times = np.append(series_index.last_timestamps, batch.times)
    first_period = int(schedule.get_period_indices(all_times, time_spec).min())
    # The batch omits its zeros, so next to the stored zeros a complete period would look partial.
    last_period = find_last_period(schedule.get_period_indices(np.append(nonzero_times, new_rows.times), time_spec))

    last_frame = _build_last_frame(model, series_index, batch.frame)
    last_rows = replace(batch, frame=last_frame, times=series_index.last_timestamps)
    observed_rows = concat_datasets([last_rows, new_rows])
    zero_rows = build_zero_rows(
        observed_rows[np.flatnonzero(series_index.find_valid_keys(observed_rows.frame))],
        model.plan,
        schedule,
        (first_period, last_period),
        series_index.date_functions,
    )

    # Training filled its periods, so one of those that a series still lacks had a null label, and is not a 0.
    last_fit_period = find_last_period(schedule.get_period_indices(fit_times, time_spec))
    is_in_fit = schedule.get_period_indices(zero_rows.times, time_spec) <= last_fit_period
    is_stored_series = np.isin(hash_entities(zero_rows), series_index.series_hashes)
    return zero_rows[np.flatnonzero(~(is_in_fit & is_stored_series))]


def _build_last_frame(model: FittedModel, series_index: SeriesIndex, template: pl.DataFrame) -> pl.DataFrame:
    """Return the last row of each series, with the columns, dtypes and median weight of `template`."""
    assert model.schema.time_spec is not None
    frame = build_time_columns(series_index.last_timestamps, model.schema.time_spec).hstack(
        series_index.get_latest_value_frame().get_columns()
    )
    if model.plan.weight:
        median_weights = template[model.plan.weight].sort().gather([len(template) // 2] * len(frame))
        frame = frame.with_columns(median_weights)
    columns = []
    for name, dtype in template.schema.items():
        column = frame.get_column(name, default=pl.Series(name, [None] * len(frame)))
        if dtype == DATETIME_DTYPE and column.dtype == pl.String:
            column = column.str.to_datetime(strict=False)
        columns.append(column.cast(dtype, strict=False))
    return pl.DataFrame(columns)
