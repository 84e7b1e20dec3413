"""Applying an incremental update to a fitted model, without growing new trees.

The model's `UpdateBuffer` holds the rows received since the last fit, and the fitted state that they changed. Each
update restores that state and learns all those rows again. The result therefore depends only on which rows they are,
and not on how they were batched or on their previous versions.

Aggregate features, such as lags and target encodings, are those computed from earlier labels. A panel is a table with
one row per series and period. Legacy rows were learned in updates under model format 2, which kept no raw values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.dataset import Dataset
from latewood.data.timeseries.panel import hash_series
from latewood.features.base import compute_training_as_of
from latewood.features.labeled_rows import LabeledRows
from latewood.features.pipeline import FeaturePipeline
from latewood.features.weighting import NEGLIGIBLE_WEIGHT_RATIO, normalize_weights
from latewood.model.fitted_rows import BufferedRows, PackedRows, UpdateBuffer
from latewood.model.profile import TrainingProfile
from latewood.model.state import FittedModel
from latewood.model_selection.splitters import VALIDATION_FRACTION
from latewood.preprocessing.preprocessor import PreprocessedRows, Preprocessor
from latewood.training.incremental.ingest import get_fitted_rows, get_row_hasher, winsorize_labels
from latewood.training.incremental.recalibrate import recalibrate_model
from latewood.training.incremental.recalibration_set import RecalibrationSet
from latewood.training.incremental.row_changes import RowChanges
from latewood.training.incremental.update import add_derived_columns, find_series_index

_MAX_RECALIBRATION_ROWS = 6000  # A larger number of recent rows is subsampled, to bound the cost of an update.
_HALF_LIFE_HORIZONS = 0.5  # Half-life of a row's weight in recalibration, in forecast horizons.
_MAX_AGE_HALF_LIVES = 8  # An older row would have under 1/256 of the weight of a new one.


def apply_updates(model: FittedModel, changes: RowChanges, thread_count: int) -> FittedModel:
    """Restore `model` to its last fit, and learn all the rows that it has received since.

    Args:
        model: The model to update, which is left unchanged.
        changes: The stored rows after the update.
        thread_count: Threads for computing features and predictions.
    """
    hasher = get_row_hasher(model)
    pending_rows = PackedRows.from_dataset(changes.pending_rows, model.plan, hasher)
    fitted_rows = msgspec.structs.replace(
        get_fitted_rows(model),
        immature_rows=pending_rows,
        retracted_keys=changes.retracted_keys,
        unlabeled_keys=changes.unlabeled_keys,
    )
    base_model = msgspec.structs.replace(restore_fitted_model(model), fitted_rows=fitted_rows)
    dataset = changes.update_rows
    if not len(dataset) and not changes.legacy_rows:
        return base_model

    model = base_model
    learned_rows = changes.legacy_rows
    fit_labels, labels = winsorize_labels(model, dataset)
    is_representative = True
    winsorized_hashes = np.empty(0, np.uint64)
    if len(dataset):
        hashes = hasher.hash_rows(dataset, model.target)
        row_hashes = hashes.key_hashes + hashes.content_hashes
        winsorized_hashes = row_hashes[labels != model.target.encode(dataset.frame)]
        # A canonical order, so that batching does not matter.
        order = np.lexsort((row_hashes, dataset.times))
        dataset = dataset[order]
        joined_rows = add_derived_columns(model, dataset)
        is_representative = bool(learned_rows) or _has_majority_of_series(base_model, joined_rows)
        buffered_rows = _build_buffered_rows(model, joined_rows, row_hashes[order], labels[order], thread_count)
        preprocessed = PreprocessedRows(buffered_rows.preprocessed_matrix, buffered_rows.timestamps, joined_rows.frame)
        model = _update_from_raw_values(model, preprocessed, buffered_rows.y_true)
        learned_rows = buffered_rows if learned_rows is None else learned_rows + buffered_rows
    assert learned_rows is not None
    learned_rows = learned_rows[np.argsort(learned_rows.timestamps, kind="stable")]
    packed_rows = PackedRows.from_dataset(dataset, model.plan, hasher)
    update_buffer = _build_update_buffer(base_model, learned_rows, packed_rows, changes.legacy_rows)
    model = msgspec.structs.replace(model, update_buffer=update_buffer)
    return _learn_rows(model, learned_rows, fit_labels, winsorized_hashes, is_representative, thread_count)


def restore_fitted_model(model: FittedModel) -> FittedModel:
    """Return `model` with all incremental updates undone, from the fitted state in its update buffer."""
    update_buffer = model.update_buffer
    if update_buffer is None:
        return model
    members = []
    fitted_values = zip(model.members, update_buffer.base_member_weights, update_buffer.base_intercepts, strict=True)
    for index, (member, weight, intercept) in enumerate(fitted_values):
        predictor = update_buffer.base_predictors.get(index, member.predictor)
        base_margin = msgspec.structs.replace(member.base_margin, intercept=intercept)
        members.append(msgspec.structs.replace(member, weight=weight, predictor=predictor, base_margin=base_margin))
    preprocessor = model.pipeline.preprocessor
    column_encoders = tuple(
        msgspec.structs.replace(
            encoder, post_fit_labels=update_buffer.base_post_fit_labels.get(encoder.name, encoder.post_fit_labels)
        )
        for encoder in preprocessor.column_encoders
    )
    intervals = model.intervals
    if intervals:
        intervals = msgspec.structs.replace(
            update_buffer.base_intervals or intervals,
            conformity_scores=update_buffer.base_conformity_scores,
            scale_model=intervals.scale_model,
        )
    return msgspec.structs.replace(
        model,
        pipeline=msgspec.structs.replace(
            model.pipeline,
            preprocessor=msgspec.structs.replace(preprocessor, column_encoders=column_encoders),
            transformers=update_buffer.base_transformers,
        ),
        members=tuple(members),
        output_transform=update_buffer.base_output_transform,
        intervals=intervals,
        profile=update_buffer.base_profile or _restore_legacy_profile(model),
        update_buffer=None,
    )


def _restore_legacy_profile(model: FittedModel) -> TrainingProfile:
    """Approximate the fitted profile for an update buffer that does not store it."""
    fit_end_time = float(get_fitted_rows(model).latest_labels.timestamps[-1])
    return msgspec.structs.replace(model.profile, last_timestamp=fit_end_time)


def _build_update_buffer(
    base_model: FittedModel,
    learned_rows: BufferedRows,
    packed_rows: PackedRows | None,
    legacy_rows: BufferedRows | None,
) -> UpdateBuffer:
    """Store the rows since the fit, and the state of `base_model` that learning them changes."""
    # Features are recomputed from `packed_rows` in each update, so they are not stored.
    labels_only = msgspec.structs.replace(
        learned_rows,
        preprocessed_matrix=learned_rows.preprocessed_matrix[:, :0],
        text_features=learned_rows.text_features[:, :0],
    )
    return UpdateBuffer(
        buffered_rows=labels_only,
        base_transformers=base_model.pipeline.transformers,
        base_member_weights=tuple(member.weight for member in base_model.members),
        base_intercepts=tuple(member.base_margin.intercept for member in base_model.members),
        base_output_transform=base_model.output_transform,
        base_conformity_scores=base_model.intervals.conformity_scores if base_model.intervals else np.empty(0),
        packed_rows=packed_rows,
        legacy_rows=legacy_rows,
        base_profile=base_model.profile,
        base_intervals=base_model.intervals,
        base_post_fit_labels=_get_post_fit_labels(base_model.pipeline.preprocessor),
    )


def _has_majority_of_series(model: FittedModel, dataset: Dataset) -> bool:
    """Return whether `dataset` has at least half as many series as are active. True if `model` has no panel."""
    series_index = find_series_index(model)
    if not series_index or not series_index.entity_columns:
        return True
    series_count = len(np.unique(hash_series(dataset.frame, series_index.entity_columns)))
    return bool(2 * series_count >= series_index.find_active_series(model.profile.last_timestamp).sum())


def _get_post_fit_labels(preprocessor: Preprocessor) -> dict[str, tuple[str, ...]]:
    """Return, for each key column, the category labels that its encoder has gained since it was fitted."""
    return {
        column.name: column.post_fit_labels for column in preprocessor.column_encoders if "key" in column.base_parts
    }


def _build_buffered_rows(
    model: FittedModel, dataset: Dataset, row_hashes: np.ndarray, labels: np.ndarray, thread_count: int
) -> BufferedRows:
    """Preprocess `dataset` into the arrays that an update learns from."""
    if model.plan.log_target and labels.min() < 0:
        raise LatewoodError(
            f'the model has a log target, and "{model.plan.target}" is negative in some of the new rows.',
            f"Leave those out, or update its run directory with {format_argument('refit', True)}.",
        )
    preprocessed = model.pipeline.preprocessor.transform(
        dataset.frame, dataset.times, dataset.local_times, thread_count
    )
    weights = model.target.build_scoring_params(dataset.frame).sample_weight
    # The buffer stores no raw values, so features that need them are computed now.
    raw_column_features = [
        transformer.transform(preprocessed, np.full(len(dataset), np.inf))
        for transformer in model.pipeline.transformers
        if transformer.needs_raw_columns
    ]
    return BufferedRows(
        timestamps=dataset.times,
        row_hashes=row_hashes,
        y_true=labels,
        label_timestamps=dataset.get_delay_adjusted_times(model.plan.gap_days),
        sample_weight=np.ones(len(dataset)) if weights is None else weights.astype(float),
        preprocessed_matrix=preprocessed.feature_matrix,
        text_features=np.hstack([np.empty((len(dataset), 0)), *raw_column_features]),
    )


def _update_from_raw_values(model: FittedModel, preprocessed: PreprocessedRows, y_true: np.ndarray) -> FittedModel:
    """Update the state that needs raw values: category labels, seen keys, and transformers with no features."""
    assert not isinstance(preprocessed.source_rows, Sequence)
    preprocessor = model.pipeline.preprocessor.extend_labels(preprocessed.source_rows)
    labeled_rows = LabeledRows.from_preprocessed(
        preprocessor, preprocessed, _build_target_matrix(model, y_true), preprocessed.timestamps, _is_temporal(model)
    )
    transformers = tuple(
        transformer if transformer.features else transformer.update_state(labeled_rows)
        for transformer in model.pipeline.transformers
    )
    profile = model.profile.add_seen_keys(preprocessed.feature_matrix, preprocessor, model.plan.entity)
    return msgspec.structs.replace(
        model,
        pipeline=msgspec.structs.replace(model.pipeline, preprocessor=preprocessor, transformers=transformers),
        profile=profile,
    )


def _learn_rows(
    model: FittedModel,
    learned_rows: BufferedRows,
    fit_labels: np.ndarray,
    winsorized_hashes: np.ndarray,
    is_representative: bool,
    thread_count: int,
) -> FittedModel:
    """Update the aggregate features and the predictors with `learned_rows`, then recalibrate.

    Args:
        model: The restored model, with its new update buffer.
        learned_rows: All rows since the fit, in time order.
        fit_labels: The latest training labels, winsorized together with the new ones.
        winsorized_hashes: Row hashes of the `learned_rows` whose label was clipped.
        is_representative: Whether the rows cover enough series to recalibrate, which affects all series.
        thread_count: Threads for computing features and predictions.
    """
    fit_end_time = model.profile.last_timestamp
    last_time = _find_last_time(model, learned_rows.timestamps)
    model = msgspec.structs.replace(model, profile=msgspec.structs.replace(model.profile, last_timestamp=last_time))
    is_unknown = model.target.compute_unknown_mask(learned_rows.y_true)
    learned_rows = learned_rows[~is_unknown] if is_unknown.any() else learned_rows
    if not len(learned_rows):
        return model
    # A label that arrives late for the fit's own period counts from the end of that period.
    label_times = np.maximum(np.minimum(learned_rows.label_timestamps, last_time), np.nextafter(fit_end_time, np.inf))
    preprocessor = model.pipeline.preprocessor
    preprocessed = PreprocessedRows(learned_rows.preprocessed_matrix, learned_rows.timestamps, ())
    weights = learned_rows.sample_weight if model.target.weight_column else None
    labeled_rows = LabeledRows.from_preprocessed(
        preprocessor,
        preprocessed,
        _build_target_matrix(model, learned_rows.y_true),
        label_times,
        _is_temporal(model),
        weights,
    )
    # Aggregate features apply the weights themselves. Recalibration normalizes them, which would magnify tiny ones.
    weighted_rows = learned_rows[
        normalize_weights(learned_rows.sample_weight, preprocessor.weight_unit) >= NEGLIGIBLE_WEIGHT_RATIO
    ]
    if model.intervals:
        intervals = model.intervals.fit_target_range(np.append(fit_labels, weighted_rows.y_true))
        output_transform = msgspec.structs.replace(
            model.output_transform, is_nonnegative=model.output_transform.is_nonnegative and intervals.has_zero_floor
        )
        model = msgspec.structs.replace(model, output_transform=output_transform, intervals=intervals)
    with threadpool_limits(1, "blas"):  # BLAS sums depend on the thread count, and the model must not.
        labeled_rows = replace(labeled_rows, previous_target_matrix=_build_target_matrix(model, fit_labels))
        model = msgspec.structs.replace(model, pipeline=_update_feature_transformers(model.pipeline, labeled_rows))
        model = _update_predictors(model, labeled_rows)
        # A winsorized label is no evidence of a bias.
        weighted_rows = weighted_rows[~np.isin(weighted_rows.row_hashes, winsorized_hashes)]
        if series_index := find_series_index(restore_fitted_model(model)):
            # Neither a backfilled history nor the errors of a new series show a recent bias of the others.
            series_hashes = series_index.compute_series_hashes(weighted_rows.preprocessed_matrix)
            is_fitted_series = np.isin(series_hashes, series_index.series_hashes)
            weighted_rows = weighted_rows[(weighted_rows.timestamps > fit_end_time) & is_fitted_series]
        if not len(weighted_rows) or not is_representative:
            return model
        return recalibrate_model(
            model, _build_recalibration_set(model, weighted_rows, fit_end_time, thread_count), thread_count
        )


def _update_predictors(model: FittedModel, labeled_rows: LabeledRows) -> FittedModel:
    """Update each member's predictor. The update buffer keeps the fitted version of those that change."""
    assert model.update_buffer
    members = []
    base_predictors = {}
    for index, member in enumerate(model.members):
        predictor = member.predictor.update_state(labeled_rows)
        if predictor is not member.predictor:
            base_predictors[index] = member.predictor
        members.append(msgspec.structs.replace(member, predictor=predictor))
    update_buffer = msgspec.structs.replace(model.update_buffer, base_predictors=base_predictors)
    return msgspec.structs.replace(model, members=tuple(members), update_buffer=update_buffer)


