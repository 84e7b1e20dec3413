"""Builds the rows of a forecast, one for each series and future period, and predicts them.

The model's `SeriesIndex` lists its series with their schedule and latest values. That supplies the time, the columns
that are constant within a series, and those that are functions of the date. Any other input, such as a planned price,
is a future covariate, which the user passes in the table `future`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import make_batch_slices
from latewood.core.findings import Finding
from latewood.data.read_counts import ReadCounts
from latewood.data.sizes import SizeSpec
from latewood.data.time_index import TimeSpec
from latewood.data.timeseries.schedule import build_time_columns
from latewood.features.series_index import SeriesIndex
from latewood.io.options import ReadOptions
from latewood.model.forecast import checks
from latewood.model.forecast.covariates import add_static_join_keys, merge_covariates, read_covariates
from latewood.model.forecast.horizon import align_timestamps, check_forecast_size, resolve_horizon
from latewood.model.forecast.series import get_series_index, get_time_spec, select_series
from latewood.model.forecast.time_format import convert_midnights_to_dates, format_time_columns
from latewood.model.id_columns import prepend_deduplicated_ids
from latewood.model.predict import PredictionRequest, compute_output_columns, validate_request
from latewood.model.state import FittedModel
from latewood.relational.forecast import add_forecast_related_columns, add_future_related_rows

if TYPE_CHECKING:
    from latewood.display.plots.canvas import Chart

MAX_FORECAST_ROWS = 20_000_000  # Bounds memory, since all the rows are built at once.


@dataclass(frozen=True)
class FutureRows:
    """The input rows of a forecast.

    Attributes:
        model: The model that predicts them.
        series_index: Its index of series.
        frame: The parsed rows, ordered by series and then by time. Every series has all of `timestamps`.
        timestamps: The forecast's times, in epoch seconds.
        findings: Warnings and notes about the rows.
    """

    model: FittedModel
    series_index: SeriesIndex
    frame: pl.DataFrame
    timestamps: np.ndarray
    findings: list[Finding]

    def predict_frame(self, request: PredictionRequest, thread_count: int) -> pl.DataFrame:
        """Return each row's entity and time columns, then the outputs in `request`, using `thread_count` threads."""
        model = self.model
        validate_request(model, request)
        batches = []
        for row_slice in make_batch_slices(self.frame.height, model.encoder.reader.batch_size):
            inputs = model.encoder.encode_frame(self.frame[row_slice], thread_count)
            batches.append(pl.DataFrame(compute_output_columns(model, inputs, request, thread_count)))
        entity_columns = [convert_midnights_to_dates(self.frame[name]) for name in self.series_index.entity_columns]
        ids = pl.DataFrame(entity_columns + format_time_columns(model, self.frame))
        return prepend_deduplicated_ids(ids, pl.concat(batches))

    def plot_largest_series(self, interval: Any = None) -> "Chart":
        """Plot the history, forecast and prediction interval of the largest series. See `chart.plot_largest_series`."""
        from latewood.model.forecast.chart import plot_largest_series  # Plotting is slow to import.

        return plot_largest_series(self.model, self.frame, self.timestamps, interval)


