"""Reads future covariates, the inputs such as planned prices that a user passes as `future`, into a forecast's rows.

The table must have the time columns. It may omit entity columns, which name a series: a row then applies to every
series that matches the remaining ones.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.read_counts import ReadCounts
from latewood.features.series_index import SeriesIndex
from latewood.io.options import ReadOptions
from latewood.model.forecast.series import get_time_spec, hash_entity_columns
from latewood.model.forecast.time_format import format_time_columns
from latewood.model.state import FittedModel
from latewood.relational.forecast import get_future_related_formats
from latewood.relational.table import RelatedTables

_HASH_COLUMN = "\thash"  # No input column has a tab in its name.


class MergedCovariates(NamedTuple):
    """A forecast's rows with their covariates.

    Attributes:
        frame: The rows.
        is_matched: For each row, whether the covariates have a row for it.
    """

    frame: pl.DataFrame
    is_matched: pl.Series


def read_covariates(
    model: FittedModel, series_index: SeriesIndex, source: Any, read_options: ReadOptions, read_counts: ReadCounts
) -> pl.DataFrame:
    """Parse the time columns of `source`, and any columns of the series or of related tables that it has.

    Args:
        model: Supplies the column formats.
        series_index: Lists the input columns that are read if `source` has them.
        source: The `future` argument: a path, a frame or records.
        read_options: How to read `source`.
        read_counts: Updated in place with the counts from reading.
    """
    time_types = {name: model.encoder.logical_types[name] for name in model.plan.time}
    related_formats = get_future_related_formats(model.related_tables, model.schema)
    schema = msgspec.structs.replace(
        model.schema,
        formats=model.schema.formats | related_formats,
        # Marked as joined, they are not expected in a file that has no header.
        joined_columns=(*model.schema.joined_columns, *related_formats),
    )
    reader = replace(model.encoder.reader, schema=schema, logical_types=time_types, related_tables=RelatedTables())
    optional_columns = [*series_index.columns, *related_formats]
    batches = reader.iter_batches(source, read_options, read_counts, optional_columns=optional_columns)
    return pl.concat([batch.parse_columns() for batch in batches], how="diagonal_relaxed")


def merge_covariates(
    model: FittedModel, series_index: SeriesIndex, frame: pl.DataFrame, covariates: pl.DataFrame
) -> MergedCovariates:
    """Overwrite the values of a forecast's rows with those of the matching covariate rows.

    A null overwrites a value too, except in a column that is constant within a series.

    Args:
        model: The model that forecasts.
        series_index: Names the entity columns, and the input columns that may be overwritten.
        frame: The forecast's parsed rows, one for each series and period.
        covariates: The result of `read_covariates`.

    Raises:
        LatewoodError: If no row of `covariates` has a time of the forecast, or two rows for one key conflict.
    """
    entity_columns = series_index.entity_columns
    value_columns = [
        name for name in covariates.columns if name in series_index.latest_values and name not in entity_columns
    ]
    covariate_indices = _match_rows(model, series_index, frame, covariates, value_columns)
    # Indices into the concatenation of a column of `frame` with that of `covariates`.
    source_indices = (covariate_indices + frame.height).fill_null(pl.int_range(frame.height, eager=True))
    for name in value_columns:
        values = pl.concat([frame[name].to_frame(), covariates[name].to_frame()], how="vertical_relaxed").to_series()
        column = values.gather(source_indices)
        if name in series_index.static_columns:
            column = column.fill_null(values[: frame.height])
        frame = frame.with_columns(column)
    return MergedCovariates(frame, covariate_indices.is_not_null())


def _match_rows(
    model: FittedModel,
    series_index: SeriesIndex,
    frame: pl.DataFrame,
    covariates: pl.DataFrame,
    value_columns: list[str],
) -> pl.Series:
    """Return, for each row of `frame`, the index of the row of `covariates` with its series and time, or null."""
    time_spec = get_time_spec(model)
    key_columns = [name for name in series_index.entity_columns if name in covariates.columns]

    def build_keys(rows: pl.DataFrame) -> pl.DataFrame:
        series_hashes = hash_entity_columns(model, series_index, rows, key_columns)
        return pl.DataFrame({"series": series_hashes, "time": time_spec.compute_timestamps(rows)})

    forecast_keys = build_keys(frame)
    candidates = build_keys(covariates).with_row_index()
    candidates = candidates.filter(pl.col("time").is_in(forecast_keys["time"].unique().implode()))
    if candidates.is_empty():
        raise _make_no_overlap_error(model, frame)
    # Rows that are exact duplicates do not conflict. The values are renamed so as not to collide with the keys.
    values = [
        covariates[name].gather(candidates["index"]).alias(f"value {index}") for index, name in enumerate(value_columns)
    ]
    candidates = candidates.hstack(values).unique(["series", "time", *(column.name for column in values)])
    if candidates.select("series", "time").is_duplicated().any():
        raise LatewoodError(
            f"{format_argument('future')} has rows that differ for one "
            f"{format_quoted_names([*key_columns, *time_spec.columns])}.",
            f"Keep one row for each {format_quoted_names([*series_index.entity_columns, *time_spec.columns])}.",
        )
    return forecast_keys.join(candidates, on=["series", "time"], how="left", maintain_order="left")["index"]


def _make_no_overlap_error(model: FittedModel, frame: pl.DataFrame) -> LatewoodError:
    first_time = " ".join(str(column[0]) for column in format_time_columns(model, frame))
    hint = f"Give rows for the periods from {first_time} on."
    if model.test_row_count:
        hint += f" To forecast past the {model.test_row_count:,} rows of the test set, first run: latewood test RUN"
    return LatewoodError(f"{format_argument('future')} has no row at any time of the forecast.", hint)


def add_static_join_keys(
    model: FittedModel, series_index: SeriesIndex, covariates: pl.DataFrame, series_frame: pl.DataFrame
) -> pl.DataFrame:
    """Return `covariates` with the join keys of related tables that it lacks and that are constant within a series.

    If keys are added, a row repeats for each distinct key that matches it, and is dropped if it matches no series.

    Args:
        model: Its related tables name the join keys.
        series_index: Names the entity columns and the constant columns.
        covariates: The result of `read_covariates`.
        series_frame: One row for each series of the forecast, from which the keys are taken.
    """
    join_columns = [
        name
        for name in series_index.static_columns
        if name in model.related_tables.required_main_columns and name not in covariates.columns
    ]
    if not join_columns or not covariates.height:
        return covariates
    entity_columns = [name for name in series_index.entity_columns if name in covariates.columns]
    covariate_hashes = pl.Series(_HASH_COLUMN, hash_entity_columns(model, series_index, covariates, entity_columns))
    series_hashes = pl.Series(_HASH_COLUMN, hash_entity_columns(model, series_index, series_frame, entity_columns))
    distinct_keys = pl.DataFrame([series_hashes, *(series_frame[name] for name in join_columns)]).unique()
    joined = covariates.with_columns(covariate_hashes).join(distinct_keys, on=_HASH_COLUMN, maintain_order="left")
    return joined.drop(_HASH_COLUMN)
