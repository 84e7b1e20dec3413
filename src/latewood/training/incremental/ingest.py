"""Reading an update's batch of labeled rows with the model's schema, and applying training's label checks to it.

A batch may be too small to check alone, so its labels and times are checked together with the latest ones that the
model stores. A null label retracts the stored row with the same key. An invalid label (unparseable, or a sentinel
value such as -999) leaves the stored row unchanged. A label is mature once it is old enough to be final.
"""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset, sort_by_time
from latewood.data.invalid_classes import MAX_UNKNOWN_CLASS_ROWS
from latewood.data.labels import drop_sentinel_targets, extract_utc_timestamps
from latewood.data.load import compute_labeled_mask, read_source_rows
from latewood.data.postdated_times import infer_extraction_time
from latewood.data.read_counts import ReadCounts
from latewood.data.timestamp_outliers import find_timestamp_outliers
from latewood.io.options import ReadOptions
from latewood.model.fitted_rows import FittedRows, compute_series_keys
from latewood.model.row_hashes import RowHasher, RowKey, hash_row_keys
from latewood.model.state import FittedModel
from latewood.targets.classification import ClassificationTarget
from latewood.targets.maturity import filter_immature_labels
from latewood.targets.negative_values import clip_negative_targets, find_unscorable_targets
from latewood.targets.outliers import is_target_winsorized, winsorize_target_values
from latewood.targets.regression import RegressionTarget
from latewood.training.incremental.absent_rows import build_absent_rows

_INDEX_COLUMN = "latewood: index"  # Each row's index in the batch. It is negative for the model's stored labels.
_CONTEXT_TIME_COUNT = 100  # Latest distinct training times that show the usual spacing of times.
_MIN_FORMATTED_TIME = -6e10  # Epoch seconds. Times are clipped to years that can be formatted.
_MAX_FORMATTED_TIME = 2.5e11


@dataclass(frozen=True)
class UpdateBatch:
    """The incoming rows of an update.

    Attributes:
        dataset: The rows in their source's order, without joined columns.
        labeled_mask: Rows with a valid label. Any other row retracts its key, unless its label is unreadable.
        unreadable_label_mask: Rows with an invalid target or weight, which change no stored row.
        file_indices: For each row, the index of its source file.
        findings: Diagnostics from reading the rows.
        invalid_time_count: Number of labeled rows that were dropped for a null, unparseable or outlying time.
    """

    dataset: Dataset
    labeled_mask: np.ndarray
    unreadable_label_mask: np.ndarray
    file_indices: np.ndarray
    findings: list[Finding]
    invalid_time_count: int

    def __getitem__(self, indices: np.ndarray) -> "UpdateBatch":
        return replace(
            self,
            dataset=self.dataset[indices],
            labeled_mask=self.labeled_mask[indices],
            unreadable_label_mask=self.unreadable_label_mask[indices],
            file_indices=self.file_indices[indices],
        )


def get_fitted_rows(model: FittedModel) -> FittedRows:
    """Return the model's record of its training rows. Raise `LatewoodError` for format 1, which has none."""
    if model.fitted_rows is None:
        raise LatewoodError(
            "this model was saved in format 1, whose aggregate features cannot be updated.",
            f"Update its run directory with {format_argument('refit', True)}. From then on, it updates like any other.",
        )
    return model.fitted_rows


def get_row_hasher(model: FittedModel) -> RowHasher:
    """Return the row hasher of the last fit of `model`, with any key that was declared since."""
    hasher = get_fitted_rows(model).hasher
    assert hasher
    if not model.plan.id:
        return hasher
    entity_columns = tuple(dict.fromkeys([*hasher.row_key.entity_columns, *model.plan.entity]))
    return replace(hasher, row_key=RowKey("declared", model.plan.id, entity_columns))


