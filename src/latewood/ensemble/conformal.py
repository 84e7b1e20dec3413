"""Prediction intervals and quantiles by normalized split conformal prediction (Papadopoulos et al., 2008).

A *conformity score* is a held-out residual divided by the error scale that was predicted for its row. Before the
inverse target transform, a row's quantile is `raw_prediction + score_quantile × error_scale`, where

    error_scale = (scale_model(row) + scale_offset) × series_factor × (1 + lead_time_slope × √lead_seconds)

and the *lead* is the time from the last label that the model has to the row. The result is converted to the target's
units and clipped to the target's limits, or to the prediction where that lies beyond them.

The *design effect* (Kish, 1965) is the number of correlated errors that carry the information of one independent error.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.ensemble.output_transform import OutputTransform
from latewood.ensemble.target_range import infer_target_range
from latewood.features.series_state import CURRENT_SCALE_INDEX, MATURITY_INDEX, MIN_SCALE
from latewood.trees.bagging.auxiliary_forest import fit_auxiliary_forest
from latewood.trees.forest import Forest
from latewood.trees.predictor import predict_forest

MATURITY_EXPONENT = 8.0  # A new series' error scale is doubled. At a maturity of 0.5, it is under 1% higher.
_MAX_SCORE_COUNT = 10_000
_SCALE_OFFSET_FRACTION = 0.2  # Of the mean absolute error. It keeps every row's error scale above 0.
_MAX_LEAD_GROWTH = 3.0  # The relative increase in the error scale from no lead to the longest held-out one.
_LEAD_FIT_CLIP_QUANTILE = 0.98  # Larger errors are clipped, so that outliers do not set the lead time slope.
# Except on series, the final fit has slightly smaller errors than the proxy fits that the residuals come from.
_PROXY_ERROR_RATIO = 0.96
_MAX_DESIGN_EFFECT = 12.0  # Longer runs of errors share a bias, but still show the variance around it.
_SMALL_SAMPLE_INFLATION = 3.0  # Divided by the effective sample size. It is set so that random walks are covered.
_SCALE_MODEL_TREE_COUNT = 30
_MAX_LEAF_COUNT = 200  # Per tree of the scale model. It is enforced through the minimum leaf size.
_MIN_LEAF_ROW_COUNT = 20
_MIN_INDEPENDENT_LEAF_ROW_COUNT = 10
_SCALE_BIN_COUNT = 8
_PRIOR_EXPONENT = 0.75  # Between Poisson noise (0.5) and proportional noise (1).
_PRIOR_EXPONENT_WEIGHT = 0.3  # The ridge penalty that shrinks the fitted exponent toward `_PRIOR_EXPONENT`.
_MAX_RELATIVE_ERROR = 10.0  # In multiples of the mean absolute error.


@dataclass(frozen=True)
class SeriesErrorScale:
    """The factor by which errors depend on the row's series: `(scale / mean_scale) ** exponent`, and more if it is new.

    Attributes:
        scale_feature_index: The feature with the series' current scale.
        maturity_feature_index: The feature that rises from 0 to 1 as the series gains history.
        mean_scale: The mean scale of the held-out rows.
        exponent: From 0 for constant noise to 1 for proportional noise.
        dormant_scale: The scale that is assumed for a series that has only zeros.
    """

    scale_feature_index: int
    maturity_feature_index: int
    mean_scale: float
    exponent: float
    dormant_scale: float

    def compute_factors(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the factor of each row of the model's `feature_matrix`, of shape (row_count,)."""
        scales = feature_matrix[:, self.scale_feature_index]
        scales = np.where(scales <= MIN_SCALE, self.dormant_scale, scales)
        scale_factors = np.where(np.isnan(scales), 1.0, scales / self.mean_scale) ** self.exponent
        return scale_factors * (1 + (1 - feature_matrix[:, self.maturity_feature_index]) ** MATURITY_EXPONENT)