def build_future_rows(
    model: FittedModel, horizon: SizeSpec | None, future: Any, read_options: ReadOptions
) -> FutureRows:
    """Build the rows of a forecast, for every active series and any other that `future` has.

    Args:
        model: A model that was fitted on regular time series.
        horizon: A number of periods, or a duration such as "8w". None for the plan's horizon, or at least one period.
        future: A path, frame or records with the future covariates, or None.
        read_options: How to read `future`.

    Raises:
        LatewoodError: If the model has no series, `horizon` is invalid or too long, or `future` is inconsistent or
            lacks a covariate that the model needs.
    """
    time_spec = get_time_spec(model)
    series_index = get_series_index(model)
    read_counts = ReadCounts()
    last_period = series_index.find_last_period(time_spec)
    origin, timestamps = resolve_horizon(model, series_index, last_period, horizon)
    covariates = pl.DataFrame()
    if future is not None:
        covariates = read_covariates(model, series_index, future, read_options, read_counts)
    if covariates.height:
        timestamps = align_timestamps(timestamps, time_spec.compute_timestamps(covariates), series_index.period_seconds)
    series_frame, ended_count = select_series(model, series_index, covariates, origin, timestamps[0])
    check_forecast_size(series_frame.height * len(timestamps), MAX_FORECAST_ROWS, "rows")
    frame = _expand_series(series_index, time_spec, series_frame, timestamps)
    covariate_columns = _resolve_covariate_columns(model, series_index, covariates)
    findings = [
        *checks.check_horizon(model, series_index, timestamps[-1] - origin),
        *checks.check_postdated_rows(model, series_index, last_period),
        *checks.check_unconfirmed_changes(model, series_index, origin, covariates.columns),
        *checks.check_numeric_classes(model),
        *checks.check_ended_series(ended_count),
    ]
    if future is not None:
        frame, is_matched = merge_covariates(model, series_index, frame, covariates)
        findings += checks.check_null_covariates(
            frame.filter(is_matched), covariate_columns, series_index.null_fractions
        )
        findings += checks.check_unmatched_rows(is_matched, covariate_columns)
    if model.related_tables:
        keyed_covariates = add_static_join_keys(model, series_index, covariates, series_frame)
        related_tables = add_future_related_rows(model.related_tables, keyed_covariates, model.schema)
        frame = add_forecast_related_columns(frame, related_tables, model.schema, read_counts)
    model.encoder.count_unparsed_and_unseen(frame, read_counts)
    return FutureRows(model, series_index, frame, timestamps, findings + read_counts.to_findings())


def _expand_series(
    series_index: SeriesIndex, time_spec: TimeSpec, series_frame: pl.DataFrame, timestamps: np.ndarray
) -> pl.DataFrame:
    """Return the cross product of the series and the times.

    A column holds its function of the date if it has one, its mode if it is a varying category, and otherwise the
    series' latest value.
    """
    period_count = len(timestamps)
    series_indices, period_indices = np.divmod(np.arange(series_frame.height * period_count), period_count)
    frame = build_time_columns(timestamps, time_spec)[period_indices]
    if series_index.latest_values:
        frame = frame.hstack([column.gather(series_indices) for column in series_frame])
    local_times = timestamps + time_spec.compute_utc_offsets(frame[:period_count])
    date_functions = series_index.get_date_functions()
    date_columns = [
        function.evaluate(local_times).gather(period_indices).alias(name) for name, function in date_functions.items()
    ]
    mode_columns = [
        pl.Series(name, [mode]).new_from_index(0, frame.height)
        for name, mode in series_index.column_modes.items()
        if name not in date_functions
    ]
    return frame.with_columns(*date_columns, *mode_columns)


def _resolve_covariate_columns(model: FittedModel, series_index: SeriesIndex, covariates: pl.DataFrame) -> list[str]:
    """Return the model's inputs that only the user can supply, and raise `LatewoodError` if `covariates` lack one."""
    time_columns = get_time_spec(model).columns
    derivable_columns = {*time_columns, *series_index.static_columns, *series_index.get_date_functions()}
    covariate_columns = [name for name in model.columns if name not in derivable_columns]
    if absent := [name for name in covariate_columns if name not in covariates.columns]:
        drop_option = format_argument("drop", absent if len(absent) > 1 else absent[0])
        raise LatewoodError(
            f"the model needs {format_quoted_names(absent, max_count=20)}, which cannot be known from the rows so far.",
            f"Give the future values in {format_argument('future')}, beside "
            f"{format_quoted_names([*series_index.entity_columns, *time_columns])}. "
            f"What is not known ahead must be left out of training, with {drop_option}.",
        )
    return covariate_columns