def read_update_batch(model: FittedModel, source: Any, options: ReadOptions) -> UpdateBatch:
    """Read and check the incoming rows. Labeled rows without a plausible time are dropped.

    Args:
        model: The model to update, whose column formats are used.
        source: A path, several paths or a dataframe.
        options: How to read `source`.

    Raises:
        LatewoodError: If a numeric target holds only text, or most rows have a class that `model` lacks.
    """
    plan = model.plan
    schema = model.schema.drop_joined_columns()
    reference_schema = msgspec.structs.replace(schema, classes=tuple(map(str, model.target.classes)))
    read_plan = replace(plan, drop=_list_unneeded_columns(model))
    source_rows = read_source_rows(
        source, read_plan, options, reference_schema=reference_schema, is_complete_table=False
    )
    schema_columns = [*schema.formats, schema.time_spec.utc_offset_column if schema.time_spec else None]
    frame = pl.DataFrame(
        [source_rows.dataset.frame[name] for name in schema_columns if name in source_rows.dataset.frame.columns]
    )
    if isinstance(model.target, RegressionTarget):
        frame = frame.with_columns(_parse_numeric_labels(frame[plan.target]))
    dataset = replace(source_rows.dataset, frame=frame, schema=schema)
    is_labeled = compute_labeled_mask(frame, plan)
    is_not_number = source_rows.valid_mask & ~is_labeled
    source_rows.dropped_row_counts["row whose target is not a number"] = int(is_not_number.sum())
    is_unreadable = source_rows.unreadable_label_mask | is_not_number
    counts = ReadCounts(source_rows.dropped_row_counts)
    if not model.related_tables:
        model.encoder.count_unparsed_and_unseen(frame, counts)
        counts.unseen_category_counts.clear()

    is_time_outlier, time_findings = _find_time_outliers(model, dataset)
    is_retained = (source_rows.valid_mask | ~is_labeled) & ~is_time_outlier
    invalid_time_count = int((is_labeled & ~is_retained).sum())
    labeled_indices = np.flatnonzero(is_retained & is_labeled)
    _require_known_classes(model, dataset[labeled_indices])
    valid_indices, label_findings = _find_valid_labels(model, dataset, labeled_indices)
    is_labeled = np.isin(np.arange(len(dataset)), valid_indices)
    is_unreadable[labeled_indices] |= ~is_labeled[labeled_indices]
    file_indices = np.repeat(np.arange(len(source_rows.file_row_counts)), source_rows.file_row_counts)
    findings = [*counts.to_findings(), *time_findings, *label_findings]
    if is_unreadable.any():
        message = (
            f"{is_unreadable.sum():,} rows have an invalid target or weight, and change no stored row. "
            "To retract a stored row, leave its target empty. In an .xls workbook, where an empty cell cannot be told "
            "from an error, write NULL."
        )
        findings.append(Finding("rows-left-out", "warning", message, (plan.target,)))
    batch = UpdateBatch(dataset, is_labeled, is_unreadable, file_indices, findings, invalid_time_count)
    zero_rows = _build_zero_rows(model, dataset[labeled_indices], dataset[np.flatnonzero(is_unreadable)])
    return prepend_rows(batch[np.flatnonzero(is_retained)], zero_rows)


def _list_unneeded_columns(model: FittedModel) -> tuple[str, ...]:
    """Return the source columns that a batch may lack."""
    plan = model.plan
    if not plan.inputs:
        return plan.drop
    required_columns = {plan.target, plan.known_at, plan.group, plan.weight, *plan.time, *plan.id, *plan.inputs}
    required_columns |= model.related_tables.required_main_columns
    return tuple(name for name in model.schema.drop_joined_columns().formats if name not in required_columns)


def _find_valid_labels(
    model: FittedModel, dataset: Dataset, labeled_indices: np.ndarray
) -> tuple[np.ndarray, list[Finding]]:
    """Return the `labeled_indices` whose label is not a sentinel value and can be scored, with findings on the rest."""
    labels, sentinel_findings = drop_sentinel_targets(
        _append_to_stored_labels(model, dataset[labeled_indices]), model.plan
    )
    indices = labeled_indices[_get_batch_indices(labels)]
    _, stored_labels = _get_stored_labels(model)
    y_true = model.target.encode(dataset.frame)[indices]
    is_unscorable, negative_findings = find_unscorable_targets(y_true, stored_labels, model.plan)
    return indices[~is_unscorable], [*sentinel_findings, *negative_findings]


def _build_zero_rows(model: FittedModel, labeled_rows: Dataset, unreadable_rows: Dataset) -> Dataset:
    """Return the rows of 0 for `absent="zero"`, except for keys that any update supplied without a valid label."""
    fitted_rows = get_fitted_rows(model)
    stored_times, stored_labels = _get_stored_labels(model)
    nonzero_times = stored_times[stored_labels != 0]
    absent_rows = build_absent_rows(
        model, sort_by_time(labeled_rows), fitted_rows.latest_labels.timestamps, nonzero_times
    )
    key = get_row_hasher(model).row_key
    unlabeled_keys = np.append(fitted_rows.unlabeled_keys, hash_row_keys(unreadable_rows, key))
    is_unlabeled = np.isin(hash_row_keys(absent_rows, key), unlabeled_keys)
    return absent_rows[np.flatnonzero(~is_unlabeled)]