class ConformalIntervals(msgspec.Struct, frozen=True):
    """A model of each row's error scale, and the distribution of held-out errors in units of that scale.

    Attributes:
        scale_model: Predicts the absolute error from the features, with the raw prediction as a last column.
        scale_offset: Added to that prediction.
        conformity_scores: Sorted and equally weighted.
        has_signed_scores: False only in format 1, which stores absolute scores.
        lead_time_slope: The relative growth of the error scale per square root of a second of lead.
        lower_limit: The target's lower limit, if it has one.
        upper_limit: The target's upper limit, if it has one.
        series_error_scale: How errors depend on the row's series, if they do.
        can_predict_negatives: Whether negative targets, however rare, were predictable, so that 0 is not a limit.
    """

    scale_model: Forest = msgspec.field(name="difficulty")
    scale_offset: float = msgspec.field(name="floor")
    conformity_scores: np.ndarray = msgspec.field(name="scores")
    has_signed_scores: bool = msgspec.field(default=False, name="signed")
    lead_time_slope: float = msgspec.field(default=0.0, name="growth")
    lower_limit: float | None = msgspec.field(default=None, name="least")
    upper_limit: float | None = msgspec.field(default=None, name="most")
    series_error_scale: SeriesErrorScale | None = None
    can_predict_negatives: bool = False

    @property
    def max_coverage(self) -> float:
        """The highest coverage that this number of scores supports."""
        return len(self.conformity_scores) / (len(self.conformity_scores) + 1)

    @property
    def has_zero_floor(self) -> bool:
        """Whether the target has a lower limit of 0 or more."""
        return self.lower_limit is not None and self.lower_limit >= 0

    def check_coverage(self, coverage: float) -> None:
        """Raise `LatewoodError` unless `coverage` is above 0 and at most `max_coverage`."""
        if not 0 < coverage < 1:
            raise LatewoodError(
                f"{coverage:g} is not a fraction of rows to cover.", f"Try {format_argument('interval', 0.9)}."
            )
        if coverage > self.max_coverage:
            raise LatewoodError(
                f"{len(self.conformity_scores):,} validation errors are too few for a coverage of {coverage:g}.",
                f"Ask for at most {format_argument('interval', self._round_max_coverage())}, or train on more rows.",
            )

    def check_quantile(self, quantile: float) -> None:
        """Raise `LatewoodError` if `quantile` is too extreme for the number of scores."""
        if max(quantile, 1 - quantile) > self.max_coverage + 1e-12:
            max_quantile = self._round_max_coverage()
            min_quantile = round(1 - max_quantile, 12)
            raise LatewoodError(
                f"{len(self.conformity_scores):,} validation errors are too few to estimate the quantile {quantile:g}.",
                f"Keep between {format_argument('quantile', min_quantile)} and {max_quantile}, or train on more rows.",
            )

    def _round_max_coverage(self) -> float:
        """Round `max_coverage` down, so that the value in a message is itself accepted."""
        digit_count = len(str(len(self.conformity_scores)))
        return math.floor(self.max_coverage * 10**digit_count) / 10**digit_count

    def get_score_quantile(self, quantile: float) -> float:
        """Return a quantile of the scores, with the conformal rank, which is rounded away from the median.

        If that rank is past the last score, the largest magnitude of any score is used.
        """
        rank = math.ceil(max(quantile, 1 - quantile) * (len(self.conformity_scores) + 1) - 1e-9)
        if rank > len(self.conformity_scores):
            return math.copysign(np.abs(self.conformity_scores).max(), quantile - 0.5)
        return float(self.conformity_scores[rank - 1 if quantile >= 0.5 else -rank])

    def predict_error_scales(
        self, feature_matrix: np.ndarray, raw_predictions: np.ndarray, lead_seconds: np.ndarray, thread_count: int
    ) -> np.ndarray:
        """Return each row's error scale, of shape (row_count,), in the units of `raw_predictions`.

        Args:
            feature_matrix: The model's features, of shape (row_count, feature_count).
            raw_predictions: The ensemble's outputs before the inverse target transform, of shape (row_count,).
            lead_seconds: The time from the model's last label to each row. A negative lead counts as 0.
            thread_count: The maximum number of threads.
        """
        scale_features = np.column_stack([feature_matrix, raw_predictions])
        expected_errors = predict_forest(self.scale_model, scale_features, thread_count)[:, 0]
        series_factors = self.series_error_scale.compute_factors(feature_matrix) if self.series_error_scale else 1.0
        lead_factors = 1 + self.lead_time_slope * np.sqrt(np.maximum(lead_seconds, 0))
        return (expected_errors + self.scale_offset) * series_factors * lead_factors

    def compute_output_columns(
        self,
        raw_predictions: np.ndarray,
        error_scales: np.ndarray,
        output_transform: OutputTransform,
        coverages: list[float],
        quantiles: list[float],
    ) -> dict[str, np.ndarray]:
        """Return the columns of interval bounds and of quantiles by name, in the target's units.

        Args:
            raw_predictions: The ensemble's outputs before the inverse target transform, of shape (row_count,).
            error_scales: The result of `predict_error_scales` for the same rows.
            output_transform: Supplies the inverse target transform.
            coverages: Each gets a "lower" and an "upper" column, with the coverage as a suffix if there are several.
            quantiles: Each gets a column that is named by `format_quantile_name`.
        """
        scores_by_column = {}
        for coverage in coverages:
            suffix = f"_{coverage}" if len(coverages) > 1 else ""
            scores_by_column[f"lower{suffix}"], scores_by_column[f"upper{suffix}"] = self._get_score_bounds(coverage)
        for quantile in quantiles:
            scores_by_column[format_quantile_name(quantile)] = self.get_score_quantile(quantile)
        lower_limit, upper_limit = self.get_limits(output_transform)
        predictions = output_transform.inverse_transform_target(raw_predictions)
        min_values = np.minimum(predictions, lower_limit)
        max_values = np.maximum(predictions, upper_limit)
        columns = {}
        for name, score in scores_by_column.items():
            values = output_transform.inverse_transform_target(raw_predictions + score * error_scales)
            columns[name] = values.clip(min_values, max_values)
        return columns

    def get_limits(self, output_transform: OutputTransform) -> tuple[float, float]:
        """Return the target's lower and upper limit, which are infinite if there is none.

        Without a fitted lower limit, it is 0 if `output_transform` floors predictions at 0.
        """
        lower_limit = self.lower_limit
        if lower_limit is None:
            lower_limit = 0.0 if output_transform.is_nonnegative else -np.inf
        return lower_limit, np.inf if self.upper_limit is None else self.upper_limit

    def _get_score_bounds(self, coverage: float) -> tuple[float, float]:
        if self.has_signed_scores:  # An interval contains the prediction, even where the errors are biased.
            lower_score = self.get_score_quantile((1 - coverage) / 2)
            upper_score = self.get_score_quantile((1 + coverage) / 2)
            return min(lower_score, 0), max(upper_score, 0)
        score_count = len(self.conformity_scores)
        rank = min(math.ceil(coverage * (score_count + 1)), score_count)
        half_width = self.conformity_scores[rank - 1]
        return -half_width, half_width

    def update_scores(
        self, new_scores: np.ndarray, sample_weight: np.ndarray, weight_fraction: float
    ) -> "ConformalIntervals":
        """Return a copy whose conformity scores are resampled from a mixture of the current scores and new ones.

        Args:
            new_scores: Residuals divided by their error scales, of shape (row_count,).
            sample_weight: Their relative weights, of the same shape.
            weight_fraction: The total weight of `new_scores` in the mixture, from 0 to 1.
        """
        score_count = len(self.conformity_scores)
        old_weights = np.full(score_count, (1 - weight_fraction) / score_count)
        weights = np.append(old_weights, weight_fraction * sample_weight / sample_weight.sum())
        scores = _resample_to_equal_weights(np.append(self.conformity_scores, new_scores), weights)
        return msgspec.structs.replace(self, conformity_scores=scores)

    def fit_target_range(self, y_true: np.ndarray) -> "ConformalIntervals":
        """Return a copy with the limits that are inferred from `y_true`, the targets in time order."""
        lower_limit, upper_limit = infer_target_range(y_true)
        if self.can_predict_negatives and lower_limit == 0:
            lower_limit = None
        return msgspec.structs.replace(self, lower_limit=lower_limit, upper_limit=upper_limit)