def _find_last_time(model: FittedModel, times: np.ndarray) -> float:
    """Return the latest of `times` and the fit's. In a panel, a postdated row does not count."""
    time_spec = model.schema.time_spec
    series_index = find_series_index(model)
    if time_spec and series_index:
        next_period = np.array([series_index.find_last_period(time_spec) + 1])
        times = times[times < series_index.get_schedule(time_spec).get_period_times(next_period, time_spec)[0]]
    return float(times.max(initial=model.profile.last_timestamp))


def _update_feature_transformers(pipeline: FeaturePipeline, labeled_rows: LabeledRows) -> FeaturePipeline:
    """Update the transformers that produce features. `_update_from_raw_values` has updated the others."""
    with_features = tuple(transformer for transformer in pipeline.transformers if transformer.features)
    updated_pipeline = msgspec.structs.replace(pipeline, transformers=with_features).update_state(labeled_rows)
    updated = iter(updated_pipeline.transformers)
    transformers = tuple(
        next(updated) if transformer.features else transformer for transformer in pipeline.transformers
    )
    return msgspec.structs.replace(pipeline, transformers=transformers)


def _is_temporal(model: FittedModel) -> bool:
    return bool(model.plan.time or model.plan.time_order)


def _build_target_matrix(model: FittedModel, y_true: np.ndarray) -> np.ndarray:
    return model.target.build_target_matrix(y_true, model.plan, np.array(model.profile.target_means))