def prepend_rows(batch: UpdateBatch, dataset: Dataset) -> UpdateBatch:
    """Return `batch` with the labeled rows of `dataset` at the start of its first file."""
    if not len(dataset):
        return batch
    frame = pl.concat([dataset.frame, batch.dataset.frame], how="diagonal_relaxed")
    return replace(
        batch,
        dataset=replace(batch.dataset, frame=frame, times=np.append(dataset.times, batch.dataset.times)),
        labeled_mask=np.pad(batch.labeled_mask, (len(dataset), 0), constant_values=True),
        unreadable_label_mask=np.pad(batch.unreadable_label_mask, (len(dataset), 0)),
        file_indices=np.pad(batch.file_indices, (len(dataset), 0)),
    )


def _require_known_classes(model: FittedModel, dataset: Dataset) -> None:
    """Raise if most rows have a class that `model` lacks, as when an export renames the classes."""
    name = model.plan.target
    if not isinstance(model.target, ClassificationTarget) or name in model.plan.keep or not len(dataset):
        return
    unknown_classes = dataset.frame[name].filter(model.target.encode(dataset.frame) < 0).cast(pl.String)
    if len(unknown_classes) > max(MAX_UNKNOWN_CLASS_ROWS, len(dataset) / 2):
        raise LatewoodError(
            f'{len(unknown_classes):,} of {len(dataset):,} rows have a class in "{name}" that the model lacks '
            f"({format_quoted_names(unknown_classes.unique(maintain_order=True), max_count=3)}).",
            f"Spell the classes as in training ({format_quoted_names(map(str, model.target.classes), max_count=5)}). "
            f"If they are new classes, pass {format_argument('keep', name)} and {format_argument('refit', True)}.",
        )


def _parse_numeric_labels(labels: pl.Series) -> pl.Series:
    """Return `labels` as numbers, with null for any value that is not a finite number."""
    numeric_labels = labels if labels.dtype.is_numeric() else labels.cast(pl.Float64, strict=False)
    if labels.count() and not numeric_labels.count():
        examples = format_quoted_names(labels.drop_nulls().unique(maintain_order=True), max_count=3)
        raise LatewoodError(
            f'"{labels.name}" holds only text ({examples}), and the model predicts numbers.', "Give numbers."
        )
    return numeric_labels.set(~numeric_labels.is_finite().fill_null(True), None)