def format_quantile_name(quantile: float) -> str:
    """Return the name of the output column for `quantile`."""
    return f"q_{quantile}"


class HoldoutResiduals(NamedTuple):
    """Held-out rows and their errors, before the inverse target transform.

    Attributes:
        feature_matrix: Shape (row_count, feature_count). The other fields have shape (row_count,).
        raw_predictions: The ensemble's outputs.
        residuals: Actual minus predicted values.
        lead_seconds: The time from the last training label of each row's fold to the row.
        sample_weight: The rows' weights.
        cluster_indices: An index for each pair of a series and a fold, or None if the rows are not series.
    """

    feature_matrix: np.ndarray
    raw_predictions: np.ndarray
    residuals: np.ndarray
    lead_seconds: np.ndarray
    sample_weight: np.ndarray
    cluster_indices: np.ndarray | None = None

    def select_rows(self, row_selector: np.ndarray) -> "HoldoutResiduals":
        """Return the rows that `row_selector`, a boolean mask or an index array, selects."""
        return HoldoutResiduals(
            self.feature_matrix[row_selector],
            self.raw_predictions[row_selector],
            self.residuals[row_selector],
            self.lead_seconds[row_selector],
            self.sample_weight[row_selector],
            None if self.cluster_indices is None else self.cluster_indices[row_selector],
        )


