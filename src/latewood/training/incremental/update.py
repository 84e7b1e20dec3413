"""Preparing an update: applying its options, reading its rows, checking them and matching them with the stored rows.

The result is a `RowChanges`, which `apply.py` then learns. A model is either standalone, or part of a run directory
that also stores its training rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.data.dataset import Dataset
from latewood.data.labels import assign_label_arrival_times
from latewood.features.series_index import SeriesIndex
from latewood.io.column_names import resolve_column_name
from latewood.io.options import ReadOptions
from latewood.model.row_hashes import RowKey
from latewood.model.row_keys import build_row_hasher, select_row_key
from latewood.model.state import FittedModel, add_related_rows
from latewood.relational.join import describe_stale_tables
from latewood.relational.joined_dataset import join_related_tables
from latewood.relational.lookup_leaks import check_revised_dates
from latewood.relational.sources import read_self_join_rows, remove_self_join_rows
from latewood.training.incremental.inferred_key_checks import check_inferred_key
from latewood.training.incremental.ingest import UpdateBatch, get_fitted_rows, read_update_batch
from latewood.training.incremental.key_checks import check_declared_key, check_panel_key
from latewood.training.incremental.lookup_checks import check_model_lookups
from latewood.training.incremental.row_changes import (
    RowChanges,
    add_replacement_zeros,
    compute_row_changes,
    has_inserted_rows,
)
from latewood.training.incremental.row_matching import UPDATE_MODES
from latewood.training.incremental.row_store import (
    RowStore,
    check_no_unhashed_keys,
    drop_unhashed_period,
    load_model_rows,
)


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of an update.

    Attributes:
        source: The new labeled rows: a path, several paths or a dataframe.
        read_options: How to read `source`.
        id_columns: Columns to declare as the row key. If empty, the model's key is used.
        mode: "append", "replace", or None to infer what rows without a key are.
        keep_columns: Columns that are exempt from the data checks.
        table_specs: Newer rows of the related tables, as the public `tables` argument.
        join_sources: Newer rows of the related tables, as the public `join` argument.
    """

    source: Any
    read_options: ReadOptions
    id_columns: str | Sequence[str]
    mode: str | None
    keep_columns: str | Sequence[str]
    table_specs: Any
    join_sources: Any

    def __post_init__(self) -> None:
        if self.mode not in (None, *UPDATE_MODES):
            raise make_unknown_name_error("mode", str(self.mode), UPDATE_MODES)


def prepare_update(
    model: FittedModel,
    request: UpdateRequest,
    run_rows: Dataset | None = None,
    load_run_rows: Callable[[FittedModel, UpdateBatch, str | None], RowStore] | None = None,
) -> tuple[FittedModel, RowChanges]:
    """Read the incoming rows and match them with the stored ones.

    Args:
        model: The model to update.
        request: The rows and the options.
        run_rows: The rows of the model's run, or their sample. None for a standalone model.
        load_run_rows: With `run_rows`, returns those of the run's rows that a batch may match.

    Returns:
        `model` with the request's settings and related rows, and the changes, which it has yet to learn.

    Raises:
        LatewoodError: If the model has not learned its test set yet, or the rows are invalid or ambiguous.
    """
    if model.test_row_count:
        raise build_untested_model_error(
            model.test_row_count, "Run latewood test on its run, and update the model that the test refits."
        )
    previous_model = model
    model = _apply_settings(_add_row_hasher(model, run_rows), request)
    has_new_settings = model.plan != previous_model.plan or model.related_tables is not previous_model.related_tables
    batch = read_update_batch(model, request.source, request.read_options)
    if load_run_rows:
        store = load_run_rows(model, batch, request.mode)
    else:
        store = load_model_rows(model, batch)
        batch = drop_unhashed_period(model, batch, store, request.mode)
        check_no_unhashed_keys(model, batch, store, request.mode)
    if model.plan.id != previous_model.plan.id:
        check_declared_key(model, batch, store)
    check_panel_key(model, batch, store)
    check_inferred_key(model, batch, store, request.mode)
    if request.mode == "replace" and model.plan.absent == "zero":
        batch = add_replacement_zeros(model, batch, store)
    mode = request.mode
    if not mode and run_rows and not run_rows.is_sample and has_inserted_rows(model, batch, store):
        mode = "replace"
    changes = compute_row_changes(model, batch, store, mode)
    if mode == "replace" and batch.invalid_time_count and changes.corrected_count:
        raise LatewoodError(
            f"{batch.invalid_time_count:,} rows have no valid time in {format_quoted_names(model.plan.time)}, so "
            f"{format_argument('mode', 'replace')} would delete their stored versions.",
            "Correct those times, or remove the rows to have them deleted.",
        )
    check_revised_dates(previous_model.related_tables, model.related_tables, changes.update_rows, model.plan)
    if not load_run_rows and (changes.is_changed or has_new_settings):
        check_model_lookups(model, previous_model.related_tables, changes.update_rows)
    related_tables = model.related_tables
    if changes.displaced_rows:
        related_tables = remove_self_join_rows(related_tables, changes.displaced_rows.frame)
    related_tables = read_self_join_rows(related_tables, request.source, request.read_options)
    model = msgspec.structs.replace(model, related_tables=related_tables)
    findings = [*changes.findings, *describe_stale_tables(changes.new_rows, model.related_tables)]
    return model, replace(changes, findings=findings, is_changed=changes.is_changed or has_new_settings)