def _get_stored_labels(model: FittedModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and the labels of the latest rows that `model` has learned."""
    labels = get_fitted_rows(model).latest_labels
    if model.update_buffer:
        labels = labels + model.update_buffer.buffered_rows
    return labels.timestamps, labels.y_true


def _find_time_outliers(model: FittedModel, dataset: Dataset) -> tuple[np.ndarray, list[Finding]]:
    """Return a mask of the rows with an outlying time outside the learned period, and a warning if there are any.

    Times are compared with the stored ones, so that the result does not depend on how rows are batched.
    """
    if not dataset.schema.time_spec:
        return np.zeros(len(dataset), bool), []
    stored_times, _ = _get_stored_labels(model)
    if pending_rows := get_fitted_rows(model).get_immature_rows(dataset):
        stored_times = np.append(stored_times, pending_rows.times)
    all_times = np.append(dataset.times, stored_times)
    is_time_outlier = find_timestamp_outliers(all_times, dataset.has_calendar)[: len(dataset)]
    is_time_outlier &= (dataset.times < model.profile.first_timestamp) | (dataset.times > model.profile.last_timestamp)
    example_times = dataset.times[is_time_outlier][:10].clip(_MIN_FORMATTED_TIME, _MAX_FORMATTED_TIME)
    dates = format_quoted_names(dict.fromkeys(map(dataset.format_time, example_times)), max_count=3)
    finding = Finding("rows-left-out", "warning", f"Left out, as dated far from the rest: {dates}.")
    return is_time_outlier, [finding] if is_time_outlier.any() else []


def _append_to_stored_labels(model: FittedModel, dataset: Dataset) -> Dataset:
    """Return the stored labels and those of `dataset` in time order, with an `_INDEX_COLUMN` to tell them apart."""
    stored_times, stored_labels = _get_stored_labels(model)
    name = model.plan.target
    labels = np.append(stored_labels, model.target.encode(dataset.frame))
    label_column = pl.Series(name, labels)
    if isinstance(model.target, ClassificationTarget):
        label_column = pl.Series(name, [*map(str, model.target.classes), "another"])[labels.astype(int)]
        is_unknown = labels[len(stored_labels) :] < 0
        unknown_classes = dataset.frame[name].filter(is_unknown).cast(pl.String)
        label_column = label_column.scatter(len(stored_labels) + np.flatnonzero(is_unknown), unknown_classes)
    frame = pl.DataFrame([label_column, pl.Series(_INDEX_COLUMN, np.arange(-len(stored_labels), len(dataset)))])
    schema = msgspec.structs.replace(dataset.schema, formats={name: dataset.schema.formats[name]})
    return sort_by_time(Dataset(frame, np.append(stored_times, dataset.times), dataset.is_temporal, schema))


def _get_batch_indices(labels: Dataset) -> np.ndarray:
    """Return the ascending batch indices that remain in a filtered result of `_append_to_stored_labels`."""
    indices = labels.frame[_INDEX_COLUMN].to_numpy()
    return np.sort(indices[indices >= 0])


def compute_mature_label_mask(
    model: FittedModel, dataset: Dataset, batch: UpdateBatch
) -> tuple[np.ndarray, list[Finding]]:
    """Find the rows whose labels are final.

    Args:
        model: The model to update. If its plan has `known_at`, the column of label arrival times, the mask is all True,
            because maturity is then decided from those times.
        dataset: The labeled rows that are about to be added.
        batch: The batch that they come from, which supplies the times of its unlabeled rows.

    Returns:
        A mask of the mature rows of `dataset`, shape (row_count,), and the findings that `batch` does not have yet.

    Raises:
        LatewoodError: If the newest labels look censored, as in training.
    """
    if model.plan.known_at or not len(dataset):
        return np.ones(len(dataset), bool), []
    labels = replace(_append_to_stored_labels(model, dataset), unlabeled_times=batch.dataset.unlabeled_times)
    try:
        mature_labels, _, findings = filter_immature_labels(labels, model.plan)
    except LatewoodError as error:  # Training's remedy names options that an update lacks.
        remedy = f"If the labels are right, pass {format_argument('keep', model.plan.target)}."
        raise LatewoodError(error.problem, f"Leave out those rows until their labels are final. {remedy}") from None
    findings = [finding for finding in findings if finding not in batch.findings]
    return np.isin(np.arange(len(dataset)), _get_batch_indices(mature_labels)), findings


def get_label_arrival_times(model: FittedModel, dataset: Dataset) -> np.ndarray:
    """Return when each label of `dataset` arrived, in epoch seconds, by the `known_at` column of `model`.

    The result has shape (row_count,), with NaN where a row has no such time.
    """
    arrival_times = None
    if model.plan.known_at and len(dataset):
        arrival_times = extract_utc_timestamps(dataset, model.plan.known_at)
    return np.full(len(dataset), np.nan) if arrival_times is None else arrival_times


def infer_current_time(model: FittedModel, dataset: Dataset) -> float:
    """Return the latest time known to have passed, in epoch seconds, from the fit of `model` and from `dataset`.

    Outlying times are ignored.
    """
    fit_times = np.unique(get_fitted_rows(model).latest_labels.timestamps)[-_CONTEXT_TIME_COUNT:]
    elapsed_times = fit_times + model.plan.gap_days * SECONDS_PER_DAY
    # Among a few rows alone, any gap would look like a mistyped date.
    label_times = np.concatenate(
        [[model.profile.first_timestamp], elapsed_times, get_label_arrival_times(model, dataset)]
    )
    return max(float(elapsed_times[-1]), infer_extraction_time(np.append(elapsed_times, dataset.times), label_times))


def winsorize_labels(model: FittedModel, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the latest training labels of `model`, and those of `dataset`, clipped together as in training."""
    fitted_rows = get_fitted_rows(model)
    labels = np.append(fitted_rows.latest_labels.y_true, model.target.encode(dataset.frame))
    if is_target_winsorized(model.plan):
        times = np.append(fitted_rows.latest_labels.timestamps, dataset.times) if dataset.is_temporal else None
        series_keys = compute_series_keys(dataset, model.plan)
        if series_keys is not None and fitted_rows.series_keys is not None:
            labels = winsorize_target_values(labels, np.append(fitted_rows.series_keys, series_keys), times)
        else:
            labels = winsorize_target_values(labels, None, times)
    labels = clip_negative_targets(labels, model.plan)
    return labels[: len(fitted_rows.latest_labels)], labels[len(fitted_rows.latest_labels) :]