def fit_conformal_intervals(
    holdout: HoldoutResiduals,
    feature_indices: tuple[int, ...],
    state_feature_index: int | None,
    executor: Executor,
    seed: int,
) -> ConformalIntervals:
    """Fit the error scale and the conformity scores to held-out errors.

    Args:
        holdout: The held-out rows.
        feature_indices: The columns of `holdout.feature_matrix` that the scale model may use.
        state_feature_index: The column at which the state features of each row's series start, or None if errors do
            not depend on the series.
        executor: Fits the scale model.
        seed: Seeds the scale model.
    """
    series_error_scale = None
    if state_feature_index is not None:
        series_error_scale = _fit_series_error_scale(holdout, state_feature_index)
    series_factors = np.ones(len(holdout.residuals))
    if series_error_scale:
        series_factors = series_error_scale.compute_factors(holdout.feature_matrix)
    sample_weight = holdout.sample_weight
    errors = holdout.residuals / series_factors
    lead_time_slope = _fit_lead_time_slope(np.abs(errors), holdout.lead_seconds, sample_weight)
    errors = errors / (1 + lead_time_slope * np.sqrt(holdout.lead_seconds))
    absolute_errors = np.abs(errors)
    mean_absolute_error = float(np.average(absolute_errors, weights=series_factors))
    if series_error_scale:  # The error of a dormant series that resumes can be any multiple of its scale.
        absolute_errors = np.minimum(absolute_errors, _MAX_RELATIVE_ERROR * mean_absolute_error)

    design_effect = 1.0
    score_factor = _PROXY_ERROR_RATIO
    if holdout.cluster_indices is not None:
        weighted_errors = np.copysign(absolute_errors, errors) * sample_weight
        design_effect = _estimate_design_effect(weighted_errors, holdout.cluster_indices)
        effective_row_count = sample_weight.sum() ** 2 / (sample_weight @ sample_weight) / design_effect
        score_factor = 1 + _SMALL_SAMPLE_INFLATION / max(effective_row_count, _SMALL_SAMPLE_INFLATION)
    # A row's correlated neighbors are in the bag when it is out, so a small leaf would memorize its error.
    min_samples_leaf = max(
        _MIN_LEAF_ROW_COUNT, len(errors) // _MAX_LEAF_COUNT, int(_MIN_INDEPENDENT_LEAF_ROW_COUNT * design_effect)
    )
    prediction_feature_index = holdout.feature_matrix.shape[1]
    scale_model, oob_expected_errors = fit_auxiliary_forest(
        np.column_stack([holdout.feature_matrix, holdout.raw_predictions]),
        absolute_errors,
        0,
        executor,
        seed,
        (*feature_indices, prediction_feature_index),
        min_samples_leaf=min_samples_leaf,
        tree_count=_SCALE_MODEL_TREE_COUNT,
    )
    scale_offset = _SCALE_OFFSET_FRACTION * mean_absolute_error or 1e-12
    scores = score_factor * errors / (oob_expected_errors[:, 0] + scale_offset)
    return ConformalIntervals(
        scale_model,
        scale_offset,
        _resample_to_equal_weights(scores, sample_weight),
        has_signed_scores=True,
        lead_time_slope=lead_time_slope,
        series_error_scale=series_error_scale,
        can_predict_negatives=_can_predict_negatives(holdout),
    )


