"""The structure of `model.json` in format 1 of the model file, which `upgrade.py` converts to the current structs.

The stored keys, which are the field names or their `name=` aliases, must never change.
"""

from typing import Any

import numpy as np
from msgspec import Struct, field

JsonObject = dict[str, Any]  # A record that has the same keys in format 2, and is decoded by the current struct.
ThresholdsTuple = tuple[np.ndarray, np.ndarray]
# The first fields of `trees.forest.Forest`, in order: five arrays, the split thresholds and the divisor.
ForestTuple = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, ThresholdsTuple, float]


class Feature(Struct, frozen=True):
    """The columns that a feature is computed from, and the name of what it measures."""

    source_columns: tuple[str, ...] = field(name="sources")
    part: str


class TargetEncoder(Struct, frozen=True):
    """A lookup table from the hashes of keys to their target encodings."""

    features: tuple[Feature, ...]
    key_index_groups: tuple[tuple[int, ...], ...] = field(name="places")  # The feature indices of each key.
    key_hashes: np.ndarray = field(name="keys")
    encodings: np.ndarray = field(name="values")


class RecordTable(Struct, frozen=True):
    """The row count and the target sum at each series and time, sorted by both. The sums are not cumulative."""

    key_hashes: np.ndarray = field(name="keys")
    timestamps: np.ndarray = field(name="times")
    record_codes: np.ndarray = field(name="slots")  # key_index * (len(timestamps) + 1) + time_index.
    record_sums: np.ndarray = field(name="totals")  # Shape (record_count, 2).


class LagTransformer(Struct, frozen=True):
    """The lag features of each series, and the coefficients of a linear forecast from them."""

    features: tuple[Feature, ...]
    key_indices: tuple[int, ...] = field(name="places")  # The features that identify a series.
    table: RecordTable = field(name="ledger")
    season_seconds: float = field(name="season")
    period_seconds: float = field(name="step")
    default_margin: float = field(name="usual")  # The forecast for a series with no earlier rows.
    # Two rows of weights for the lag features. Row 1 applies if there is a value one season earlier, otherwise row 0.
    coefficients: tuple[tuple[float, ...], ...] = field(name="weights")


class Trend(Struct, frozen=True):
    """The first fields of `PiecewiseLinearTrend`, in order."""

    knot_timestamps: np.ndarray = field(name="knots")
    knot_values: np.ndarray = field(name="levels")
    extrapolation_slopes: np.ndarray = field(name="slopes")
    segment_values: np.ndarray = field(name="segments")
    segment_feature_index: int = field(name="place")


class Pipeline(Struct, frozen=True):
    """The features, and the base margin: the initial prediction that the trees of all members correct."""

    preprocessor: JsonObject = field(name="preparation")
    target_encoder: TargetEncoder | None = field(name="means")
    lag_transformer: LagTransformer | None = field(name="history")
    uses_linear_margin: bool = field(name="uses_baseline")
    trend: Trend | None


class Member(Struct, frozen=True):
    """One member of the ensemble: a random forest or gradient-boosted trees."""

    forest: ForestTuple
    is_boosted: bool = field(name="boosted")


class OutputTransform(Struct, frozen=True):
    """The ensemble's weights, the target transform and the calibration of probabilities."""

    member_weights: tuple[float, ...] = field(name="shares")
    uses_log_target: bool = field(name="log")
    is_nonnegative: bool = field(name="never_negative")
    intercept: float = field(name="shift")
    class_priors: tuple[float, ...] = field(name="priors")  # Empty for regression.
    smoothing: float
    inverse_temperature: float = field(name="sharpness")
    class_biases: tuple[float, ...] = field(name="tilts")  # Empty without calibration.


class Intervals(Struct, frozen=True):
    """Normalized conformal prediction intervals."""

    scale_model: ForestTuple = field(name="difficulty")  # Predicts a row's absolute error.
    scale_floor: float = field(name="floor")
    conformity_scores: np.ndarray = field(name="scores")


class Model(Struct, frozen=True):
    """The whole model. See `FittedModel` for the meaning of the fields."""

    plan: JsonObject
    schema: JsonObject = field(name="origin")
    target: JsonObject
    pipeline: Pipeline = field(name="design")
    used_feature_indices: tuple[int, ...] = field(name="usable")
    members: tuple[Member, ...]
    output_transform: OutputTransform = field(name="head")
    intervals: Intervals | None
    profile: JsonObject
    recorded_score: JsonObject | None = field(name="score")
    test_row_count: int = field(name="sealed_rows")
