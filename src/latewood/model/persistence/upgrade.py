"""Converts a model of format 1 to a `FittedModel` that makes the same predictions for rows after its training set."""

from typing import Any

import msgspec
import numpy as np

from latewood.ensemble.calibration import TemperatureCalibration
from latewood.ensemble.conformal import ConformalIntervals
from latewood.ensemble.learners.base_margin import BaseMargin, LinearBaseMargin
from latewood.ensemble.learners.trend import PiecewiseLinearTrend
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.output_transform import OutputTransform
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.cumulative_table import CumulativeTable
from latewood.features.lags import LagTransformer
from latewood.features.pipeline import FeaturePipeline
from latewood.features.registry import StoredTransformer
from latewood.features.target_encoding import StaticTargetEncoder
from latewood.model.persistence import format_v1, format_v2
from latewood.model.state import FittedModel
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, Preprocessor
from latewood.targets.objectives import LinkName
from latewood.trees.forest import Forest
from latewood.trees.ranks import Cuts


def upgrade_v1_model(stored: format_v1.Model) -> FittedModel:
    """Return `stored` as a current model.

    Raises:
        msgspec.ValidationError: If one of its JSON objects does not match the current struct.
    """
    pipeline = _convert_pipeline(stored.pipeline)
    base_margin = _build_base_margin(stored, pipeline)
    format_v2.add_target_tag(stored.target)
    unchanged_fields = {
        name: msgspec.convert(getattr(stored, name), FittedModel.__annotations__[name])
        for name in ("plan", "target", "profile", "recorded_score", "test_row_count", "schema")
    }
    return FittedModel(
        **unchanged_fields,
        pipeline=pipeline,
        used_feature_indices=tuple(sorted({*stored.used_feature_indices, *base_margin.margin_feature_indices})),
        members=_convert_members(stored, base_margin),
        output_transform=_convert_output_transform(stored.output_transform),
        intervals=_convert_intervals(stored.intervals) if stored.intervals else None,
    )


def _convert_pipeline(stored: format_v1.Pipeline) -> FeaturePipeline:
    transformers: list[StoredTransformer] = []
    if stored.target_encoder:
        transformers.append(_convert_target_encoder(stored.target_encoder))
    if stored.lag_transformer:
        transformers.append(_convert_lag_transformer(stored.lag_transformer))
    preprocessor = msgspec.convert(stored.preprocessor, Preprocessor, dec_hook=_reject_array)
    return FeaturePipeline(preprocessor, tuple(transformers))


def _reject_array(requested_type: type, value: Any) -> Any:
    raise ValueError("a preprocessor of format 1 has no arrays")


def _convert_target_encoder(stored: format_v1.TargetEncoder) -> StaticTargetEncoder:
    features = tuple(FeatureInfo(feature.source_columns, feature.part) for feature in stored.features)
    hasher = KeyHasher(stored.key_index_groups, stored.key_index_groups)
    return StaticTargetEncoder(features, hasher, stored.key_hashes, stored.encodings)


def _convert_lag_transformer(stored: format_v1.LagTransformer) -> LagTransformer:
    stored_table = stored.table
    key_indices, time_indices = np.divmod(stored_table.record_codes, len(stored_table.timestamps) + 1)
    table = CumulativeTable.from_records(
        stored_table.key_hashes[key_indices],
        stored_table.timestamps.take(time_indices, mode="clip"),
        stored_table.record_sums,
    )
    features = tuple(FeatureInfo(feature.source_columns, feature.part, "history") for feature in stored.features)
    hasher = KeyHasher((stored.key_indices,), (stored.key_indices,))
    return LagTransformer(features, table, hasher, stored.season_seconds, stored.period_seconds)


def _build_base_margin(stored: format_v1.Model, pipeline: FeaturePipeline) -> BaseMargin:
    """Return the initial prediction that the trees correct, which in format 1 is the same for all members."""
    lags = stored.pipeline.lag_transformer
    linear_margin = None
    if lags and stored.pipeline.uses_linear_margin:
        _, lag_slice = pipeline.feature_slices[-1]
        feature_indices = tuple(range(lag_slice.start, lag_slice.stop - 1))  # The last feature has no coefficient.
        linear_margin = LinearBaseMargin(feature_indices, np.array(lags.coefficients), lags.default_margin)
    stored_trend = stored.pipeline.trend
    trend = PiecewiseLinearTrend(*msgspec.structs.astuple(stored_trend)) if stored_trend else None
    return BaseMargin(trend, linear_margin, stored.output_transform.intercept)


def _convert_members(stored: format_v1.Model, base_margin: BaseMargin) -> tuple[EnsembleMember, ...]:
    members = []
    for member, weight in zip(stored.members, stored.output_transform.member_weights, strict=False):
        link: LinkName = "identity"
        if stored.output_transform.class_priors:
            link = "logit" if member.is_boosted else "shares"
        name = "boosting" if member.is_boosted else "forest"
        predictor = TreePredictor(_convert_forest(member.forest), member.is_boosted)
        members.append(EnsembleMember(name, weight, predictor, link, base_margin))
    return tuple(members)


def _convert_output_transform(stored: format_v1.OutputTransform) -> OutputTransform:
    calibration = None
    if stored.class_biases:
        calibration = TemperatureCalibration(stored.inverse_temperature, stored.class_biases)
    return OutputTransform(
        stored.uses_log_target, stored.is_nonnegative, stored.class_priors, stored.smoothing, calibration
    )


def _convert_intervals(stored: format_v1.Intervals) -> ConformalIntervals:
    return ConformalIntervals(_convert_forest(stored.scale_model), stored.scale_floor, stored.conformity_scores)


def _convert_forest(stored: format_v1.ForestTuple) -> Forest:
    return Forest(*stored[:5], Cuts(*stored[5]), stored[6])