def _build_recalibration_set(
    model: FittedModel, learned_rows: BufferedRows, fit_end_time: float, thread_count: int
) -> RecalibrationSet:
    """Sample the most recent rows, compute their features, and weight them by an exponential decay in age.

    Each row's aggregate features are computed as of a time up to one horizon before it, as for the training rows.
    """
    horizon_seconds = (model.plan.horizon_days or 0) * SECONDS_PER_DAY if _is_temporal(model) else 0.0
    # With no horizon, as many rows as the validation set had count as one half-life.
    elapsed_half_lives = len(learned_rows) / (VALIDATION_FRACTION * model.profile.row_count)
    ages = np.zeros(len(learned_rows))
    if horizon_seconds:
        last_time = min(learned_rows.timestamps[-1], model.profile.last_timestamp)
        ages = np.maximum(last_time - learned_rows.timestamps, 0) / (_HALF_LIFE_HORIZONS * horizon_seconds)
        elapsed_half_lives = max((last_time - fit_end_time) / (_HALF_LIFE_HORIZONS * horizon_seconds), 0)
    recent_indices = np.flatnonzero(ages <= _MAX_AGE_HALF_LIVES)
    stride = math.ceil(len(recent_indices) / _MAX_RECALIBRATION_ROWS)
    sampled_indices = recent_indices[::stride]
    sampled_rows = learned_rows[sampled_indices]
    as_of = compute_training_as_of(sampled_rows.timestamps, model.plan)
    inputs = model.pipeline.transform(
        PreprocessedRows(sampled_rows.preprocessed_matrix, sampled_rows.timestamps, [{}] * len(sampled_rows)),
        as_of,
        thread_count,
    )
    buffered_feature_indices = [
        index
        for transformer, feature_slice in model.pipeline.feature_slices
        if transformer.needs_raw_columns
        for index in range(feature_slice.start, feature_slice.stop)
    ]
    inputs.feature_matrix[:, buffered_feature_indices] = sampled_rows.text_features
    series_index = find_series_index(model)
    series_hashes = series_index.compute_series_hashes(sampled_rows.preprocessed_matrix) if series_index else None
    return RecalibrationSet(
        inputs,
        model.target.transform(sampled_rows.y_true, model.plan),
        elapsed_half_lives,
        sampled_rows.sample_weight * 0.5 ** ages[sampled_indices],
        series_hashes,
    )