def _can_predict_negatives(holdout: HoldoutResiduals) -> bool:
    """Return whether raising the negative predictions to 0 would have increased their squared error."""
    is_negative = holdout.raw_predictions < 0
    weights = holdout.sample_weight[is_negative]
    residuals = holdout.residuals[is_negative]
    targets = holdout.raw_predictions[is_negative] + residuals
    return bool(weights @ residuals**2 < weights @ targets**2)


def _estimate_design_effect(errors: np.ndarray, cluster_indices: np.ndarray) -> float:
    """Return how many `errors`, which are in time order within each cluster, are worth one independent error.

    The sums of a few clusters may be small by chance, so the estimate for an AR(1) process is a lower bound.
    """
    cluster_sums = np.bincount(cluster_indices, errors)
    cluster_estimate = cluster_sums @ cluster_sums / (errors @ errors or 1.0)
    order = np.argsort(cluster_indices, kind="stable")
    is_same_cluster = np.diff(cluster_indices[order]) == 0
    previous_errors = errors[order[:-1][is_same_cluster]]
    next_errors = errors[order[1:][is_same_cluster]]
    # This ratio is (1 + r) / (1 - r), for a lag-1 autocorrelation r.
    ar1_estimate = np.sum((next_errors + previous_errors) ** 2) / (
        np.sum((next_errors - previous_errors) ** 2) or np.inf
    )
    mean_cluster_size = len(errors) / len(cluster_sums)
    return float(np.clip(max(cluster_estimate, min(ar1_estimate, mean_cluster_size)), 1, _MAX_DESIGN_EFFECT))


def _fit_series_error_scale(holdout: HoldoutResiduals, state_feature_index: int) -> SeriesErrorScale | None:
    """Regress the log of the mean absolute error on the log of the series' scale, over quantile bins of the scale."""
    scale_feature_index = state_feature_index + CURRENT_SCALE_INDEX
    scales = holdout.feature_matrix[:, scale_feature_index]
    row_indices = np.flatnonzero(scales > MIN_SCALE)
    bins = np.array_split(row_indices[np.argsort(scales[row_indices], kind="stable")], _SCALE_BIN_COUNT)
    bin_means = [
        (scales[bin_indices].mean(), np.abs(holdout.residuals[bin_indices]).mean())
        for bin_indices in bins
        if holdout.residuals[bin_indices].any()
    ]
    if not bin_means:
        return None
    log_means = np.log(bin_means)
    log_scales, log_errors = (log_means - log_means.mean(axis=0)).T
    covariance = log_scales @ log_errors + _PRIOR_EXPONENT_WEIGHT * _PRIOR_EXPONENT
    exponent = covariance / (log_scales @ log_scales + _PRIOR_EXPONENT_WEIGHT)
    return SeriesErrorScale(
        scale_feature_index,
        state_feature_index + MATURITY_INDEX,
        mean_scale=float(scales[row_indices].mean()),
        exponent=float(np.clip(exponent, 0, 1)),
        dormant_scale=float(scales[row_indices].min()),
    )


def _fit_lead_time_slope(absolute_errors: np.ndarray, lead_seconds: np.ndarray, sample_weight: np.ndarray) -> float:
    """Regress `absolute_errors` on the square root of the lead, and return slope / intercept, which is at least 0."""
    lead_roots = np.sqrt(lead_seconds)
    clipped_errors = np.minimum(absolute_errors, np.quantile(absolute_errors, _LEAD_FIT_CLIP_QUANTILE))
    mean_root = np.average(lead_roots, weights=sample_weight)
    mean_error = np.average(clipped_errors, weights=sample_weight)
    if not np.ptp(lead_roots) or not mean_error:
        return 0.0
    centered_roots = lead_roots - mean_root
    slope = max((sample_weight * centered_roots) @ clipped_errors / (sample_weight @ centered_roots**2), 0)
    intercept = max(mean_error - slope * mean_root, slope * lead_roots.max() / _MAX_LEAD_GROWTH)
    return float(slope / intercept)


def _resample_to_equal_weights(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return evenly spaced quantiles of the weighted `scores`: one per score, up to `_MAX_SCORE_COUNT`."""
    order = np.argsort(scores, kind="stable")
    sample_count = min(len(scores), _MAX_SCORE_COUNT)
    cumulative_weights = weights[order].cumsum()
    midpoints = (np.arange(sample_count) + 0.5) / sample_count * cumulative_weights[-1]
    return scores[order][cumulative_weights.searchsorted(midpoints)]