def build_untested_model_error(row_count: int, remedy: str) -> LatewoodError:
    """Return the error, with `remedy`, for updating a model whose `row_count` test rows are still held out."""
    return LatewoodError(
        f"{row_count:,} test rows are still held out, and the model has not learned from them.", remedy
    )


def _add_row_hasher(model: FittedModel, run_rows: Dataset | None) -> FittedModel:
    """Return `model` with a row key and hasher, which model files in format 2 lack."""
    fitted_rows = get_fitted_rows(model)
    if fitted_rows.hasher:
        return model
    key = RowKey()
    series_index = find_series_index(model)
    if run_rows:
        key = select_row_key(run_rows, model.plan)
    elif series_index and (series_index.entity_columns or np.diff(fitted_rows.latest_labels.timestamps).all()):
        key = RowKey("panel", (*series_index.entity_columns, *model.plan.time), series_index.entity_columns)
    hasher = build_row_hasher(model.schema, model.plan, key, run_rows)
    return msgspec.structs.replace(model, fitted_rows=msgspec.structs.replace(fitted_rows, hasher=hasher))


def find_series_index(model: FittedModel) -> SeriesIndex | None:
    """Return the transformer that lists the model's time series, or None if it has none."""
    return next(
        (transformer for transformer in model.pipeline.transformers if isinstance(transformer, SeriesIndex)), None
    )


def _apply_settings(model: FittedModel, request: UpdateRequest) -> FittedModel:
    """Return `model` with the request's id columns, exempt columns and related rows."""

    def resolve_names(names: str | Sequence[str], columns: list[str]) -> list[str]:
        return [resolve_column_name(name, columns) for name in ([names] if isinstance(names, str) else names)]

    id_columns = resolve_names(request.id_columns, list(model.schema.drop_joined_columns().formats)) or model.plan.id
    if model.plan.target in id_columns:
        raise LatewoodError(f'"{model.plan.target}" is the target, so it cannot identify rows.', "Name another column.")
    panel_columns = [*model.plan.entity, *model.plan.time]
    if model.plan.absent == "zero" and id_columns and set(id_columns) != set(panel_columns):
        raise LatewoodError(
            f"the model fills absent periods with rows that have only {format_quoted_names(panel_columns)}.",
            f"Omit {format_argument('id')}: those columns identify its rows.",
        )
    keep_columns = [*model.plan.keep, *resolve_names(request.keep_columns, list(model.schema.formats))]
    plan = replace(model.plan, id=tuple(dict.fromkeys(id_columns)), keep=tuple(dict.fromkeys(keep_columns)))
    return msgspec.structs.replace(add_related_rows(model, request.table_specs, request.join_sources), plan=plan)


def add_derived_columns(model: FittedModel, dataset: Dataset) -> Dataset:
    """Return `dataset` with its label arrival times, and with the related tables of `model` joined as of each row."""
    dataset = assign_label_arrival_times(dataset, model.plan) if model.plan.known_at else dataset
    return join_related_tables(dataset, model.related_tables) if model.related_tables else dataset
